"""The sweeps as custom calls to the CPU kernels in `lib/cpu`."""

import functools
from typing import Any

import jax

from jaxrnn._mesh_axes import sharding_attributes
from jaxrnn._sweeps import partitioning, second_order, stages
from jaxrnn._sweeps.ports import MOVED, PARAMETERS, Sweep, SweepFunction, group_rank
from jaxrnn._sweeps.primitives import bind


def simplification(context: Any, sweep: Sweep) -> SweepFunction | None:
    """The sweep in terms of others, unless it can be one custom call.

    The kernels lack the ports that only forward mode uses, and need a sharded batch in groups.
    """
    moves_weights = sweep.kind == "tangent" and PARAMETERS & set(sweep.ports)
    lacks_kernel = sweep.kind == "tangent" and "gates" in sweep.results
    lacks_kernel = lacks_kernel or any(name.startswith(MOVED) for name in sweep.ports)
    if second_order.is_extended(sweep) and (moves_weights or lacks_kernel):
        return functools.partial(second_order.expand, sweep)
    if moves_weights:
        run = functools.partial(bind, sweep)
        return functools.partial(stages.project_outside, sweep, PARAMETERS, run)
    return partitioning.simplification(context, sweep)


def lower(context: Any, *operands: Any, sweep: Sweep) -> Any:
    def tagged(name: str) -> str:
        return name if sweep.kind == "forward" or name.startswith(MOVED) else f"d{name}"

    target = f"jaxrnn_{sweep.config.cell}_{sweep.kind}_v1"
    rank = group_rank(sweep.named(context.avals_in)[0])
    attributes = sharding_attributes(context, rank) if sweep.partitioned else None
    return jax.ffi.ffi_lowering(target, extra_attributes=attributes)(
        context,
        *operands,
        operands=" ".join([*sweep.values, *map(tagged, sweep.ports)]),
        results=" ".join(map(tagged, sweep.results)),
        reverse=sweep.config.reverse,
    )
