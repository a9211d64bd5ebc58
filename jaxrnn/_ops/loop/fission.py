"""Splits a loop in three: what can run before its core, the core, and what can run after it."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from jaxrnn._core.arrays import widened_type
from jaxrnn._core.mesh import as_type
from jaxrnn._ops.loop import graph, indexing, operations, totals
from jaxrnn._ops.loop.body import Part, Runner, delayed, last_step, over_time
from jaxrnn._ops.loop.graph import Environment, Value

Values: TypeAlias = Collection[Value]
# Running all steps at once stores each value for every step. A value may be this many times as
# large as the loop's own states, inputs and outputs together. Both limits here are estimates.
MOST_GROWTH = 16
_SMALL = 1 << 24  # elements, over all steps, that any value may have


@dataclasses.dataclass(frozen=True)
class Split:
    """A loop, and three loops that compute the same when each feeds the next."""

    whole: Part
    before: Part
    core: Part
    after: Part

    def run(self, runners: Sequence[Runner], operands: Sequence[Any]) -> list[Any]:
        """Takes a runner for each of the three parts, and returns the whole's results."""
        loop = self.whole.loop
        given = dict(zip(loop.arguments, operands, strict=True))
        sequences = {v: given[v] for v in loop.inputs}
        last: Environment = {}
        sums: Environment = {}
        for part, run in zip((self.before, self.core, self.after), runners, strict=True):
            own = part.loop
            if not own.results + part.terms:
                continue
            arrays = [given[v] for v in own.constants + own.states]
            results = iter(run(part, arrays + [sequences[v] for v in own.inputs]))
            for values, found in ((own.states, last), (own.outputs, sequences), (part.terms, sums)):
                found.update(zip(values, results, strict=False))
        ends = [last[state] for state in loop.states] + [sequences[v] for v in loop.outputs]
        return ends + [sums[term] for term in self.whole.terms]

    def around(self, run_core: Runner, _: Part, operands: list[Any]) -> list[Any]:
        """Runs the whole, with `run_core` for the core and XLA for the other two parts."""
        return self.run((in_jax, run_core, in_jax), operands)

    @property
    def held(self) -> int:
        """How many numbers the parts may keep for each step, beyond the whole's own sequences."""
        loop, sides = self.whole.loop, (self.before.loop, self.after.loop)
        values = {v for side in sides for op in side.ops for v in op.outputs}
        values |= {*self.core.loop.inputs, *self.core.loop.outputs}
        # A kernel reads only float32 and float64 in place.
        own = {v for v in loop.inputs + loop.outputs if v.dtype in (jnp.float32, jnp.float64)}
        return graph.elements(values & loop.varying - own)


def split(whole: Part, early: Values, core: Values, reads: Values = ()) -> Split:
    """Splits a loop, so that `early` and its sources go before the core.

    Of the other values, those in `core` form the core, and the rest go after it.
    The core gets the inputs that its operations read, and any further ones in `reads`.
    """
    loop = whole.loop
    before = loop.upstream([*early, *reads]) & loop.varying - set(loop.inputs)
    core = {*core} & loop.varying - before - set(loop.inputs)
    known = {*loop.inputs, *before}

    def part(own: set[Value], given: set[Value], outputs: Any, terms: Any = ()) -> Part:
        """Returns the loop over the states in `own`, with inputs from among the `given`."""
        cut = loop.keeping([state in own for state in loop.states])
        cut = cut.replace(outputs=tuple(dict.fromkeys(outputs)))
        ops = graph.ancestors(loop.ops, [*cut.results, *terms], given)
        read = [*(v for op in ops for v in op.inputs), *cut.results, *terms]
        inputs = tuple(dict.fromkeys(v for v in read if v in given))
        return Part(cut.replace(ops=ops, inputs=inputs), tuple(terms))

    given = known | core
    outputs, terms = ([v for v in loop.outputs if v not in given], whole.terms)
    last = part(loop.varying - given, given, outputs, [v for v in terms if v not in core])
    wanted = [*loop.outputs, *last.loop.inputs]
    middle = part(core, known, (v for v in wanted if v in core), [v for v in terms if v in core])
    inputs = tuple(dict.fromkeys([*middle.loop.inputs, *reads]))
    middle, wanted = Part(middle.loop.replace(inputs=inputs), middle.terms), [*wanted, *inputs]
    first = part(before, set(loop.inputs), (v for v in wanted if v in before))
    return Split(whole, first, middle, last)


