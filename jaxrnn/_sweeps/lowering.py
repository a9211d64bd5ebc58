"""Which code a sweep becomes on each platform. One trace therefore runs on any device."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn import _native
from jaxrnn._errors import UnsupportedError
from jaxrnn._sweeps import cpu, reference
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
    use_kernels = on_cpu and name != "reference" and _native.cpu_fault() is None
    run = cpu.run if use_kernels else reference.run

    def body(*operands: jax.Array) -> list[jax.Array]:
        results = run(sweep, *sweep.named(operands))
        return [results[name] for name in sweep.results]

    return mlir.lower_fun(body, multiple_results=True)(context, *operands)
