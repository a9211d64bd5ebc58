"""The `vmap` rule of the sweep primitive.

A sweep has batch axes, whose entries are rows, and group axes, whose entries each have their own
weights (`primitive.py`). A mapped axis becomes a group axis if the weights are mapped, and
otherwise a batch axis.

Groups can share an operand that is not mapped, whereas rows would each need a copy. So the mapped
axis also becomes a group axis if some sequence is not mapped, provided that the back end gives
groups with the same weights one matrix product.
"""

import dataclasses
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
    """Returns the results of a mapped sweep, and the position of the mapped axis in each."""
    sweep = call

    def bound(operands: Sequence[jax.Array], **changes: Any) -> list[jax.Array]:
        changed = dataclasses.replace(sweep, **changes)
        return sweep.in_order(changed.bind(*sweep.named(operands), sweep.results))

    def in_front(array: jax.Array, dim: int | None) -> jax.Array:
        return batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)

    if all(dim is None for dim in dims):
        return bound(operands), [None] * len(sweep.results)

    def mapped(function: NamedFunction) -> tuple[list[jax.Array], list[int | None]]:
        results = jax.vmap(function, sweep.named(dims))(*sweep.named(operands))
        return sweep.in_order(results), [0] * len(sweep.results)

    if second_order.is_extended(sweep):
        return mapped(functools.partial(second_order.expand, sweep))

    names, (primal_dims, _) = sweep.primals + sweep.linear, sweep.named(dims)

    def as_groups() -> tuple[list[jax.Array], list[int | None]]:
        # h0 states the groups. An explicit mesh axis must show in the type of every operand.
        shares = [
            dim is None and n != sweep.primals.index("h0") and axis.explicit_mesh_axis is None
            for n, dim in enumerate(dims)
        ]
        arrays = zip(operands, dims, shares, strict=True)
        groups = [array[None] if shared else in_front(array, dim) for array, dim, shared in arrays]
        return bound(groups), [0] * len(sweep.results)

    if any(primal_dims.get(name) is not None for name in PARAMETERS):
        return as_groups()

    if PARAMETERS & {*sweep.linear, *sweep.results}:
        # Per-example gradients: the rows share one sweep, and only the products stay apart.
        return mapped(functools.partial(linearised.project_outside, sweep, PARAMETERS, sweep.bind))

    unmapped = {name for name, dim in zip(names, dims, strict=True) if dim is None}
    if unmapped & (SEQUENCES - {"flags"}) and sweep.choice.best.joins_groups:
        return as_groups()

    groups = group_rank(sweep.named(operands)[0])

    def row_axis(name: str) -> int:
        return groups + (name in SEQUENCES)

    as_rows = [
        array if name in PARAMETERS else jnp.moveaxis(in_front(array, dim), 0, row_axis(name))
        for name, array, dim in zip(names, operands, dims, strict=True)
    ]
    x_dim = primal_dims["x"]
    precedes_time = x_dim is not None and x_dim <= groups
    results = bound(as_rows, batch_major=sweep.batch_major + int(precedes_time))
    return results, [row_axis(name) for name in sweep.results]


batching.fancy_primitive_batchers[sweep_p] = _batch