def around_products(whole: Part, operands: list[Any]) -> list[Any]:
    """Leaves only the recurrence in XLA's loop. Each other product is then one, over all steps."""
    loop = whole.loop
    state_dependent, recurrent = loop.downstream(loop.states), loop.upstream(loop.states)
    products = [op.outputs[0] for op in loop.ops if op.name == "dot_general"]
    early = [v for v in products if v in loop.varying - state_dependent and v in recurrent]
    late = [v for v in (*products, *whole.terms) if v in loop.varying - recurrent]
    parts = split(whole, early, loop.varying - loop.downstream(late))
    return parts.around(Part.as_scan, whole, operands)


def in_jax(part: Part, operands: list[Any], run_cycle: Runner = Part.as_scan) -> list[Any]:
    """Runs a part in plain JAX, for all steps at once where that is safe.

    Each group of states that must go step by step is split off, and given to `run_cycle`.
    """
    loop, producers = part.loop, graph.producers(part.loop.ops)
    sums = [op for op in map(producers.get, part.terms) if op and totals.is_reduction(op, loop)]
    at_once = {op.outputs[0]: op for op in sums if op.name != "reduce_sum"}
    limit = MOST_GROWTH * graph.elements(loop.states + loop.inputs + loop.results)
    limit = max(limit, _SMALL // graph.nominal(loop.length))
    values = loop.opened.varying - at_once.keys()
    is_large = any(graph.elements([value]) > limit for value in values)
    # XLA writes into a state in place, where a split would keep a copy of it for every step.
    writes = any(op.name in indexing.WRITES and op.outputs[0] in values for op in loop.opened.ops)
    if is_large or (writes and loop.states) or not all(map(operations.is_mappable, loop.ops)):
        return part.as_scan(operands)
    if loop.states:
        cycle = next(iter(loop.cycles.values()))
        ops = [op for op in loop.ops if not cycle.isdisjoint(op.outputs)]
        core = cycle | {v for op in ops for v in op.outputs}
        read = [new for s, new in zip(loop.states, loop.next_states, strict=True) if s in cycle]
        parts = split(part, {*read, *(v for op in ops for v in op.inputs)} - core, core)
        solve = _in_closed_form if _has_closed_form(parts.core) else run_cycle
        return parts.run((in_jax, solve, functools.partial(in_jax, run_cycle=run_cycle)), operands)

    arrays = dict(zip(loop.arguments, operands, strict=True))
    stacked = functools.partial(over_time, loop, arrays, loop.inputs)

    def total(term: Value) -> jax.Array:
        wide = widened_type(term.dtype)
        if (op := at_once.get(term)) is None:
            return stacked([term])[0].sum(0, dtype=wide)
        if op.name != "dot_general":
            zeros = zeros_like_aval(term.aval.update(dtype=wide))
            return indexing.sum_over_time(op, zeros, *stacked(op.inputs[1:]))
        contracted, batch = jax.tree.map(lambda axis: axis + 1, op.params["dimension_numbers"])
        axes = tuple((0, *side) for side in contracted), batch
        op = op.with_params(dimension_numbers=axes, preferred_element_type=wide)
        return op.apply(*(factor.astype(wide) for factor in stacked(op.inputs)))[0]

    outputs = map(as_type, stacked(loop.outputs), loop.result_types)
    return [*outputs, *map(total, part.terms)]


def _has_closed_form(part: Part) -> bool:
    """Returns whether the one state is a counter, or only keeps a value for one step."""
    loop = part.loop
    if len(loop.states) > 1 or part.terms:
        return False
    readers = [op for op in loop.ops for v in op.inputs if v is loop.states[0]]
    if len(readers) != 1:
        return not readers and loop.next_states != loop.states
    is_integer = jnp.issubdtype(loop.states[0].dtype, jnp.integer)
    return is_integer and readers[0].name == "add" and readers[0].outputs == loop.next_states


def _in_closed_form(part: Part, operands: list[Any]) -> list[Any]:
    """Runs a counter as a cumulative sum, or a delay as a shift, with no loop."""
    loop, (state,) = part.loop, part.loop.states
    arrays = dict(zip(loop.arguments, operands, strict=True))
    first = lax.expand_dims(arrays[state], [0])
    is_counter = any(state in op.inputs for op in loop.ops)
    # A step from zero gives what a counter gains.
    start = {state: lax.full_like(arrays[state], 0, state.dtype)} if is_counter else {}
    fixed = loop.replace(constants=(*loop.constants, state))
    (new,) = over_time(fixed, arrays | start, loop.inputs, loop.next_states)
    new = first + lax.cumsum(new, reverse=loop.reverse) if is_counter else new
    arrays[state] = delayed(first, new, loop.reverse)
    outputs = over_time(loop, arrays, (state, *loop.inputs), loop.outputs)
    return list(map(as_type, [last_step(new, loop.reverse)[0], *outputs], loop.result_types))
