"""Rewrites reads and writes at a computed index into what the general kernel can do.

JAX has five primitives for them. Each moves a *block*, its result or its updates, from or to an
*array*. Seen from each element of the block, every axis of the array is one of three kinds:

- a *batch* axis, which the block has too, and along which the indices differ;
- a *whole* axis, of which all is taken;
- a *picked* axis, along which the place follows from an index.

So the array is a table `[*batch, entries, *whole]`, with the picked axes made one, and the block
has one entry's number for each of its elements outside the whole axes. A constant table is read by
the kernel's `lookup`. One that changes at each step is computed in full anyway, so comparing the
number with every entry's costs no more than that, and needs no instruction of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Graph, Op

READS = ("gather", "dynamic_slice")
WRITES = ("scatter", "scatter-add", "dynamic_update_slice")
_Mode = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True)
class Access:
    """The axes of one read or write, in the same terms for all five primitives."""

    shape: tuple[Any, ...]  # of the array
    block_shape: tuple[Any, ...]
    indexed: tuple[int, ...]  # the array's axes that have an index, in the order of the indices
    window: dict[int, int]  # from an axis of the array to the block's axis that runs along it
    batch: dict[int, int]  # likewise for the batch axes, in the block's order

    @classmethod
    def of(cls, op: Op) -> "Access":
        shape = op.inputs[0].shape
        if (numbers := op.params.get("dimension_numbers")) is None:
            block = op.outputs[0] if op.name in READS else op.inputs[1]
            axes = tuple(range(len(shape)))
            return cls(shape, block.shape, axes, dict(zip(axes, axes, strict=True)), {})
        block = op.outputs[0] if op.name in READS else op.inputs[2]
        # Gathers and scatters give other names to the same five fields.
        offsets, collapsed, indexed, batch, index_batch = numbers
        kept = [n for n in range(len(shape)) if n not in (*collapsed, *batch)]
        of_indices = [n for n in range(len(block.shape)) if n not in offsets]
        pairs = sorted(zip((of_indices[n] for n in index_batch), batch, strict=True))
        window = dict(zip(kept, offsets, strict=True))
        return cls(shape, block.shape, tuple(indexed), window, {own: n for n, own in pairs})

    @property
    def sizes(self) -> list[Any]:
        """How many elements are taken along each axis of the array, for one index."""
        axes = range(len(self.shape))
        return [self.block_shape[self.window[n]] if n in self.window else 1 for n in axes]

    @property
    def whole(self) -> list[int]:
        return [n for n in self.window if self.sizes[n] == self.shape[n]]

    @property
    def picked(self) -> list[int]:
        return [n for n in range(len(self.shape)) if n not in (*self.batch, *self.whole)]

    @property
    def outer(self) -> list[int]:
        """The axes of the block along which the entry may differ."""
        whole = [self.window[n] for n in self.whole]
        return [n for n in range(len(self.block_shape)) if n not in whole]

    @property
    def block_order(self) -> list[int]:
        return self.outer + [self.window[n] for n in self.whole]

    @property
    def table_order(self) -> list[int]:
        return [*self.batch, *self.picked, *self.whole]

    @property
    def batch_places(self) -> list[int]:
        """Where the batch axes lie among the outer ones."""
        return [self.outer.index(n) for n in self.batch.values()]

    def as_table(self, array: jax.Array) -> jax.Array:
        """Returns the array as `[*batch, entries, *whole]`."""
        batch, whole = ([self.shape[n] for n in axes] for axes in (self.batch, self.whole))
        entries = math.prod(self.shape[n] for n in self.picked)
        return lax.transpose(array, self.table_order).reshape(*batch, entries, *whole)

    def from_table(self, table: jax.Array) -> jax.Array:
        array = table.reshape([self.shape[n] for n in self.table_order])
        return array.transpose(np.argsort(self.table_order).tolist())

    def entries(self, starts: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Returns the entries, with each index clamped into range, and whether it was in range."""
        shape = [self.block_shape[n] for n in self.outer]
        of_indices = [place for place, n in enumerate(self.outer) if n not in self.window.values()]
        dtype = np.promote_types(starts[0].dtype, jnp.int32)
        clamped, is_inside = {}, jnp.ones(shape, bool)
        for axis, start in zip(self.indexed, starts, strict=True):
            start = lax.broadcast_in_dim(start.astype(dtype), shape, of_indices)
            clamped[axis] = jnp.clip(start, 0, self.shape[axis] - self.sizes[axis])
            is_inside &= clamped[axis] == start
        entry = None
        for axis in self.picked:
            place = clamped.get(axis, jnp.zeros(shape, dtype))
            if axis in self.window and self.sizes[axis] != 1:
                place += lax.broadcasted_iota(dtype, shape, self.outer.index(self.window[axis]))
            entry = place if entry is None else entry * self.shape[axis] + place
        return jnp.zeros(shape, dtype) if entry is None else entry, is_inside


