"""Finds the axes of a step along which its elements are independent.

Axes that an operation lines up, such as those of two addends, are one axis of the step. One that
the recurrence never sums, cuts or joins belongs to the batch. Along it the kernel has *rows*, which
share their weights, or else *groups*. Every other axis holds *features*, and lies within a row.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from jaxrnn._ops.loop import graph, operations, totals
from jaxrnn._ops.loop.body import Loop, Part
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Kind

# One for each axis of an array, or None where that has size 1.
Labels: TypeAlias = tuple[Hashable, ...]


@dataclasses.dataclass
class Links:
    """Which axes of an operation's inputs and outputs line up."""

    labels: list[Sequence[Hashable]]
    mixed: Iterable[Hashable] = ()  # along these an element of a result reads others
    weighted: Iterable[Hashable] = ()  # along these a product's weights differ


def _links(op: Op, varying: set[Value]) -> Links:
    values, params = op.inputs + op.outputs, op.params
    source, result = (range(len(v.shape)) for v in (op.inputs[0], op.outputs[0]))
    if op.name == "dot_general":
        return _product_links(op, varying)
    if operations.of(op).kind is Kind.REDUCTION:
        return Links([source, [n for n in source if n not in params["axes"]]], params["axes"])
    if op.name == "broadcast_in_dim":
        return Links([params["broadcast_dimensions"], result])
    if op.name == "transpose":
        return Links([source, params["permutation"]])
    if op.name in ("reshape", "squeeze"):
        return _reshape_links(op.inputs[0].shape, op.outputs[0].shape)
    if op.name in ("stack", "unstack"):
        whole = max(source, result, key=len)
        part = [n for n in whole if n != params["axis"]]
        ranks = (len(v.shape) for v in values)
        return Links([whole if rank == len(whole) else part for rank in ranks], [params["axis"]])
    # The rest keep their axes in place, and an axis that they cut or join is no longer the same.
    cut = _cut_axes(op)
    axes = enumerate(range(len(v.shape)) for v in values)
    labels: Any = [[(n, place) if n in cut else n for n in own] for place, own in axes]
    return Links(labels, [(n, place) for n in cut for place in range(len(values))])


def _cut_axes(op: Op) -> Sequence[int]:
    params, shapes = op.params, zip(op.inputs[0].shape, op.outputs[0].shape, strict=False)
    match op.name:
        case "concatenate" | "split":
            return [params["axis" if op.name == "split" else "dimension"]]
        case "rev":
            return params["dimensions"]
        case "pad":
            return [n for n, padding in enumerate(params["padding_config"]) if any(padding)]
        case "slice" | "tile":
            return [n for n, (old, new) in enumerate(shapes) if old != new]
    return []


def _reshape_links(old: Sequence[Any], new: Sequence[Any]) -> Links:
    """An axis survives if it has its size, and as many elements before it."""
    before, after = ([(math.prod(s[:n]), size) for n, size in enumerate(s)] for s in (old, new))
    return Links([before, after], set(before) ^ set(after))


def _product_links(op: Op, varying: set[Value]) -> Links:
    contracted, batch = op.params["dimension_numbers"]
    sides, free = [], []
    for side, value in enumerate(op.inputs):
        named = {axis: ("sum", n) for n, axis in enumerate(contracted[side])}
        named |= {axis: ("batch", n) for n, axis in enumerate(batch[side])}
        sides.append([named.get(axis, (side, axis)) for axis in range(len(value.shape))])
        free += [(side, axis) for axis in range(len(value.shape)) if axis not in named]
    result = [("batch", n) for n in range(len(batch[0]))] + free
    weights = (side for side, v in zip(sides, op.inputs, strict=True) if v not in varying)
    weighted = [label for side in weights for label in side]
    return Links([*sides, result], [("sum", n) for n in range(len(contracted[0]))], weighted)


def main_groups(loop: Loop) -> list[tuple[Value, ...]]:
    """Returns the groups of states that the kernel is for: the cells, or else the largest.

    Any other, such as a running loss, has no say in the layout, and runs outside if it must.
    """
    largest = max(map(graph.elements, loop.cycles), default=0)
    return loop.cells or [group for group in loop.cycles if graph.elements(group) == largest]


