"""Says what each buffer of the general kernel holds, and converts JAX's arrays to and from it."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._ops.loop import integers
from jaxrnn._ops.loop.axes import Axes, Labels
from jaxrnn._ops.loop.graph import Value


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in the kernel's layout, `[*groups, steps, rows, features]`."""

    value: Value
    shape: tuple[Any, ...]  # of the array at one step, with a tiled axis as two
    labels: Labels
    features: tuple[int, ...]  # the axes that lie within a row, in the buffer's order
    has_time: bool = False
    has_rows: bool = True
    summed: tuple[int, ...] = ()  # for a result: its own axes that are still to be summed
    partial: frozenset[Hashable] = frozenset()  # and those of the batch, which it lacks

    @classmethod
    def of(
        cls, axes: Axes, value: Value, labels: Labels, shape: Any = None, **fields: Any
    ) -> "Buffer":
        """Describes a value with these axes. `features` defaults to the value's own order."""
        shape = tuple(value.shape if shape is None else shape)
        for axis, tile in axes.tiles.items():
            if axis in labels:
                n, summed = labels.index(axis), fields.get("summed", ())
                shape = (*shape[:n], axes.sizes[axis], tile, *shape[n + 1 :])
                labels = (*labels[: n + 1], None, *labels[n + 1 :])
                fields["summed"] = (
                    *(m for m in summed if m <= n),
                    *(m + 1 for m in summed if m >= n),
                )
        features = tuple(n for n, axis in enumerate(labels) if axis not in axes.batch)
        fields.setdefault("features", features)
        return cls(value, shape, labels, **fields)

    @property
    def feature_shape(self) -> list[Any]:
        return [self.shape[axis] for axis in self.features]

    @property
    def width(self) -> Any:
        return math.prod(self.feature_shape)

    def dtype(self, floats: np.dtype) -> np.dtype:
        """Returns the type of its elements, in a program that computes with these floats."""
        return np.dtype(f"i{floats.itemsize}") if self.value.dtype in integers.TYPES else floats

    def packed(self, axes: Axes, array: jax.Array) -> jax.Array:
        """Returns an operand in the kernel's layout."""
        steps = array.shape[0] if self.has_time else 1
        groups, rows = (
            [axes.sizes[axis] if axis in self.labels else 1 for axis in kind]
            for kind in (axes.groups, axes.rows)
        )
        array = array.reshape(steps, *self.shape).transpose(self._order(axes))
        array = array.reshape(*groups, steps, *rows, self.width)
        # The kernel has one axis of rows, so an operand must have all the row axes, or none.
        if not set(axes.rows).isdisjoint(self.labels):
            rows = [axes.sizes[axis] for axis in axes.rows]
        array = jnp.broadcast_to(array, (*groups, steps, *rows, self.width))
        return array.reshape(*groups, steps, math.prod(rows), self.width)

    def unpacked(self, axes: Axes, array: jax.Array) -> jax.Array:
        """Returns a result in the shape of its value."""
        steps, groups = array.shape[-3], array.shape[:-3]
        rows = [axes.sizes[axis] if self.has_rows else 1 for axis in axes.rows]
        array = array.reshape(*groups, steps, *rows, *self.feature_shape)
        # Along an axis of the batch that the value lacks, the kernel has its parts or repeats it.
        for place, axis in reversed(list(enumerate([*axes.groups, "time", *axes.rows]))):
            if axis in self.partial:
                array = array.sum(place)
            elif axis not in (*self.labels, "time"):
                array = jax.lax.index_in_dim(array, 0, place, keepdims=False)
        array = array.transpose(np.argsort(self._order(axes)))
        array = array.sum([1 + axis for axis in self.summed]) if self.summed else array
        return array.reshape((steps, *self.value.shape) if self.has_time else self.value.shape)

    def _order(self, axes: Axes) -> list[int]:
        """Returns where each axis of the kernel's layout lies in an array with time first."""
        groups, rows = (
            [1 + self.labels.index(axis) for axis in kind if axis in self.labels]
            for kind in (axes.groups, axes.rows)
        )
        return [*groups, 0, *rows, *(1 + axis for axis in self.features)]
