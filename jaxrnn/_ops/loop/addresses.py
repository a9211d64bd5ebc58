"""Arrays of addresses, and how to cut them into the rectangles that instructions work on.

A *node* is a run of numbers in each row of the batch. An *address* is one integer that holds a
node's index and an offset within it. A value of the step is a NumPy array of addresses, so
slicing, joining, transposing and broadcasting it cost the kernel nothing.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Addresses: TypeAlias = np.ndarray

OFFSET_BITS = 32
_WITHIN_A_NODE = 1 << (OFFSET_BITS - 1)  # two addresses that differ by less share their node


class Place(NamedTuple):
    """A rectangle of elements in a node. See `Place` in lib/cpu/loop/instruction.h."""

    node: int
    offset: int
    stride: int = 1
    line_stride: int = 0


class Rectangle(NamedTuple):
    """`lines` lines of `length` elements, and where each operand has them."""

    lines: int
    length: int
    places: tuple[Place, ...]


def place_of(address: Any, stride: int = 1, line_stride: int = 0) -> Place:
    node, offset = divmod(int(address), 1 << OFFSET_BITS)
    return Place(node, offset, stride, line_stride)


def as_table(x: Addresses, *axes: Sequence[int]) -> Addresses:
    """Returns the array with one axis for each list of its axes."""
    sizes = [math.prod(x.shape[n] for n in some) for some in axes]
    return x.transpose([n for some in axes for n in some]).reshape(sizes)


def untransposed(x: Addresses, order: Sequence[int]) -> Addresses:
    """Undoes `x.transpose(order)`."""
    return np.asarray(x).transpose(np.argsort(order).tolist())


def is_contiguous(addresses: Addresses) -> bool:
    return bool((np.diff(addresses.ravel()) == 1).all())


def without_repeats(addresses: Addresses) -> Addresses:
    """Returns the array as it was before any broadcast, with size 1 along each repeated axis."""
    return addresses[(*(slice(None) if step else slice(1) for step in addresses.strides), ...)]


def steps_along(addresses: Addresses, axis: int) -> np.ndarray:
    """Returns the differences between neighbours along an axis that has at least two elements."""
    is_repeated = addresses.strides[axis] == 0
    return np.zeros(1, int) if is_repeated else np.diff(without_repeats(addresses), axis=axis)


def even_step(addresses: Addresses, axis: int) -> int | None:
    """Returns the one difference between all neighbours along an axis, or None if there is none."""
    steps = steps_along(addresses, axis)
    step = int(steps.flat[0])
    return step if (steps == step).all() and abs(step) < _WITHIN_A_NODE else None


def innermost_axis(shape: Sequence[int]) -> int | None:
    """Returns the last axis that has more than one element."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)


def is_scattered(addresses: Addresses) -> bool:
    """Returns whether most neighbours in the array are neither neighbours in memory nor equal."""
    if (axis := innermost_axis(addresses.shape)) is None:
        return False
    steps = steps_along(addresses, axis)
    return 2 * int(((steps != 0) & (steps != 1)).sum()) > steps.size


def stretches(operands: Sequence[Addresses], any_stride: bool = False) -> list[Rectangle]:
    """Cuts flat arrays into single lines, in which each is contiguous or repeats one element."""
    table = np.stack(operands)
    is_allowed = _stays_in_nodes if any_stride else lambda steps: set(steps) <= {0, 1}
    found = []
    for start, length, steps in _runs(table, is_allowed):
        strides = steps if length > 1 else [1] * len(operands)
        found.append(Rectangle(1, length, tuple(map(place_of, table[:, start], strides))))
    return found


def rectangles(operands: Sequence[Addresses], any_stride: bool = False) -> list[Rectangle]:
    """Cuts flat arrays into stretches, and joins those that are alike and evenly spaced."""
    lines, count = stretches(operands, any_stride), len(operands)
    # Each column describes a line: first its offsets, and then what must not change in a rectangle.
    table = np.array(
        [
            [place.offset for place in places]
            + [length, *(x for p in places for x in (p.node, p.stride))]
            for _, length, places in lines
        ]
    ).T
    found = []
    for start, number, steps in _runs(table, lambda steps: not any(steps[count:])):
        _, length, places = lines[start]
        spaced = (p._replace(line_stride=step) for p, step in zip(places, steps, strict=False))
        found.append(Rectangle(number, length, tuple(spaced)))
    return found


def evenly_spaced(starts: Sequence[Addresses], length: int) -> list[Rectangle]:
    """Groups contiguous lines, given by their first addresses, into rectangles."""
    table = np.stack([addresses.ravel() for addresses in starts])
    return [
        Rectangle(lines, length, tuple(map(place_of, table[:, start], [1] * len(steps), steps)))
        for start, lines, steps in _runs(table, _stays_in_nodes)
    ]


def _stays_in_nodes(steps: list[int]) -> bool:
    return all(abs(step) < _WITHIN_A_NODE for step in steps)


def _runs(
    table: np.ndarray, is_allowed: Callable[[list[int]], bool]
) -> Iterator[tuple[int, int, list[int]]]:
    """Cuts a table's columns into runs, along which each of its rows advances by one allowed step.

    Yields each run's first column, its length and those steps. A run of one has steps of zero.
    """
    steps, size = np.diff(table), table.shape[1]
    changes = (np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1).tolist()
    start = 0
    while start < size:
        if start + 1 < size and is_allowed(own := steps[:, start].tolist()):
            later = bisect.bisect_right(changes, start)
            end = changes[later] + 1 if later < len(changes) else size
        else:
            own, end = [0] * len(table), start + 1
        yield start, end - start, own
        start = end