def rewritten(op: Op, is_constant: bool) -> Graph | None:
    """Returns a read or write in simpler operations, or None if it has no such form.

    `is_constant` tells whether the array is the same at every step.
    """
    access = Access.of(op)
    entries = math.prod(access.shape[n] for n in access.picked)
    if jax.export.is_symbolic_dim(entries) or entries >= 1 << 31 or not access.indexed:
        return None
    if op.name in READS:
        function = functools.partial(_read, op, access, is_constant)
    elif op.name == "scatter" and not (op.params["unique_indices"] or _has_one_index(access)):
        return None  # which of two updates wins is for XLA to say
    else:
        function = functools.partial(_written, op, access)
    with op.equation.ctx.manager:
        return graph.traced(lambda *arrays: [function(*arrays)], op.inputs)


def _has_one_index(access: Access) -> bool:
    """Returns whether each member of the batch is written in only one place."""
    own = {*access.window.values(), *access.batch.values()}
    return all(size == 1 for n, size in enumerate(access.block_shape) if n not in own)


def _starts(op: Op, indices: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Returns one array of indices for each indexed axis."""
    return jnp.unstack(indices[0], axis=-1) if "dimension_numbers" in op.params else indices


def _read(op: Op, access: Access, is_constant: bool, array: Any, *indices: Any) -> jax.Array:
    """Returns the block that a read gives."""
    entry, is_inside = access.entries(_starts(op, indices))
    table, rank, count = access.as_table(array), entry.ndim, len(access.batch)
    whole = table.shape[count + 1 :]
    if is_constant:
        batch = tuple(range(count)), tuple(access.batch_places)
        numbers = lax.GatherDimensionNumbers((rank,), (count,), (count,), *batch)
        table = table.reshape(*table.shape[: count + 1], math.prod(whole))
        sizes = (1,) * (count + 1) + table.shape[-1:]
        block = lax.gather(table, entry[..., None], numbers, sizes, mode=_Mode.CLIP)
        block = block.reshape(*entry.shape, *whole)
    else:
        shape = entry.shape + table.shape[count:]
        table = lax.broadcast_in_dim(table, shape, [*access.batch_places, *range(rank, len(shape))])
        block = _sum_where(_is_entry(entry, shape), table, [rank])
    if op.params.get("mode") == _Mode.FILL_OR_DROP:
        is_inside = lax.broadcast_in_dim(is_inside, block.shape, range(rank))
        block = lax.select(is_inside, block, lax.full_like(block, op.params["fill_value"]))
    return block.transpose(np.argsort(access.block_order).tolist())


def _written(op: Op, access: Access, array: Any, *rest: Any) -> jax.Array:
    """Returns the array after a write."""
    block, *indices = rest if op.name == "dynamic_update_slice" else rest[::-1]
    entry, is_inside = access.entries(_starts(op, indices))
    if op.params.get("mode", _Mode.CLIP) != _Mode.CLIP:
        entry = jnp.where(is_inside, entry, -1)  # XLA drops an update that is out of range
    table, rank = access.as_table(array), entry.ndim
    shape = entry.shape + table.shape[len(access.batch) :]
    others = [n for n in range(len(shape)) if n != rank]
    block = lax.broadcast_in_dim(lax.transpose(block, access.block_order), shape, others)
    summed = [n for n in range(rank) if n not in access.batch_places]
    is_entry = _is_entry(entry, shape)
    updates = _sum_where(is_entry, block, summed)
    if op.name == "scatter-add":
        return access.from_table(table + updates)
    return access.from_table(lax.select(is_entry.any(summed), updates, table))


def _is_entry(entry: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    """Compares each entry's number with all numbers, along the axis that follows its own."""
    own, rank = shape[: entry.ndim + 1], entry.ndim
    numbers = lax.broadcasted_iota(entry.dtype, own, rank)
    is_equal = lax.broadcast_in_dim(entry, own, range(rank)) == numbers
    return lax.broadcast_in_dim(is_equal, shape, range(rank + 1))


def _sum_where(mask: jax.Array, x: jax.Array, axes: list[int]) -> jax.Array:
    kept = lax.select(mask, x, lax.full_like(x, 0))
    return kept.any(axes) if x.dtype == bool else lax.reduce_sum(kept, axes)


def sum_over_time(op: Op, first: jax.Array, *sequences: jax.Array) -> jax.Array:
    """Adds to `first` what a write into zeros writes at all steps, as for a table's gradient.

    `sequences` are the write's other operands, with time first.
    """
    if op.name == "dynamic_update_slice":
        (block, *starts), axes = sequences, tuple(range(first.ndim))
        indices, mode = jnp.stack(starts, -1), _Mode.CLIP
        numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    else:
        (indices, block), numbers, mode = (
            sequences,
            op.params["dimension_numbers"],
            op.params["mode"],
        )
    numbers = numbers._replace(
        update_window_dims=tuple(n + 1 for n in numbers.update_window_dims),
        scatter_indices_batching_dims=tuple(n + 1 for n in numbers.scatter_indices_batching_dims),
    )
    return lax.scatter_add(first, indices, block.astype(first.dtype), numbers, mode=mode)
