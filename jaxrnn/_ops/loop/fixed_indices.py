"""Simplifies reads and writes whose indices are known while tracing."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._ops.loop import graph, indexing
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Graph, Op, Value
from jaxrnn._ops.loop.indexing import Access


def simplified(op: Op, loop: Loop, not_fixed: set[Value]) -> Graph | None:
    """Returns a simpler form of a read or write, or None if it has none.

    `not_fixed` holds the values that are not known while tracing.
    """
    has_one_array = "dimension_numbers" in op.params
    indices = op.inputs[1:2] if has_one_array else op.inputs[1 + (op.name in indexing.WRITES) :]
    if not not_fixed.isdisjoint(indices):
        return _with_batch_axis(op, loop, not_fixed) if has_one_array else None
    if has_one_array and (len(indices[0].shape) != 1 or Access.of(op).batch):
        return None
    return _at_one_place(op, [int(n) for x in _known(loop, indices) for n in x.ravel()])


def _known(loop: Loop, values: Sequence[Value]) -> list[np.ndarray]:
    with jax.ensure_compile_time_eval():
        return list(map(np.asarray, graph.evaluate(loop.ops, {}, values)))


def _at_one_place(op: Op, indices: list[int]) -> Graph | None:
    """Writes `x[i]` as a slice and `x.at[i].set(y)` as a join, which cost the kernel nothing.

    JAX also gathers for any slice of an array of symbolic size.
    """
    access = Access.of(op)
    given = dict(zip(access.indexed, indices, strict=True))
    starts = [given.get(axis, 0) for axis in range(len(access.shape))]
    limits = [start + size for start, size in zip(starts, access.sizes, strict=True)]
    room = [size - limit for size, limit in zip(access.shape, limits, strict=True)]
    if any(graph.nominal(distance) < 0 for distance in (*starts, *room)):
        return None
    if op.name in indexing.READS:
        shape = op.outputs[0].shape
        return graph.traced(lambda x: [lax.slice(x, starts, limits).reshape(shape)], op.inputs[:1])

    def replaced(x: jax.Array, block: jax.Array, axis: int = 0) -> jax.Array:
        if axis == x.ndim:
            return x + block if op.name == "scatter-add" else block
        if access.sizes[axis] == x.shape[axis]:
            return replaced(x, block, axis + 1)
        part = functools.partial(lax.slice_in_dim, x, axis=axis)
        middle = replaced(part(starts[axis], limits[axis]), block, axis + 1)
        parts = [part(0, starts[axis]), middle, part(limits[axis], None)]
        return lax.concatenate([each for each in parts if each.shape[axis] != 0], axis)

    arrays = op.inputs[0], op.inputs[1 if op.name == "dynamic_update_slice" else 2]
    return graph.traced(lambda x, block: [replaced(x, block.reshape(access.sizes))], arrays)


def _with_batch_axis(op: Op, loop: Loop, not_fixed: set[Value]) -> Graph | None:
    """Writes `x[arange(B), i]` so that it shows that each row uses only its own part of `x`."""
    join, numbers = loop.producers.get(op.inputs[1]), op.params["dimension_numbers"]
    _, collapsed, indexed, batch, _ = numbers
    if join is None or join.name != "concatenate" or batch or len(join.inputs) != len(indexed):
        return None
    rows, *others = join.inputs
    is_one_column = len(rows.shape) == 2 and join.params["dimension"] == 1 and others
    if not is_one_column or rows in not_fixed or indexed[0] not in collapsed:
        return None
    size = op.inputs[0].shape[indexed[0]]
    if rows.shape[0] != size or (_known(loop, [rows])[0].ravel() != np.arange(size)).any():
        return None
    still_collapsed = tuple(axis for axis in collapsed if axis != indexed[0])
    numbers = type(numbers)(numbers[0], still_collapsed, indexed[1:], indexed[:1], (0,))
    # Each row has one index, so none occurs twice, and the derivative of a write is simple.
    batched = op.with_params(
        dimension_numbers=numbers, indices_are_sorted=False, unique_indices=True
    )

    def apply(array: Any, *rest: Any) -> Sequence[Any]:
        columns, updates = rest[: len(others)], rest[len(others) :]
        return batched.apply(array, jnp.concatenate(columns, 1), *updates)

    return graph.traced(apply, [op.inputs[0], *others, *op.inputs[2:]])
