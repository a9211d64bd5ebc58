"""The sweeps as custom calls to the CPU kernels in `lib/cpu`."""

import functools
from typing import Any

import jax

from jaxrnn._sweeps import second_order, stages
from jaxrnn._sweeps.ports import MOVED, PARAMETERS, Sweep, SweepFunction
from jaxrnn._sweeps.primitives import bind


def simplification(sweep: Sweep) -> SweepFunction | None:
    """The sweep in terms of simpler ones, if it has ports that only forward mode uses."""
    moves_weights = sweep.kind == "tangent" and PARAMETERS & set(sweep.ports)
    lacks_kernel = sweep.kind == "tangent" and "gates" in sweep.results
    lacks_kernel = lacks_kernel or any(name.startswith(MOVED) for name in sweep.ports)
    if second_order.is_extended(sweep) and (moves_weights or lacks_kernel):
        return functools.partial(second_order.expand, sweep)
    if moves_weights:
        run = functools.partial(bind, sweep)
        return functools.partial(stages.project_outside, sweep, PARAMETERS, run)
    return None


def lower(context: Any, *operands: Any, sweep: Sweep) -> Any:
    def tagged(name: str) -> str:
        return name if sweep.kind == "forward" or name.startswith(MOVED) else f"d{name}"

    return jax.ffi.ffi_lowering(f"jaxrnn_{sweep.config.cell}_{sweep.kind}_v1")(
        context,
        *operands,
        operands=" ".join([*sweep.values, *map(tagged, sweep.ports)]),
        results=" ".join(map(tagged, sweep.results)),
        reverse=sweep.config.reverse,
    )
