"""`vmap` of a sweep: more groups where the weights are mapped, and otherwise more rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxrnn._sweeps import stages
from jaxrnn._sweeps.ports import PARAMETERS, SEQUENCES, Sweep
from jaxrnn._sweeps.primitives import PRIMITIVES, bind


def register() -> None:
    for primitive in PRIMITIVES:
        batching.fancy_primitive_batchers[primitive] = _batch


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, sweep: Sweep
) -> tuple[list[jax.Array], list[int | None]]:
    def call(operands: Sequence[jax.Array]) -> list[jax.Array]:
        results = bind(sweep, *sweep.named(operands), sweep.results)
        return [results[name] for name in sweep.results]

    def in_front(array: jax.Array, dim: int | None) -> jax.Array:
        return batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)

    if all(dim is None for dim in dims):
        return call(operands), [None] * len(sweep.results)

    value_dims, _ = sweep.named(dims)
    if any(value_dims.get(name) is not None for name in PARAMETERS):
        return call(list(map(in_front, operands, dims))), [0] * len(sweep.results)

    if PARAMETERS & {*sweep.ports, *sweep.results}:
        # Per-example gradients: the rows share one sweep, and only the products stay apart.
        split = jax.vmap(functools.partial(_with_parameters_outside, sweep), tuple(dims))
        return split(*operands), [0] * len(sweep.results)

    groups = operands[sweep.values.index("w_hh")].ndim - 2

    def row_axis(name: str) -> int:
        return groups + (name in SEQUENCES)

    moved = [
        array if name in PARAMETERS else jnp.moveaxis(in_front(array, dim), 0, row_axis(name))
        for name, array, dim in zip(sweep.values + sweep.ports, operands, dims, strict=True)
    ]
    return call(moved), [row_axis(name) for name in sweep.results]


def _with_parameters_outside(sweep: Sweep, *operands: jax.Array) -> list[jax.Array]:
    results = stages.project_outside(
        sweep, PARAMETERS, functools.partial(bind, sweep), *sweep.named(operands)
    )
    return [results[name] for name in sweep.results]
