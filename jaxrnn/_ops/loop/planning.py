"""Decides which part of a loop the general kernel runs, in which layout, and whether that pays."""

import math
from typing import NamedTuple

from jaxrnn._ops.loop import addresses, costs, fission, graph, indexing, operations, totals
from jaxrnn._ops.loop.axes import Axes, largest_main_state, main_groups, main_states
from jaxrnn._ops.loop.body import Loop, Part, Unfusable
from jaxrnn._ops.loop.graph import Graph, Op, Value
from jaxrnn._ops.loop.operations import Category
from jaxrnn._ops.loop.translation import Translation

# In all values of one row together. No cache holds more, and translation gives each an address.
_MOST_NUMBERS = 1 << 21
_MANY_PIECES = 8  # instructions for one operation, from which a reason blames that operation
# If a state's last axis is no longer than this, its rows may do better in the vector lanes.
_SHORT_AXIS = 24


class Plan(NamedTuple):
    """A loop's sums over time, the split of its other work, and the program for the core."""

    totals: totals.Totals
    split: fission.Split
    translation: Translation
    time_ratio: float  # the kernel's estimated time over XLA's, for the operations that it takes


def plan(loop: Loop, most_ratio: float, devices: int = 1) -> Plan:
    """Returns the fastest way to run a loop on the kernel.

    Raises `Unfusable` if there is none, or if it takes over `most_ratio` times as long as XLA.
    """
    sums = totals.find(loop)
    if not sums.rest.loop.states:
        raise Unfusable("no step depends on an earlier one")
    whole = Part(_with_simple_indexing(sums.rest.loop), sums.rest.terms)
    plans, reasons = [], []
    for in_lanes in _layouts(whole.loop):
        try:
            plans.append(_plan_in_layout(sums, whole, in_lanes, devices))
        except Unfusable as reason:
            reasons.append(reason)
    if not plans:
        raise reasons[0]
    best = min(plans, key=lambda each: each.time_ratio)
    if best.time_ratio > most_ratio:
        raise Unfusable(_why_slow(best.translation))
    return best


def _layouts(loop: Loop) -> list[bool]:
    """Returns the values of `in_lanes` that are worth a try."""
    shape = list(map(graph.nominal, largest_main_state(loop).shape))
    axis = addresses.innermost_axis(shape)
    has_products = any(op.name == "dot_general" for op in loop.varying_ops)
    is_vector = sum(size > 1 for size in shape) == 1  # whose products may still be one for each row
    is_short = axis is not None and (has_products if is_vector else shape[axis] <= _SHORT_AXIS)
    return [False, True] if is_short else [False]


def _between_main_states(loop: Loop) -> set[Value]:
    """Returns the values that can be computed neither before all steps nor after them."""
    states = main_states(loop)
    return loop.downstream(states) & loop.upstream(states)


def _with_simple_indexing(loop: Loop) -> Loop:
    """Rewrites the indexing within the recurrence. XLA does the rest, for all steps at once."""
    serial = _between_main_states(loop)

    def simpler(op: Op) -> Graph | None:
        if op.name not in indexing.READS + indexing.WRITES or op.outputs[0] not in serial:
            return None
        return indexing.rewritten(op, is_constant=op.inputs[0] not in loop.varying)

    simple = loop.rewritten(simpler)
    return simple if simple is loop else simple.opened


def _plan_in_layout(sums: totals.Totals, whole: Part, in_lanes: bool, devices: int) -> Plan:
    """Moves operations out of the core until the kernel can run the rest, and translates that."""
    loop, serial = whole.loop, _between_main_states(whole.loop)
    outside = [op for op in loop.varying_ops if _runs_outside(op, op.outputs[0] in serial)]
    while True:
        split = _split(whole, outside)
        axes = Axes(split.core, in_lanes, devices)
        if not (mixing := axes.across_batch()):
            break
        outside += mixing
    if in_lanes and axes.lanes is None:
        raise Unfusable("it has no rows to put in the vector lanes")

    core, original = split.core.loop, sums.rest.loop
    after = loop.downstream(loop.states) - core.varying
    later = graph.multiply_adds(op for op in loop.varying_ops if op.outputs[0] in after)
    if outside and loop.cells and later > graph.multiply_adds(core.varying_ops):
        raise Unfusable(f"{_obstacle(loop, outside)}, and that leaves most products to XLA")
    handed = graph.elements(core.inputs + core.outputs)
    own = sums.loop.states + sums.loop.inputs + sums.loop.outputs
    if handed > fission.MOST_GROWTH * graph.elements(own):
        raise Unfusable(f"{_obstacle(loop, outside)}, whose arrays are too large to keep")
    _check_size(core, axes)
    translation = Translation(split.core, axes)
    # Indexing is charged to XLA as it was written.
    taken = {op.origin for op in core.varying_ops}
    in_xla = costs.in_xla(original, [op for op in original.varying_ops if op.origin in taken])
    return Plan(sums, split, translation, costs.in_kernel(translation) / in_xla)