class Axes:
    """The axes of a part, all of whose operations the kernel has."""

    def __init__(self, part: Part) -> None:
        self._loop = loop = part.loop
        self._parents: dict[Hashable, Hashable] = {}
        self.sizes: dict[Hashable, Any] = {}
        ops = (op for op in loop.ops if op.outputs[0] in loop.varying)
        self._links = {op: _links(op, loop.varying) for op in ops}
        for op, links in self._links.items():
            for value, labels in zip(op.inputs + op.outputs, links.labels, strict=True):
                for axis, label in enumerate(labels):
                    if value in loop.varying and value.shape[axis] != 1:
                        self._join((value, axis), (op, label))
        for state, new in zip(loop.states, loop.next_states, strict=True):
            for axis in range(len(state.shape) if new in loop.varying else 0):
                self._join((state, axis), (new, axis))

        recurrence = set().union(*(loop.cycles[group] for group in main_groups(loop)))
        batch = self._batch_axes([op for op in self._links if op.outputs[0] in recurrence])
        producers = graph.producers(loop.ops)
        read = {*loop.results, *(v for op in loop.ops for v in op.inputs)}
        ends = (producers[term] for term in part.terms if term in producers and term not in read)
        sums = (op for op in ends if totals.is_reduction(op, loop))
        # The kernel sums these over rows and steps at once.
        self.reductions = {op for op in sums if not self._pairs_rows(op, batch)}
        self.rows = self._row_axes(batch)
        self.groups = tuple(axis for axis in batch if axis not in self.rows)
        self.batch = self.groups + self.rows

    def of(self, value: Value) -> Labels:
        """Of a value that varies."""
        sizes = enumerate(value.shape)
        return tuple(None if n == 1 else self._find((value, axis)) for axis, n in sizes)

    def of_input(self, op: Op, place: int) -> Labels:
        """As this operation reads it. A constant's may be others elsewhere."""
        labels = zip(self._links[op].labels[place], op.inputs[place].shape, strict=True)
        return tuple(None if n == 1 else self._find((op, label)) for label, n in labels)

    def mixed_by(self, op: Op) -> set[Hashable]:
        found = {self._find((op, label)) for label in self._links[op].mixed}
        for labels in (self.of(v) for v in op.inputs + op.outputs if v in self._loop.varying):
            found |= {axis for axis in labels if axis and labels.count(axis) > 1}
        return found

    def across_batch(self) -> list[Op]:
        """The operations that mix rows or groups. None is in the recurrence."""
        ops = (op for op in self._links if op not in self.reductions)
        return [op for op in ops if not self.mixed_by(op).isdisjoint(self.batch)]

    def width(self, value: Value) -> int:
        """Returns how many numbers of a value that varies lie in each row."""
        sizes = zip(self.of(value), value.shape, strict=True)
        return math.prod(graph.nominal(size) for axis, size in sizes if axis not in self.batch)

    def _pairs_rows(self, op: Op, batch: list[Hashable]) -> bool:
        """Returns whether a sum's terms pair one row with another, as those of `h @ h.T` do."""
        summed = [self._find((op, label)) for label in self._links[op].mixed]
        axes = [*self.of(op.outputs[0]), *summed]
        return any(axes.count(axis) > 1 for axis in batch)

    def _find(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)
            key = parent
        return key

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self._find(other)] = self._find(one)

    def _batch_axes(self, recurrence: list[Op]) -> list[Hashable]:
        """Those of the largest state that stay apart, less its last if none is mixed."""
        states = self._loop.states
        main = (state for group in main_groups(self._loop) for state in group)
        largest = max(main, key=lambda state: graph.elements([state]))
        mixed = set().union(*map(self.mixed_by, recurrence))
        mixed |= {axis for s in states for axis in self.of(s) if self.of(s).count(axis) > 1}
        own = {axis: n for axis, n in zip(self.of(largest), largest.shape, strict=True) if axis}
        batch = [axis for axis in own if axis not in mixed]
        batch = batch[:-1] if len(batch) == len(own) else batch
        self.sizes = {axis: own[axis] for axis in batch}

        # Cells side by side, as two directions are, can share an axis that never meets their own.
        for state in states:
            for place, size in enumerate(state.shape):
                for axis in batch:
                    other = self.of(state)[place]
                    is_free = size == own[axis] and other not in (*mixed, *batch)
                    if is_free and not self._meet(axis, other):
                        self._join(axis, other)
        return batch

    def _meet(self, one: Hashable, other: Hashable) -> bool:
        return any({one, other} <= set(self.of(value)) for value in self._loop.varying)

    def _row_axes(self, batch: list[Hashable]) -> tuple[Hashable, ...]:
        links = self._links.items()
        rows = set(batch) - {self._find((op, label)) for op, own in links for label in own.weighted}
        for op in self.reductions:
            if op.name == "dot_general":  # one gradient for all rows, but one for each group
                rows &= self.mixed_by(op)
        # An input with only some of the row axes would have to be repeated along the others.
        if any(0 < len(rows.intersection(self.of(v))) < len(rows) for v in self._loop.inputs):
            last_first = reversed([axis for axis in batch if axis in rows])
            rows = {max(last_first, key=lambda axis: graph.nominal(self.sizes[axis]))}
        return tuple(axis for axis in batch if axis in rows)
