"""Finds the axes of a step along which its elements are independent, and lays the step out on them.

Axes that an operation lines up, such as those of two addends, are one axis of the step. One that
the recurrence never sums, cuts or joins may belong to the *batch*. Along the batch the kernel has
*rows*, which share their weights, or else *groups*, which have their own. Every other axis holds
*features*, and lies within a row.

An instruction is efficient on a row of a few thousand numbers: fewer do not repay its loop, and
more leave the cache. So one independent axis may be cut into *tiles*, each of which is a row. That
gathers many narrow cells into one row, and divides a wide state among several. The tile's axis may
also be made the innermost in memory, which puts independent elements in the *lanes* of a vector.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, TypeAlias

import jax

from jaxrnn._ops.loop import graph, operations, totals
from jaxrnn._ops.loop.body import Loop, Part
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.links import links_of

# One for each axis of an array, or None where that has size 1.
Labels: TypeAlias = tuple[Hashable, ...]

# The widths of a row, in numbers. A few values of the usual width fit a 32 KiB cache together.
_NARROW_ROW, _USUAL_ROW, _WIDE_ROW = 64, 2048, 4096
_VECTOR = 8  # numbers in an AVX2 vector


def main_groups(loop: Loop) -> list[tuple[Value, ...]]:
    """Returns the groups of states that the kernel is for: the cells, or else the largest.

    Any other, such as a running loss, has no say in the layout, and runs outside if it must.
    """
    largest = max(map(graph.elements, loop.cycles), default=0)
    return loop.cells or [group for group in loop.cycles if graph.elements(group) == largest]


def main_states(loop: Loop) -> list[Value]:
    """Returns the states of all the main groups."""
    return [state for group in main_groups(loop) for state in group]


def largest_main_state(loop: Loop) -> Value:
    """Returns the state whose shape decides the layout."""
    return max(main_states(loop), key=lambda state: graph.elements([state]))


class Axes:
    """The layout of a part, all of whose operations the kernel has.

    Attributes:
        batch: The axes of the groups and then of the rows.
        sizes: How many groups or rows lie along each of those.
        tiles: For the axis that is cut into tiles, if any, how many elements a tile has.
        lanes: The axis that is innermost in memory, or None if arrays keep their own order.
        reductions: The sums over time whose last operation the kernel does for all steps at once.
        partial: For each sum across the batch, the axes along which XLA must finish it.
    """

    def __init__(self, part: Part, in_lanes: bool, devices: int) -> None:
        self._loop = loop = part.loop
        self._parents: dict[Hashable, Hashable] = {}
        self._links = {op: links_of(op, loop.varying) for op in loop.varying_ops}
        self._join_linked_axes()
        self.largest_state = largest_main_state(loop)

        read = {*loop.results, *(v for op in loop.ops for v in op.inputs)}
        ends = (loop.producers.get(term) for term in part.terms if term not in read)
        self._totals = [op for op in ends if op and totals.is_reduction(op, loop)]
        self.sizes: dict[Hashable, Any] = {}
        self.tiles: dict[Hashable, int] = {}
        self.lanes: Hashable = None
        self._choose_batch(in_lanes, devices)
        self.rows = self._row_axes()
        self.groups = tuple(axis for axis in self.sizes if axis not in self.rows)
        self.batch = self.groups + self.rows
        self.reductions = set(filter(self._is_summed_at_once, self._totals))
        self.partial = {
            op.outputs[0]: frozenset(self._summed_by(op) & set(self.batch))
            for op in self._links
            if op not in self.reductions and self._may_stay_partial(op)
        }

    def of(self, value: Value) -> Labels:
        """Returns the axes of a value that varies."""
        sizes = enumerate(value.shape)
        return tuple(None if n == 1 else self._find((value, axis)) for axis, n in sizes)

    def of_input(self, op: Op, place: int) -> Labels:
        """Returns an operand's axes as this operation reads it. A constant has none by itself."""
        labels = zip(self._links[op].labels[place], op.inputs[place].shape, strict=True)
        return tuple(None if n == 1 else self._find((op, label)) for label, n in labels)

    def mixed_by(self, op: Op) -> set[Hashable]:
        """Returns the axes along which an operation's elements are not independent."""
        return self._summed_by(op) | self._needed_whole_by(op)

    def across_batch(self) -> list[Op]:
        """Returns the operations that need other rows than their own, and so must run outside."""

        def is_across(op: Op) -> bool:
            is_finished_outside = op in self.reductions or op.outputs[0] in self.partial
            mixes = not is_finished_outside and not self.mixed_by(op).isdisjoint(self.batch)
            return mixes or any(value in self.partial for value in op.inputs)

        return list(filter(is_across, self._links))

    def in_row(self, shape: Any, labels: Labels) -> tuple[Any, ...]:
        """Returns the shape of the part of an array that lies in one row."""
        sizes = zip(labels, shape, strict=True)
        return tuple(self.tiles.get(axis, 1) if axis in self.sizes else n for axis, n in sizes)

    def width(self, value: Value) -> int:
        """Returns how many numbers of a value that varies lie in each row."""
        return math.prod(map(graph.nominal, self.in_row(value.shape, self.of(value))))

    def has_shared_matrix(self, op: Op) -> bool:
        """Returns whether a product is one for the matrix kernel: of all rows by the same weights.

        Any other product is done within each row, as a sum of elementwise products.
        """
        if not self._has_weights(op):
            return False
        place = int(op.inputs[0] in self._loop.varying)
        is_matrix = not self._needed_whole_by(op).isdisjoint(self.of(op.outputs[0]))
        is_shared = set(self.of_input(op, place)).isdisjoint(self.rows)
        return is_matrix and is_shared and not self._is_on_tiles(op)

    def _is_on_tiles(self, op: Op) -> bool:
        labels = (axis for place in (0, 1) for axis in self.of_input(op, place) if axis)
        return any(axis in self.tiles or axis == self.lanes for axis in labels)

    def _summed_by(self, op: Op) -> set[Hashable]:
        return {self._find((op, label)) for label in self._links[op].summed}

    def _needed_whole_by(self, op: Op) -> set[Hashable]:
        """Returns the axes that an operation mixes in any other way than by one sum."""
        found = {self._find((op, label)) for label in self._links[op].mixed}
        summed = [self._find((op, label)) for label in self._links[op].summed]
        # An axis that occurs twice pairs one element with another, as in `h @ h.T`.
        operands = (self.of(value) for value in op.inputs if value in self._loop.varying)
        for labels in (*operands, *((*self.of(value), *summed) for value in op.outputs)):
            found |= {axis for axis in labels if axis and labels.count(axis) > 1}
        return found

    def _find(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)
            key = parent
        return key

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self._find(other)] = self._find(one)

    def _join_linked_axes(self) -> None:
        loop = self._loop
        for op, links in self._links.items():
            for value, labels in zip(op.inputs + op.outputs, links.labels, strict=True):
                for axis, label in enumerate(labels):
                    if value in loop.varying and value.shape[axis] != 1:
                        self._join((value, axis), (op, label))
        for state, new in zip(loop.states, loop.next_states, strict=True):
            for axis in range(len(state.shape) if new in loop.varying else 0):
                self._join((state, axis), (new, axis))

    def _independent_axes(self) -> dict[Hashable, Any]:
        """Returns the size of each axis of the largest state that the recurrence does not mix."""
        loop, largest = self._loop, self.largest_state
        recurrence = set().union(*(loop.cycles[group] for group in main_groups(loop)))
        mixed = {a for op in self._links if op.outputs[0] in recurrence for a in self.mixed_by(op)}
        mixed |= {axis for s in loop.states for axis in self.of(s) if self.of(s).count(axis) > 1}
        sizes = zip(self.of(largest), largest.shape, strict=True)
        independent = {axis: size for axis, size in sizes if axis and axis not in mixed}

        # Cells side by side, as two directions are, can share an axis that never meets their own.
        for state in loop.states:
            for place, size in enumerate(state.shape):
                for axis in independent:
                    other = self.of(state)[place]
                    is_free = size == independent[axis] and other not in (*mixed, *independent)
                    if is_free and not any({axis, other} <= set(self.of(v)) for v in loop.varying):
                        self._join(axis, other)
        return independent

    def _choose_batch(self, in_lanes: bool, devices: int) -> None:
        """Takes independent axes out of the row, from the first on, until it is narrow enough."""
        independent = self._independent_axes()
        products = [op for op in self._links if self._has_weights(op)]
        for axis, size in independent.items():
            shares_weights = any(axis in self._lines_of(op) for op in products)
            if jax.export.is_symbolic_dim(size) or (shares_weights and not in_lanes):
                self.sizes[axis] = size
        for axis, size in independent.items():
            if axis in self.sizes:
                continue
            rest = self.width(self.largest_state) // size
            if rest >= _WIDE_ROW or (rest >= _NARROW_ROW and self._stands_alone(axis)):
                self.sizes[axis] = size
                continue
            # XLA may spread the first axis over devices, and a tile must not lie on two of them.
            shards = 1 if self.sizes else math.gcd(size, devices)
            self._cut_into_tiles(axis, size, shards, in_lanes)
            break

    def _has_weights(self, op: Op) -> bool:
        """Returns whether an operation is a product with a constant matrix."""
        is_product = op.name == "dot_general" and not self._loop.varying.issuperset(op.inputs)
        return is_product and graph.depth(op) > 1

    def _lines_of(self, product: Op) -> set[Hashable]:
        """Returns the axes along which a product with weights is many products."""
        return set(self.of(product.outputs[0])) - self.mixed_by(product)

    def _stands_alone(self, axis: Hashable) -> bool:
        """Returns whether nothing in the step joins the elements along an axis, or repeats them."""
        inputs = (labels for labels in map(self.of, self._loop.inputs) if any(labels))
        ops = (op for op in self._links if op not in self._totals)
        repeats = axis not in self._before_time and any(axis not in labels for labels in inputs)
        return not repeats and not any(axis in self.mixed_by(op) for op in ops)

    @property
    def _before_time(self) -> Labels:
        """The axes that come before time in the caller's arrays."""
        return self.of(self.largest_state)[: self._loop.batch_major]

    def _cut_into_tiles(self, axis: Hashable, size: int, shards: int, in_lanes: bool) -> None:
        """Picks the divisor of the axis that brings the widest value nearest to the usual row."""
        self.lanes = axis if in_lanes else None
        widest = max(self.width(v) for v in self._loop.varying if axis in self.of(v))
        tile = share = size // shards
        if widest > _WIDE_ROW * shards:
            wanted = max(_USUAL_ROW * size / widest, _NARROW_ROW if in_lanes else 1)
            small = [n for n in range(1, math.isqrt(share) + 1) if share % n == 0]
            divisors = small + [share // n for n in small]
            tile = min(divisors, key=lambda n: abs(math.log2(n / wanted)) + (n % _VECTOR > 0) / 2)
        if tile < size:
            self.sizes[axis] = size // tile
            self.tiles = {axis: tile} if tile > 1 else {}

    def _row_axes(self) -> tuple[Hashable, ...]:
        """Returns the axes of the batch along which most weights are shared."""
        # A weight's gradient belongs to the same rows as the weight does.
        matrices = {
            op: set(self.of(op.outputs[0])) for op in self._totals if op.name == "dot_general"
        }
        for op in filter(self._has_weights, self._links):
            matrices[op] = set(self.of_input(op, int(op.inputs[0] in self._loop.varying)))

        def is_row_axis(axis: Hashable) -> bool:
            own = graph.multiply_adds(op for op, labels in matrices.items() if axis in labels)
            if not matrices and axis in self._before_time:  # groups come before time too
                return axis in self.tiles
            return axis in self.tiles or own == 0 or 2 * own < graph.multiply_adds(matrices)

        rows = [axis for axis in self.sizes if is_row_axis(axis)]
        # An input with only some of the row axes must be repeated along the others.
        inputs = self._loop.inputs
        repeated = [v for v in inputs if 0 < len(set(rows) & set(self.of(v))) < len(rows)]
        row_count = math.prod(graph.nominal(self.sizes[axis]) for axis in rows)
        if 4 * row_count * sum(map(self.width, repeated)) > graph.elements(inputs):
            return (max(reversed(rows), key=lambda axis: graph.nominal(self.sizes[axis])),)
        return tuple(rows)

    def _is_summed_at_once(self, total: Op) -> bool:
        """Returns whether a sum over time needs no result at each step.

        A plain sum never does. A sum of products must be a whole matrix that all rows add to.
        """
        if not self._needed_whole_by(total).isdisjoint(self.batch):
            return False
        if total.name == "reduce_sum":
            return True
        is_matrix = min(graph.free_sizes(total)) > 1 and not self._is_on_tiles(total)
        return is_matrix and self._summed_by(total) >= set(self.rows)

    def _may_stay_partial(self, op: Op) -> bool:
        """Returns whether each row may give its own part of a sum across the batch."""
        loop, value = self._loop, op.outputs[0]
        summed = self._summed_by(op) & set(self.batch)
        if not summed or not self._needed_whole_by(op).isdisjoint(self.batch):
            return False
        if self._has_weights(op) or not operations.is_float(value):
            return False
        parts = math.prod(graph.nominal(self.sizes[axis]) for axis in summed)
        is_small = parts * graph.elements([value]) < graph.elements(op.inputs)
        is_needed = value in loop.next_states or value in self._feeds_main_states
        return (is_small or op in self._totals) and not is_needed

    @functools.cached_property
    def _feeds_main_states(self) -> set[Value]:
        return self._loop.upstream(main_states(self._loop))
