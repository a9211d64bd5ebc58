"""Recognises one or two of a loop's states as a standard cell with masks and resets.

The step's flags are the booleans, one for each row, by which it masks or resets its state.

The step is read once for each setting of its flags. One reading must be the cell itself. Each of
the others must be that cell from a zero state, or must keep the old state, or must give zeros.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxrnn._core.arrays import FLOAT_TYPES
from jaxrnn._fuse.recognition import formulas
from jaxrnn._fuse.recognition.polynomial import Mismatch, Polynomial
from jaxrnn._fuse.recognition.reader import Flags, Reader, StepGraph, Undecided
from jaxrnn._fuse.recognition.skipped import check_discarded
from jaxrnn._fuse.recognition.views import UNITS, Axis, View
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Op, Value

# Each further flag doubles the readings, so a step with more than this is not recognised.
_MOST_FLAGS = 4


class Effect(NamedTuple):
    """What a step does to the rows in which the flags have this setting."""

    flags: Flags
    resets: bool = False  # zeroes the state before the cell
    skips: bool = False  # keeps the old state
    clears: bool = False  # zeroes it afterwards


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A standard cell that was found in a loop, with all that a network's call for it needs."""

    step: StepGraph
    formula: formulas.Formula
    cases: tuple[Effect, ...]  # one for each setting of the flags
    # Both are ordered like the formula's states. The new states are what the cell computes, and the
    # next states are what the step carries on, after any mask or reset.
    new_states: tuple[View, ...]
    next_states: tuple[View, ...]
    passes_nan: bool  # its flags act by multiplying, which leaves a NaN as it is
    shows_nan: bool  # an output is multiplied by the mask, and so shows a skipped step's NaN
    products: tuple[Op, ...]  # the recurrent ones

    @property
    def precision(self) -> Any:
        """The products' precision, never None.

        None would be the default where the network is traced, and not where the loop was.
        """
        return self.step.precision or jax.lax.Precision.DEFAULT


def read(loop: Loop, states: Sequence[Value]) -> Recurrence:
    """Returns the recurrence of one of `loop.cells`, or raises `Mismatch` if no network has it.

    Any axis of the state might hold its units, so each is tried, starting with the last.
    """
    first, carried = states[0], dict(zip(loop.states, loop.next_states, strict=True))
    state_dependent, cycle = graph.descendants(loop.ops, states), loop.cycles[tuple(states)]
    products = tuple(op for op in loop.ops if op.name == "dot_general" and op.outputs[0] in cycle)
    dtype = next(value.dtype for value in products[0].inputs if value in state_dependent)
    is_alike = all(state.shape == first.shape and state.dtype in FLOAT_TYPES for state in states)
    if len(states) > 2 or not is_alike or dtype not in FLOAT_TYPES or 0 in first.shape:
        raise Mismatch
    precision = products[0].params["precision"]
    if not isinstance(precision, tuple | None):
        raise Mismatch(f"{products[0]} names an algorithm, which may round its factors")
    step = StepGraph(graph.producers(loop.ops), state_dependent, loop.varying, dtype, precision)
    reasons = []
    for n, width in reversed(list(enumerate(first.shape))):
        is_split = any(state.aval.sharding.spec[n] for state in states)
        if is_split or jax.export.is_symbolic_dim(width):
            continue
        axes = tuple(Axis.of(UNITS if k == n else k, size) for k, size in enumerate(first.shape))
        views = {View(state, axes): View(carried[state], axes) for state in states}
        try:
            return _read(loop, step, views, products)
        except Mismatch as reason:
            reasons.append(reason)
        except RecursionError:  # no cell is hundreds of operations deep
            break
    raise reasons[0] if reasons else Mismatch


def _read(loop: Loop, step: StepGraph, carried: dict[View, View], products: Any) -> Recurrence:
    """Reads the cell for one choice of the units' axis. `carried` maps each state to its next."""

    def read_next_states(reader: Reader) -> dict[View, Polynomial]:
        return {state: reader.polynomial(view) for state, view in carried.items()}

    readings = list(_readings(step, {}, read_next_states))
    plain, formula = _plain_reading(readings, step)
    next_states = tuple(carried[state] for state in formula.states)
    ordinary = [plain.polynomial(view) for view in next_states]
    new_states = tuple(_earliest(plain, *pair) for pair in zip(ordinary, next_states, strict=True))
    fresh = list(map(Reader(step, plain.flags, from_zero=True).polynomial, new_states))

    def case(reader: Reader) -> Effect:
        """Returns what the step does under the reader's setting of the flags."""
        after = list(map(reader.polynomial, next_states))
        if after == list(map(Polynomial.of, formula.states)):
            return Effect(reader.flags, skips=True)
        new, clears = list(map(reader.polynomial, new_states)), not any(after)
        if new in (ordinary, fresh) and (clears or after == new):
            return Effect(reader.flags, resets=new == fresh, clears=clears)
        raise Mismatch("one of its flags neither skips a step nor sets the state to zero")

    cases = tuple(found for r, _ in readings for _, found in _readings(step, r.flags, case))
    skips = [Reader(step, case.flags) for case in cases if case.skips]
    for skip in skips:
        check_discarded(loop, skip, new_states)
    # Backwards, a network's resets lie between real steps, where the loop's lie on them.
    if loop.reverse and skips and any(case.resets or case.clears for case in cases):
        raise Mismatch("it runs backwards with both a mask and resets")
    flagged = set().union(*(reader.flagged for reader, _ in readings))
    if len(flagged) > 1:
        raise Mismatch("it masks or resets both by `where` and by a product, which passes NaN on")
    return Recurrence(
        step=step,
        formula=formula,
        cases=cases,
        new_states=new_states,
        next_states=next_states,
        passes_nan="mul" in flagged,
        shows_nan=any(skip.flagged for skip in skips),
        products=products,
    )


def _readings(
    step: StepGraph, flags: Flags, read: Callable[..., Any]
) -> Iterator[tuple[Reader, Any]]:
    """Yields what `read` gives for each setting of the further flags that it asks for."""
    reader = Reader(step, flags)
    try:
        result = read(reader)
    except Undecided as undecided:
        if len(flags) == _MOST_FLAGS:
            raise Mismatch from None
        for setting in (False, True):
            yield from _readings(step, {**flags, undecided.args[0]: setting}, read)
    else:
        yield reader, result


def _plain_reading(readings: list[Any], step: StepGraph) -> tuple[Reader, formulas.Formula]:
    """Returns the first reading that is a standard cell, or raises the most telling `Mismatch`."""
    reasons = []
    for reader, new in readings:
        try:
            return reader, formulas.match(new, step)
        except Mismatch as reason:
            reasons.append(reason)
    specific = [reason for reason in reasons if reason.args != Mismatch().args]
    raise (specific or reasons)[0]


def _earliest(reader: Reader, polynomial: Polynomial, like: View) -> View:
    """Returns the first whole value that has this formula, so before any mask."""
    for view, found in reader.found.items():
        if found == polynomial and view.is_whole and {*view.labels} == {*like.labels}:
            return view
    raise Mismatch
