"""Decides which part of a loop the general kernel runs, and whether that is worth it."""

import math
from typing import NamedTuple

from jaxrnn._ops.loop import fission, graph, operations, totals
from jaxrnn._ops.loop.axes import Axes, main_groups
from jaxrnn._ops.loop.body import Loop, Part, Unfusable
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.operations import Kind
from jaxrnn._ops.loop.program import PRODUCTS, Stage
from jaxrnn._ops.loop.translation import Translation

# Rough times, in multiply-adds of a large product. They need only catch a plan that is far off.
_ELEMENT, _ROW, _INSTRUCTION, _XLA_OPERATION = 4, 128, 256, 4096
_FEWEST_ROWS = 4  # a product of fewer takes as long, as it waits for its weights
_MOST_SLOWDOWN = 1.6
# In all values of one row together. No cache holds more, and translation gives each an address.
_MOST_NUMBERS = 1 << 21
_MANY_PIECES = 8


class Plan(NamedTuple):
    totals: totals.Totals
    split: fission.Split
    translation: Translation


def plan(loop: Loop) -> Plan:
    """Raises `Unfusable` unless the kernel can run the recurrence, and most of the products."""
    sums = totals.find(loop)
    whole = sums.rest.loop
    if not whole.states:
        raise Unfusable("no step depends on an earlier one")
    varying = [op for op in whole.ops if op.outputs[0] in whole.varying]
    outside = [op for op in varying if not operations.is_known(op)]
    while True:
        split = _split(sums.rest, outside)
        axes = Axes(split.core)
        if not (mixing := axes.across_batch()):
            break
        outside += mixing

    core = split.core.loop
    kept = [op for op in core.ops if op.outputs[0] in core.varying]
    if 2 * _multiply_adds(kept) < _multiply_adds(varying):
        raise Unfusable(f"{_obstacle(whole, outside)}, and that leaves most products to XLA")
    handed = graph.elements(core.inputs + core.outputs)
    if handed > fission.MOST_GROWTH * graph.elements(loop.states + loop.inputs + loop.outputs):
        raise Unfusable(f"{_obstacle(whole, outside)}, whose arrays are too large to keep")
    limit = _MOST_SLOWDOWN * sum(map(_xla_time, kept))
    _check_size(core, [op for op in kept if op not in axes.reductions], axes, limit)
    translation = Translation(split.core, axes)
    if kernel_time(translation) > limit:
        raise Unfusable(_why_slow(core, axes, translation))
    return Plan(sums, split, translation)


def _split(whole: Part, outside: list[Op]) -> fission.Split:
    """What the kernel lacks goes before it if a main state needs it, and else after."""
    loop, foreign = whole.loop, {v for op in outside for v in op.outputs}
    foreign |= {state for state in loop.states if not operations.is_held(state)}
    groups = [group for group in main_groups(loop) if foreign.isdisjoint(loop.cycles[group])]
    own = [state for group in groups for state in group]
    if not own:
        raise Unfusable(_obstacle(loop, outside))
    needed = loop.upstream(own)
    early = [v for op in outside if not needed.isdisjoint(op.outputs) for v in op.outputs]
    early += foreign & needed
    late = loop.downstream(foreign - loop.upstream(early))
    return fission.split(whole, early, loop.varying - late)


def _obstacle(loop: Loop, outside: list[Op]) -> str:
    """Describes the operation outside the kernel that matters most: one on a main cycle first."""
    cycles = set().union(*(loop.cycles[group] for group in main_groups(loop)))
    serial = loop.downstream(loop.states)

    def rank(op: Op) -> tuple[bool, ...]:
        is_effect = not operations.is_held(op.inputs[0])  # of an earlier obstacle
        return cycles.isdisjoint(op.outputs), op.outputs[0] not in serial, is_effect

    if not outside:
        return f"the kernel has no {loop.states[0].aval.str_short()}, which is a state's type"
    op = min(outside, key=rank)
    odd = [v for v in op.inputs + op.outputs if not operations.is_held(v)]
    if operations.is_known(op):
        return f"the batch's rows meet in {op}"
    if odd and operations.of(op).kind is not Kind.OTHER:
        return f"the kernel has no {odd[0].aval.str_short()}, for {op}"
    return f"the kernel cannot run {op}"


