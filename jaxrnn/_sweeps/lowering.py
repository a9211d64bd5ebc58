"""Which code a sweep becomes on each platform. One trace therefore runs on any device."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn import _native
from jaxrnn._errors import UnsupportedError
from jaxrnn._sweeps import cpu, cuda, reference, second_order
from jaxrnn._sweeps.ports import Sweep, SweepFunction
from jaxrnn._sweeps.primitives import PRIMITIVES

# Each step of a loop on a GPU costs a launch, and unrolling saves some of them.
_GPU_UNROLL = 8


def register() -> None:
    for primitive in PRIMITIVES:
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


def lower(platform: str | None, context: Any, *operands: Any, sweep: Sweep) -> Any:
    """Kernels have their platform's name."""
    name = sweep.config.implementation
    if name not in (None, "reference", platform):
        raise UnsupportedError.naming(name, "the program is being compiled for another platform")
    function: SweepFunction | None
    if name == "cuda":
        function = cuda.simplification(context, sweep)
    elif platform == "cpu" and name != "reference" and _native.cpu_fault() is None:
        function = cpu.simplification(context, sweep)
        if function is None:
            return cpu.lower(context, *operands, sweep=sweep)
    elif second_order.is_extended(sweep):
        function = functools.partial(second_order.expand, sweep)
    else:
        function = functools.partial(reference.run, sweep, _GPU_UNROLL if platform == "cuda" else 1)

    def body(*operands: jax.Array) -> list[jax.Array]:
        results = function(*sweep.named(operands))
        return [results[name] for name in sweep.results]

    return mlir.lower_fun(body, multiple_results=True)(context, *operands)