def _runs_outside(op: Op, is_serial: bool) -> bool:
    """Returns whether the kernel lacks an operation, or has it only for where there is no choice.

    A 64-bit integer would make the whole program compute in float64.
    """
    is_long = any(value.dtype == "int64" for value in op.inputs + op.outputs)
    is_last_resort = is_long or operations.of(op).category is Category.LOOKUP
    return not operations.is_known(op) or (is_last_resort and not is_serial)


def _split(whole: Part, outside: list[Op]) -> fission.Split:
    """Puts what the kernel lacks before it if a main state needs that, and else after it."""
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
    split = fission.split(whole, early, loop.varying - late)
    if not split.core.loop.states:
        raise Unfusable(_obstacle(loop, outside))
    return split


def _obstacle(loop: Loop, outside: list[Op]) -> str:
    """Describes the operation outside the kernel that matters most: one on a main cycle first."""
    cycles = set().union(*(loop.cycles[group] for group in main_groups(loop)))
    serial = loop.downstream(loop.states)

    def rank(op: Op) -> tuple[bool, ...]:
        follows_another = not operations.is_held(op.inputs[0])
        return cycles.isdisjoint(op.outputs), op.outputs[0] not in serial, follows_another

    if not outside:
        return f"the kernel has no {loop.states[0].aval.str_short()}, which is a state's type"
    op = min(outside, key=rank)
    odd = [v for v in op.inputs + op.outputs if not operations.is_held(v)]
    if not _runs_outside(op, is_serial=False):
        return f"the batch's rows meet in {op}"
    if odd and (operations.of(op).category is not Category.OTHER or op.name == "complex"):
        return f"the kernel has no {odd[0].aval.str_short()}, for {op}"
    return f"the kernel cannot run {op}"


def _check_size(core: Loop, axes: Axes) -> None:
    """Declines from the shapes alone what would take much time or memory to translate."""
    ops = [op for op in core.varying_ops if op not in axes.reductions]
    in_row = [op for op in ops if op.name == "dot_general" and not axes.has_shared_matrix(op)]

    def work(product: Op) -> int:
        (summed, _), _ = product.params["dimension_numbers"]
        shape = axes.in_row(product.inputs[0].shape, axes.of_input(product, 0))
        return axes.width(product.outputs[0]) * math.prod(graph.nominal(shape[n]) for n in summed)

    if sum(map(work, in_row)) > _MOST_NUMBERS:
        raise Unfusable(_for_product(max(in_row, key=work), core))
    values = {*core.states, *core.inputs, *(value for op in ops for value in op.outputs)}
    if (numbers := sum(map(axes.width, values))) > _MOST_NUMBERS:
        reason = f"its step works on {numbers:,} numbers in each row, which no cache holds"
        raise Unfusable(_meeting_of_rows(core, axes) or reason)


def _for_product(op: Op, core: Loop) -> str:
    """Returns the reason for a product that is too large to do within each row."""
    if core.varying.issuperset(op.inputs):
        return f"XLA is faster at {op}, both of whose factors change at each step"
    return f"XLA is faster at {op}, whose matrix differs from row to row"


def _meeting_of_rows(core: Loop, axes: Axes) -> str | None:
    """Returns a reason if a sum over the largest state's first axis has left only one row."""
    first, *others = [axis for axis in axes.of(axes.largest_state) if axis] or [None]
    recurrence = _between_main_states(core)
    for op in core.varying_ops if others and not axes.batch else ():
        is_sum = operations.of(op).category in (Category.REDUCTION, Category.PRODUCT)
        if is_sum and op.outputs[0] in recurrence and first in axes.mixed_by(op):
            return f"the batch's rows meet in {op}"
    return None


def _why_slow(translation: Translation) -> str:
    """Names what makes a program slow, if one thing does."""
    core, axes = translation.loop, translation.axes
    if reason := _meeting_of_rows(core, axes):
        return reason
    op, pieces = max(translation.pieces.items(), key=lambda item: item[1], default=(None, 0))
    if op and pieces >= _MANY_PIECES:
        if op.name == "dot_general" and not axes.has_shared_matrix(op):
            return _for_product(op, core)
        return f"the kernel would do {op} in {pieces:,} pieces for each row, so XLA is faster"
    state = axes.largest_state.aval.str_short()
    return f"XLA is about as fast as the kernel at {core.length} such steps of a {state} state"
