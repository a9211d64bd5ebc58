"""Views: rectangular blocks of a step's values, traced back to where their elements came from.

A cell's gate is often a slice of a reshape of a larger array. `origin` follows such a block back
through the operations that only move elements, so that two spellings of it compare equal.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxrnn._ops.loop import operations
from jaxrnn._ops.loop.graph import Op, Value

# An axis is labelled by what it runs over: a cell's units, or the depth that a product sums over.
# An axis of rows is labelled by a number, which is its position in the state.
UNITS, DEPTH = "units", "depth"


class Axis(NamedTuple):
    """A labelled range of indices along one axis. A range of a single element has no label."""

    label: int | str | None = None
    start: Any = 0
    size: Any = 1

    @classmethod
    def of(cls, label: int | str, size: Any, start: Any = 0) -> "Axis":
        return cls(None if size == 1 else label, start, size)

    def moved(self, distance: Any) -> "Axis":
        """Returns the range shifted by `distance`."""
        return self._replace(start=self.start + distance)

    def fits(self, size: Any) -> bool:
        """Returns whether the range lies within an axis of this size."""
        end = self.start + self.size
        is_static = not any(map(jax.export.is_symbolic_dim, (self.start, end, size)))
        return self.start >= 0 and end <= size if is_static else (self.start, end) == (0, size)


class View(NamedTuple):
    """A block of a value, with one range for each of its axes.

    The block counts as broadcast along any label that it lacks.
    """

    value: Value
    axes: tuple[Axis, ...]

    @property
    def labels(self) -> list[int | str]:
        return [axis.label for axis in self.axes if axis.label is not None]

    @property
    def rows(self) -> set[int]:
        """The labels of its axes of rows."""
        return {label for label in self.labels if isinstance(label, int)}

    @property
    def width(self) -> Any:
        """The number of units that it spans."""
        return next((axis.size for axis in self.axes if axis.label == UNITS), 1)

    @property
    def is_whole(self) -> bool:
        return tuple(axis.size for axis in self.axes) == self.value.shape

    def operand(self, value: Value) -> "View":
        """Returns the block of `value` that an elementwise operation reads to give this block."""
        pairs = zip(self.axes, value.shape, strict=False)
        return View(value, tuple(Axis() if size == 1 else axis for axis, size in pairs))

    def along(self, label: str, /, **window: Any) -> "View":
        """Returns the view with these fields replaced in the axis that has this label."""
        axes = (axis._replace(**window) if axis.label == label else axis for axis in self.axes)
        return View(self.value, tuple(axes))

    def read(self, array: jax.Array, labels: Sequence[int | str]) -> jax.Array:
        """Returns the block of `[T, *shape]` as `[T, *labels]`. A label it lacks gets size 1."""
        for n, (axis, size) in enumerate(zip(self.axes, self.value.shape, strict=True), 1):
            if axis.size != size:
                array = lax.slice_in_dim(array, axis.start, axis.start + axis.size, axis=n)
        array = lax.squeeze(array, [n for n, axis in enumerate(self.axes, 1) if axis.label is None])
        own = self.labels
        array = lax.transpose(array, [0, *(1 + own.index(x) for x in labels if x in own)])
        return lax.expand_dims(array, [n for n, x in enumerate(labels, 1) if x not in own])

    def write(self, array: jax.Array, labels: Sequence[int | str]) -> jax.Array:
        """Undoes `read` for a view of a whole value, and so returns `[T, *shape]`."""
        order = [*self.labels, *(label for label in labels if label not in self.labels)]
        array = lax.transpose(array, [0, *(1 + labels.index(label) for label in order)])
        return lax.reshape(array, (array.shape[0], *self.value.shape))


def origin(view: View, producers: Mapping[Value, Op]) -> View:
    """Returns the same elements, in the earliest value that holds them as one block."""
    while (op := producers.get(view.value)) and (earlier := _before(op, view)):
        view = earlier
    return view


def pieces(op: Op, view: View) -> list[View]:
    """Returns the block in the coordinates of each operand of a concatenation."""
    n = op.params["dimension"]
    starts = itertools.accumulate((value.shape[n] for value in op.inputs), initial=0)
    axes = ((*view.axes[:n], view.axes[n].moved(-start), *view.axes[n + 1 :]) for start in starts)
    return list(map(View, op.inputs, axes))


def _before(op: Op, view: View) -> View | None:
    """Returns the same elements as a block of an operand of `op`, or None if they are not one."""
    if not op.inputs or op.inputs[0].dtype != view.value.dtype:
        return None
    first, params, axes = op.inputs[0], op.params, list(view.axes)
    match op.name:
        case _ if (
            own := operations.of(op)
        ).category is operations.Category.IDENTITY and own.is_linear:
            pass
        case "broadcast_in_dim":
            kept = tuple(axes[n] for n in params["broadcast_dimensions"])
            return View(first, kept).operand(first)
        case "tile" if len(first.shape) == len(axes):
            is_spread = all(1 in pair for pair in zip(first.shape, params["reps"], strict=True))
            return view.operand(first) if is_spread else None
        case "transpose":
            axes = [axes[params["permutation"].index(n)] for n in range(len(axes))]
        case "reshape" | "squeeze" if op.name == "squeeze" or params["dimensions"] is None:
            return _reshaped(view, first)
        case "reduce_and" | "reduce_or" if all(first.shape[n] == 1 for n in params["axes"]):
            return _reshaped(view, first)
        case "slice" if all(stride == 1 for stride in params["strides"] or ()):
            axes = list(map(Axis.moved, axes, params["start_indices"]))
        case "split":
            n = params["axis"]
            axes[n] = axes[n].moved(sum(params["sizes"][: op.outputs.index(view.value)]))
        case "unstack":
            axes.insert(params["axis"], Axis(start=op.outputs.index(view.value)))
        case "stack" if axes[params["axis"]].label is None:
            first = op.inputs[axes.pop(params["axis"]).start]
        case "concatenate":
            n = params["dimension"]
            return next((p for p in pieces(op, view) if p.axes[n].fits(p.value.shape[n])), None)
        case _:
            return None
    return View(first, tuple(axes))


def _reshaped(view: View, value: Value) -> View | None:
    """Returns the same elements as a block of `value`, which has another shape, or None.

    Each range moves to the axis that has the same stride in memory, if it fits there.
    """
    old, new = view.value.shape, value.shape
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        wide = (axis for axis, n in zip(view.axes, old, strict=True) if n != 1)
        return View(value, tuple(Axis() if n == 1 else next(wide) for n in new))
    if 0 in new or any(map(jax.export.is_symbolic_dim, (*old[1:], *new[1:]))):
        return None
    strided = [(math.prod(old[n + 1 :]), axis) for n, axis in enumerate(view.axes)]
    offset = sum(stride * axis.start for stride, axis in strided)
    windows = {stride: axis for stride, axis in strided if axis.label is not None}
    axes = []
    for n, size in enumerate(new):
        stride = math.prod(new[n + 1 :])
        start, offset = divmod(offset, stride)
        axes.append((Axis() if size == 1 else windows.pop(stride, Axis()))._replace(start=start))
    fit = all(axis.label is None or axis.fits(n) for axis, n in zip(axes, new, strict=True))
    return View(value, tuple(axes)) if fit and not windows else None