def _check_size(core: Loop, ops: list[Op], axes: Axes, limit: float) -> None:
    """Declines from the shapes alone what would take much time or memory to translate."""
    unweighted = [op for op in ops if op.name == "dot_general" and totals.is_reduction(op, core)]
    if 2 * _ELEMENT * _multiply_adds(unweighted) > limit:
        op = max(unweighted, key=lambda op: _multiply_adds([op]))
        raise Unfusable(f"XLA is faster at {op}, both of whose factors change at each step")
    numbers = sum(map(axes.width, core.varying))
    numbers += sum(axes.width(op.outputs[0]) * _depth(op) for op in unweighted)
    if numbers > _MOST_NUMBERS:
        reason = f"its step works on {numbers:,} numbers in each row, which no cache holds"
        raise Unfusable(_meeting_of_rows(core, axes) or reason)


def _meeting_of_rows(core: Loop, axes: Axes) -> str | None:
    """Returns a reason if a sum over the largest state's first axis has left only one row."""
    labels = axes.of(max(core.states, key=lambda state: graph.elements([state])))
    first, *others = [axis for axis in labels if axis] or [None]
    for op in core.ops if others and not axes.batch else ():
        is_sum = operations.of(op).kind in (Kind.REDUCTION, Kind.PRODUCT)
        if is_sum and op.outputs[0] in core.varying and first in axes.mixed_by(op):
            return f"the batch's rows meet in {op}"
    return None


def _why_slow(core: Loop, axes: Axes, translation: Translation) -> str:
    if reason := _meeting_of_rows(core, axes):
        return reason
    op, pieces = max(translation.pieces.items(), key=lambda item: item[1], default=(None, 0))
    if pieces >= _MANY_PIECES:
        return f"the kernel would do {op} in {pieces:,} pieces for each row, so XLA is faster"
    state = max(core.states, key=lambda state: graph.elements([state]))
    if _ELEMENT * (width := axes.width(state)) > 2 * _ROW:
        return "XLA is faster at elementwise work on arrays this large, as it makes fewer passes"
    rows = f"{graph.elements([state]) // width:,} separate rows of {width}"
    return f"the kernel would take the {state.aval.str_short()} state as {rows}, and pays for each"


def is_tiny(loop: Loop) -> bool:
    """XLA compiles a loop whose step touches under a kilobyte to one unbeatable kernel."""
    products = [op for op in loop.opened.ops if op.name == "dot_general"]
    touched = [*loop.arguments, *loop.results, *loop.results]
    touched += [value for op in products for value in op.inputs + op.outputs]
    return sum(graph.elements([value]) * value.dtype.itemsize for value in touched) < 1024


def _multiply_adds(ops: list[Op]) -> int:
    return sum(graph.elements(op.outputs) * _depth(op) for op in ops if op.name == "dot_general")


def _depth(product: Op) -> int:
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(graph.nominal(product.inputs[0].shape[n]) for n in summed)


def _xla_time(op: Op) -> int:
    if op.name != "dot_general":
        return _XLA_OPERATION + _ELEMENT * graph.elements(op.inputs[:1] + op.outputs) // 2
    reading = _FEWEST_ROWS * graph.elements(op.inputs + op.outputs)
    return _XLA_OPERATION + max(_multiply_adds([op]), reading)


def kernel_time(translation: Translation) -> int:
    """Estimates the time of one step."""
    groups = math.prod(map(graph.nominal, translation.groups.values()))
    rows = math.prod(map(graph.nominal, translation.rows.values()))
    time = 0
    for stage, (code, count, _, depth) in translation.program.code:
        if code in PRODUCTS:
            time += count * depth * (max(rows, _FEWEST_ROWS) if stage == Stage.STEP else rows)
        time += _INSTRUCTION + rows * (_ROW + _ELEMENT * count)
    return groups * time
