"""The sweeps as custom calls to the CUDA kernels in `lib/cuda`, with XLA doing the large products.

The primitives are float32 throughout. A 16-bit format narrows a call's operands and widens its
results, and XLA cancels those conversions wherever two calls meet.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxrnn._algebra import Arrays, pick
from jaxrnn._mesh_axes import sharding_attributes
from jaxrnn._primitives import new_primitive
from jaxrnn._sweeps import partitioning, second_order, stages
from jaxrnn._sweeps.ports import (
    PARAMETERS,
    Sweep,
    SweepFunction,
    group_rank,
    per_group,
    result_shape,
    template,
)


class Format(NamedTuple):
    """The types in device memory, as `TypesOf` in `lib/cuda/kernels/numbers.h` has them."""

    value: Any
    gate: Any
    derivative: Any


FORMATS = {
    "bf16": Format(jnp.bfloat16, jnp.float16, jnp.bfloat16),
    "f16": Format(jnp.float16, jnp.float16, jnp.float32),
    "tf32": Format(jnp.float32, jnp.float32, jnp.float32),
    "f32": Format(jnp.float32, jnp.float32, jnp.float32),
}
_BIASES = frozenset({"b_z", "b_q"})

# Bound only while lowering, to give a custom call its sharding rule.
_kernel_p = new_primitive("jaxrnn_cuda_kernel", lambda *_, types, **__: list(types))


def simplification(context: Any, sweep: Sweep) -> SweepFunction:
    if second_order.is_extended(sweep):
        return functools.partial(second_order.expand, sweep)
    return partitioning.simplification(context, sweep) or functools.partial(_run, sweep)


def _run(sweep: Sweep, values: Arrays, ports: Arrays) -> Arrays:
    config, types = sweep.config, _format(sweep)
    if sweep.kind == "forward":
        factors = _cast(pick(values, ("x", "w_ih", "w_hh")), types.value)
        project = per_group(functools.partial(stages.projections, config))
        inputs = pick(values, ("b_z", "b_q", "h0", "c0")) | project(factors, pick(factors, ("x",)))
        return _cast(_call(sweep, values, inputs, sweep.results), jnp.float32)

    # The adjoint kernel sums the biases' cotangents on its way.
    outside = (PARAMETERS - _BIASES if sweep.kind == "adjoint" else PARAMETERS) | {"x"}
    factors = _cast(pick(values, ("x", "w_ih", "w_hh", "h", "h0")), types.derivative)
    terms = _cast(pick(ports, sorted(outside | {"z", "q"})), types.derivative)
    results = stages.project_outside(
        sweep,
        outside,
        lambda _, ports, results: _call(sweep, values, ports, results),
        values | factors,
        ports | terms,
    )
    return _cast(results, jnp.float32)


def _call(sweep: Sweep, values: Arrays, ports: Arrays, results: tuple[str, ...]) -> Arrays:
    """`lib/cuda/sweep_call.h` gives the signatures."""
    cell, types, rank = sweep.config.algebra, _format(sweep), group_rank(values)
    is_forward = sweep.kind == "forward"
    value_types = {"w_hh": types.value, "h": types.value, "gates": types.gate, "flags": jnp.int32}
    port_types = dict.fromkeys(("z", "q", "h"), types.value if is_forward else types.derivative)
    port_types["gates"] = types.gate
    prefix = "" if is_forward else "d"

    read = ("w_hh", "flags", *(() if is_forward else cell.reads or ("h",)))
    operands = {n: a.astype(value_types.get(n, a.dtype)) for n, a in pick(values, read).items()}
    operands |= {prefix + n: a.astype(port_types.get(n, jnp.float32)) for n, a in ports.items()}

    def result_type(name: str) -> Any:
        like, shape = values[template(name)], result_shape(name, values)
        if name in _BIASES:  # one partial sum for each row
            like, shape = values["h0"], (*values["h0"].shape[:-1], shape[-1])
        return jax.typeof(jnp.zeros_like(like, port_types.get(name, jnp.float32), shape))

    arrays = _kernel_p.bind(
        *operands.values(),
        sweep=sweep,
        rank=rank,
        types=tuple(map(result_type, results)),
        operands=" ".join(operands),
        results=" ".join(prefix + name for name in results),
    )
    return {
        name: array.sum(range(rank, array.ndim - 1)) if name in _BIASES else array
        for name, array in zip(results, arrays, strict=True)
    }


def _lower_kernel(
    context: Any, *buffers: Any, sweep: Sweep, rank: int, types: Any, **names: str
) -> Any:
    config = sweep.config
    attributes = sharding_attributes(context, rank) if sweep.partitioned else None
    lower = jax.ffi.ffi_lowering(f"jaxrnn_cuda_{sweep.kind}_v1", extra_attributes=attributes)
    return lower(
        context, *buffers, cell=config.cell, format=config.format, reverse=config.reverse, **names
    )


def _format(sweep: Sweep) -> Format:
    assert sweep.config.format is not None
    return FORMATS[sweep.config.format]


def _cast(arrays: Arrays, dtype: Any) -> Arrays:
    return {name: array.astype(dtype) for name, array in arrays.items()}


mlir.register_lowering(_kernel_p, _lower_kernel)
