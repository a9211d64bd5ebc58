"""Which code a sweep becomes on each platform. One trace therefore runs on any device."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn import _native
from jaxrnn._errors import UnsupportedError
from jaxrnn._sweeps import cpu, reference, second_order
from jaxrnn._sweeps.ports import Sweep
from jaxrnn._sweeps.primitives import PRIMITIVES


def register() -> None:
    for primitive in PRIMITIVES:
        mlir.register_lowering(primitive, functools.partial(_lower, on_cpu=False))
        mlir.register_lowering(primitive, functools.partial(_lower, on_cpu=True), platform="cpu")


def _lower(context: Any, *operands: Any, sweep: Sweep, on_cpu: bool) -> Any:
    name = sweep.config.implementation
    if name == "cpu" and not on_cpu:
        raise UnsupportedError.naming(name, "the program is being compiled for another platform")
    if on_cpu and name != "reference" and _native.cpu_fault() is None:
        function = cpu.simplification(context, sweep)
        if function is None:
            return cpu.lower(context, *operands, sweep=sweep)
    else:
        run = second_order.expand if second_order.is_extended(sweep) else reference.run
        function = functools.partial(run, sweep)

    def body(*operands: jax.Array) -> list[jax.Array]:
        results = function(*sweep.named(operands))
        return [results[name] for name in sweep.results]

    return mlir.lower_fun(body, multiple_results=True)(context, *operands)
