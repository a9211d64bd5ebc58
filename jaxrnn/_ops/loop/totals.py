"""Finds the states that are sums over time, and may be summed in another order.

Those are the sums that JAX's derivatives make, as of a weight's gradient, and a user's total of
matrix products. Any other total is an ordinary state, so its additions keep their order.

A sum passes through any linear operation. So the loop need only sum the innermost terms, which are
products and sums over rows, and what follows them happens once.
"""

import collections
import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxrnn._core.arrays import promoted_type, widened_type
from jaxrnn._ops.loop import graph, operations
from jaxrnn._ops.loop.body import Loop, Part, Runner
from jaxrnn._ops.loop.graph import Environment, Op, Value


@dataclasses.dataclass(frozen=True)
class Totals:
    """A loop, divided into its sums over time and the rest."""

    loop: Loop
    addends: dict[Value, list[Value]]  # what each such state gains at a step
    rest: Part  # the loop without those states, and the terms from whose sums theirs follow

    def run(self, run_rest: Runner, *operands: Any) -> list[Any]:
        """Takes the whole loop's operands, and returns its results."""
        own, given = self.rest.loop, dict(zip(self.loop.arguments, operands, strict=True))
        results = run_rest(self.rest, [given[value] for value in own.arguments])
        count = len(own.results)
        last = dict(zip(own.states, results, strict=False))
        sums = dict(zip(self.rest.terms, results[count:], strict=True))
        last |= {state: self._last(state, given[state], sums) for state in self.addends}
        return [last[state] for state in self.loop.states] + results[len(own.states) : count]

    def _last(self, state: Value, first: Any, sums: Environment) -> Any:
        """Returns a total's last value, from its first and the sums of the terms.

        It works in the widest type throughout, since a sum may overflow where no term does.
        """
        ops = graph.ancestors(self.loop.ops, self.addends[state], sums)
        read = [*self.addends[state], *(value for op in ops for value in op.inputs)]
        wide = promoted_type(widened_type(value.dtype) for value in read)
        arrays = {v: sums[v].astype(wide) for v in read if v in sums}
        arrays |= {v: jnp.zeros((), wide) for v in read if v.literal is not None}
        for op in ops:
            op = op.with_params(new_dtype=wide) if op.name == "convert_element_type" else op
            arrays.update(zip(op.outputs, op.apply(*map(arrays.get, op.inputs)), strict=True))
        total = sum((arrays[addend] for addend in self.addends[state]), first.astype(wide))
        return total.astype(state.dtype)


def find(loop: Loop) -> Totals:
    """Returns a loop's totals.

    It opens the calls that have derivative rules, so the result must not be differentiated.
    """
    loop = loop.opened.replace(ops=graph.ancestors(loop.opened.ops, loop.opened.results))
    producers = graph.producers(loop.ops)
    uses = collections.Counter([*loop.results, *(v for op in loop.ops for v in op.inputs)])

    def may_regroup(op: Op, addend: Value) -> bool:
        source = producers.get(addend)
        is_product = source and source.name == "dot_general" and is_reduction(source, loop)
        is_users = op.name == "add" and is_product and addend.dtype.itemsize >= 4
        return bool(is_users) or (op.name == "add_any" and addend in loop.varying)

    def addends_of(state: Value, total: Value) -> list[Value] | None:
        """Returns what a step adds to a state, or None if anything else reads the sum."""
        op = producers.get(total)
        if uses[total] != 1 or total.shape != state.shape:
            return None
        if total is state:
            return []
        for partial, addend in (op.inputs, op.inputs[::-1]) if op and len(op.inputs) == 2 else ():
            if op and may_regroup(op, addend) and (found := addends_of(state, partial)) is not None:
                return [*found, addend]
        return None

    def terms_of(value: Value, is_cast: bool = False) -> list[Value]:
        """Returns the innermost values from which an addend follows by linear operations."""
        op = producers.get(value)
        if op is None or not all(map(operations.is_float, (value, *op.inputs))):
            return [value]
        is_linear = all(v in loop.varying or graph.number(v, producers) == 0 for v in op.inputs)
        casts = op.name == "convert_element_type"
        # Two casts in a row round on purpose.
        if not (is_linear and operations.of(op).is_linear) or (casts and is_cast):
            return [value]
        varying = [v for v in op.inputs if v in loop.varying]
        inner = [term for v in varying for term in terms_of(v, is_cast or casts)]
        return inner if all(is_reduction(producers.get(term), loop) for term in inner) else [value]

    addends = {
        state: found
        for state, new in zip(loop.states, loop.next_states, strict=True)
        if operations.is_float(state) and (found := addends_of(state, new))
    }
    every = (term for values in addends.values() for v in values for term in terms_of(v))
    terms, rest = tuple(dict.fromkeys(every)), loop.keeping([s not in addends for s in loop.states])
    rest = rest.replace(ops=graph.ancestors(loop.ops, rest.results + terms))
    return Totals(loop, addends, Part(rest, terms))


def is_reduction(op: Op | None, loop: Loop) -> bool:
    """Returns whether an operation's sum over time is the same operation on more rows."""
    if op is None:
        return False
    if op.name in ("scatter-add", "dynamic_update_slice"):  # as in the gradient of a lookup
        return graph.number(op.inputs[0], loop.producers) == 0 and op.outputs[0] in loop.varying
    return op.name in ("dot_general", "reduce_sum") and loop.varying.issuperset(op.inputs)
