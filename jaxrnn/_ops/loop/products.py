"""Translates `dot_general` into the general kernel's instructions, in one of three ways."""

import dataclasses
import itertools
import math

import numpy as np

from jaxrnn._ops.loop.addresses import Addresses, as_table
from jaxrnn._ops.loop.axes import Axes, Labels
from jaxrnn._ops.loop.buffers import Buffer
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.placement import Placement


@dataclasses.dataclass(frozen=True)
class _Side:
    """The axes of one factor of a product."""

    labels: Labels
    batch: list[int]
    summed: list[int]
    free: list[int]

    @classmethod
    def of(cls, op: Op, place: int, axes: Axes) -> "_Side":
        labels = axes.of_input(op, place)
        summed, batch = (list(both[place]) for both in op.params["dimension_numbers"])
        free = [n for n in range(len(labels)) if n not in summed + batch]
        return cls(labels, batch, summed, free)


def in_row(placed: Placement, op: Op, order: list[int]) -> Addresses:
    """Emits a product as sums within each row. The result has its axes in the given order."""
    left, right = (_Side.of(op, n, placed.axes) for n in (0, 1))
    is_last = [
        left.labels[n] is not None and left.labels[n] == placed.axes.lanes for n in left.summed
    ]
    factors = []
    for x, side in zip(placed.inputs(op), (left, right), strict=True):
        summed = [side.summed[n] for n in np.argsort(is_last, kind="stable")]
        x = as_table(x, *([n] for n in side.batch + side.free), summed)
        # The result's axes are the batch axes, the left factor's own, and the right one's.
        start, count = (
            (x.ndim - 1, len(right.free)) if side is left else (len(side.batch), len(left.free))
        )
        x = np.expand_dims(x, tuple(range(start, start + count)))
        factors.append(x.transpose(*order, len(order)))
    return placed.code.sum_of_products(*factors)


def with_shared_matrix(placed: Placement, op: Op) -> Addresses:
    """Emits a product for the matrix kernel. The result has three axes: batch, left and right."""
    sides = [_Side.of(op, n, placed.axes) for n in (0, 1)]
    place = int(op.inputs[0] in placed.loop.varying)
    weights, side, own = op.inputs[place], sides[place], sides[1 - place]
    left = as_table(placed.addresses[op.inputs[1 - place]], own.batch, own.free, own.summed)
    (matrices, lines, depth), shape = left.shape, placed.in_row(weights.shape, side.labels)
    columns = math.prod(shape) // (matrices * depth)
    # Either order of its axes serves, so XLA need not transpose it.
    transposed = max(side.free, default=-1) < min(side.summed, default=-1)
    order = side.batch + (side.free + side.summed if transposed else side.summed + side.free)
    features = tuple(n for n in order if side.labels[n] not in placed.axes.batch)
    first = placed.first_address(Buffer.of(placed.axes, weights, side.labels, features=features))
    starts = first + np.arange(matrices).repeat(lines) * depth * columns
    out = placed.code.product(left.reshape(-1, depth), starts, columns, transposed)
    out = out.reshape(matrices, lines, columns)
    return out if place else out.swapaxes(1, 2)


def total(placed: Placement, op: Op) -> Buffer:
    """Emits the sum of a product over rows and steps, and returns the result that holds it.

    Any other axis that the product sums stays in the result, after the product's own axes.
    """
    sides = [_Side.of(op, n, placed.axes) for n in (0, 1)]
    pairs = zip(placed.inputs(op), sides, strict=True)
    tables = [as_table(x, side.batch + side.summed, side.free) for x, side in pairs]
    (term,), (left, right) = op.outputs, sides
    summed = [n for n in left.summed if left.labels[n] not in placed.axes.rows]
    shape = term.shape + tuple(op.inputs[0].shape[n] for n in summed)
    labels = placed.axes.of(term) + tuple(left.labels[n] for n in summed)
    edges = np.cumsum([0, len(left.batch), len(left.free), len(right.free), len(summed)])
    batch, *free, extra = (tuple(range(a, b)) for a, b in itertools.pairwise(edges))
    # JAX's rule gives a weight's gradient transposed.
    if tables[0].shape[1] >= tables[1].shape[1]:
        tables, free = tables[::-1], free[::-1]
    placed.code.accumulate(*tables)
    order = batch + extra + free[0] + free[1]
    features = tuple(n for n in order if labels[n] not in placed.axes.batch)
    return Buffer.of(
        placed.axes, term, labels, shape, features=features, has_rows=False, summed=extra
    )
