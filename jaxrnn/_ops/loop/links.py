"""Says, for one operation, which axes of its operands and results are the same axis."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from jaxrnn._ops.loop import operations
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Category


@dataclasses.dataclass
class Links:
    """A label for each axis of each operand and result. Axes with equal labels line up."""

    labels: list[Sequence[Hashable]]
    summed: Iterable[Hashable] = ()  # the operation adds up its elements along these axes
    mixed: Iterable[Hashable] = ()  # along these, it needs all the elements in some other way


def links_of(op: Op, varying: set[Value]) -> Links:
    """Takes an operation that the kernel has, and the values that change from step to step."""
    values, params = op.inputs + op.outputs, op.params
    source, result = (range(len(v.shape)) for v in (op.inputs[0], op.outputs[0]))
    if op.name == "dot_general":
        return _product_links(op, varying)
    if operations.of(op).category is Category.REDUCTION:
        kept = [n for n in source if n not in params["axes"]]
        how = "summed" if op.name == "reduce_sum" else "mixed"
        return Links([source, kept], **{how: params["axes"]})
    if op.name == "gather":  # in the form that `indexing` gives it
        *outer, line = result
        table = [*params["dimension_numbers"].start_indices_batching_dims, "entry", line]
        return Links([table, [*outer, "index"], result], mixed=["entry", line])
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
        each: Any = [whole if rank == len(whole) else part for rank in ranks]
        return Links(each, mixed=[params["axis"]])
    # The rest keep their axes in place, and an axis that they cut or join is no longer the same.
    cut = _cut_axes(op)
    axes = enumerate(range(len(v.shape)) for v in values)
    labels: Any = [[(n, place) if n in cut else n for n in own] for place, own in axes]
    return Links(labels, mixed=[(n, place) for n in cut for place in range(len(values))])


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
    """An axis survives a reshape if it keeps its size and the number of elements before it."""
    before, after = ([(math.prod(s[:n]), size) for n, size in enumerate(s)] for s in (old, new))
    return Links([before, after], mixed=set(before) ^ set(after))


def _product_links(op: Op, varying: set[Value]) -> Links:
    contracted, batch = op.params["dimension_numbers"]
    sides, free = [], []
    for side, value in enumerate(op.inputs):
        named = {axis: ("sum", n) for n, axis in enumerate(contracted[side])}
        named |= {axis: ("batch", n) for n, axis in enumerate(batch[side])}
        sides.append([named.get(axis, (side, axis)) for axis in range(len(value.shape))])
        free += [(side, axis) for axis in range(len(value.shape)) if axis not in named]
    result = [("batch", n) for n in range(len(batch[0]))] + free
    # The matrix kernel computes all columns of a product with constant weights together.
    columns = [label for label in free if op.inputs[label[0]] not in varying]
    return Links([*sides, result], [("sum", n) for n in range(len(contracted[0]))], columns)
