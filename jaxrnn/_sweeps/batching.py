"""`vmap` of a sweep: more groups where the weights are mapped, and otherwise more rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxrnn._sweeps import second_order, stages
from jaxrnn._sweeps.ports import PARAMETERS, SEQUENCES, Sweep, SweepFunction, group_rank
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

    def mapped(function: SweepFunction) -> tuple[list[jax.Array], list[int | None]]:
        results = jax.vmap(function, sweep.named(dims))(*sweep.named(operands))
        return [results[name] for name in sweep.results], [0] * len(sweep.results)

    if second_order.is_extended(sweep):
        return mapped(functools.partial(second_order.expand, sweep))

    value_dims, _ = sweep.named(dims)
    if any(value_dims.get(name) is not None for name in PARAMETERS):
        return call(list(map(in_front, operands, dims))), [0] * len(sweep.results)

    if PARAMETERS & {*sweep.ports, *sweep.results}:
        # Per-example gradients: the rows share one sweep, and only the products stay apart.
        run = functools.partial(bind, sweep)
        return mapped(functools.partial(stages.project_outside, sweep, PARAMETERS, run))

    groups = group_rank(sweep.named(operands)[0])

    def row_axis(name: str) -> int:
        return groups + (name in SEQUENCES)

    moved = [
        array if name in PARAMETERS else jnp.moveaxis(in_front(array, dim), 0, row_axis(name))
        for name, array, dim in zip(sweep.values + sweep.ports, operands, dims, strict=True)
    ]
    return call(moved), [row_axis(name) for name in sweep.results]
