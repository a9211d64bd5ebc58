"""`vmap` of a sweep: more groups where the weights are mapped, and otherwise more rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxrnn._ops.primitive import NamedFunction
from jaxrnn._ops.sweep import linearised, second_order
from jaxrnn._ops.sweep.primitive import PARAMETERS, SEQUENCES, Sweep, group_rank, sweep_p


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Sweep
) -> tuple[list[jax.Array], list[int | None]]:
    sweep = call

    def bound(operands: Sequence[jax.Array]) -> list[jax.Array]:
        return sweep.in_order(sweep.bind(*sweep.named(operands), sweep.results))

    def in_front(array: jax.Array, dim: int | None) -> jax.Array:
        return batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)

    if all(dim is None for dim in dims):
        return bound(operands), [None] * len(sweep.results)

    def mapped(function: NamedFunction) -> tuple[list[jax.Array], list[int | None]]:
        results = jax.vmap(function, sweep.named(dims))(*sweep.named(operands))
        return sweep.in_order(results), [0] * len(sweep.results)

    if second_order.is_extended(sweep):
        return mapped(functools.partial(second_order.expand, sweep))

    primal_dims, _ = sweep.named(dims)
    if any(primal_dims.get(name) is not None for name in PARAMETERS):
        return bound(list(map(in_front, operands, dims))), [0] * len(sweep.results)

    if PARAMETERS & {*sweep.linear, *sweep.results}:
        # Per-example gradients: the rows share one sweep, and only the products stay apart.
        return mapped(functools.partial(linearised.project_outside, sweep, PARAMETERS, sweep.bind))

    groups = group_rank(sweep.named(operands)[0])

    def row_axis(name: str) -> int:
        return groups + (name in SEQUENCES)

    as_rows = [
        array if name in PARAMETERS else jnp.moveaxis(in_front(array, dim), 0, row_axis(name))
        for name, array, dim in zip(sweep.primals + sweep.linear, operands, dims, strict=True)
    ]
    return bound(as_rows), [row_axis(name) for name in sweep.results]


batching.fancy_primitive_batchers[sweep_p] = _batch
