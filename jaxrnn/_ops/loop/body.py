"""Holds a scan as the graph of one step, and answers questions about what depends on what."""

import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from jaxrnn._core.arrays import widened_type
from jaxrnn._core.mesh import placed_alike
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Graph, Op, Value


class Unfusable(Exception):
    """An expected obstacle to a rewrite. Its text tells the user what stood in the way."""


def reason_for(error: Exception) -> str:
    """Returns why a loop is left to XLA. Any error but `Unfusable` is our bug, so it also warns."""
    if isinstance(error, Unfusable):
        return str(error)
    message = f"jaxrnn left a loop to XLA after an error of its own. Please report it: {error!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return f"jaxrnn failed with {error!r}, which is a bug"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A scan. Its `states` are JAX's carry, its `inputs` the `xs` and its `outputs` the `ys`.

    To run it, a caller gives an array for each of `arguments`, and gets one for each of `results`.
    The values have the shapes of one step. The arrays for `inputs` and `outputs` have time first.
    """

    ops: tuple[Op, ...]
    constants: tuple[Value, ...]
    states: tuple[Value, ...]
    inputs: tuple[Value, ...]
    next_states: tuple[Value, ...]
    outputs: tuple[Value, ...]
    length: Any
    reverse: bool
    unroll: int
    # A hint: how many axes of a step came before time until the caller transposed its arrays. A
    # kernel that can work in that order lets XLA cancel the transposes.
    batch_major: int = 0

    @classmethod
    def of_scan(cls, params: dict[str, Any], batch_major: int = 0) -> "Loop":
        """Reads the parameters of JAX's primitive, and opens the `jit` calls in the step."""
        if "num_carry" in params:
            constants, states = params["num_consts"], params["num_carry"]
        else:  # from JAX 0.11
            constants, states, _ = map(len, params["ft_in"].unpack())
        body = graph.inlined(graph.read(params["jaxpr"]))
        ends, results = constants + states, body.outputs
        arguments = body.inputs[:constants], body.inputs[constants:ends], body.inputs[ends:]
        options = params["length"], params["reverse"], params["unroll"], batch_major
        return cls(body.ops, *arguments, results[:states], results[states:], *options)

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.constants + self.states + self.inputs

    @property
    def results(self) -> tuple[Value, ...]:
        return self.next_states + self.outputs

    @functools.cached_property
    def varying(self) -> set[Value]:
        """The values that may differ from step to step."""
        return graph.descendants(self.ops, self.states + self.inputs)

    @functools.cached_property
    def varying_ops(self) -> list[Op]:
        """The operations that must run at every step."""
        return [op for op in self.ops if not self.varying.isdisjoint(op.outputs)]

    @functools.cached_property
    def producers(self) -> dict[Value, Op]:
        return graph.producers(self.ops)

    @functools.cached_property
    def cycles(self) -> dict[tuple[Value, ...], set[Value]]:
        """For each group of states that depend on each other, the values through which they do.

        A group comes after those that it reads. Sets of states are bit masks here, since a
        training loop carries hundreds of states through thousands of operations.
        """
        # `reads` tells which old states each value depends on within one step.
        reads = {state: 1 << n for n, state in enumerate(self.states)}
        for op in self.ops:
            mask = functools.reduce(operator.or_, (reads.get(v, 0) for v in op.inputs), 0)
            reads |= dict.fromkeys(op.outputs, mask)
        # `closure` tells which states each state depends on, over any number of steps (Warshall's
        # method). States with equal closures form a group, whose bits are in `members`.
        closure = [1 << n | reads.get(new, 0) for n, new in enumerate(self.next_states)]
        for k in range(len(closure)):
            closure = [mask | closure[k] if mask >> k & 1 else mask for mask in closure]
        members = dict.fromkeys(sorted(closure, key=int.bit_count), 0)
        for n, mask in enumerate(closure):
            members[mask] |= 1 << n
        # `feeds` tells which groups' next states each value contributes to. A value lies on a
        # group's cycle if it both reads and feeds that group.
        feeds: dict[Value, int] = {}
        for new, mask in zip(self.next_states, closure, strict=True):
            feeds[new] = feeds.get(new, 0) | members[mask]
        for op in reversed(self.ops):
            mask = functools.reduce(operator.or_, (feeds.get(v, 0) for v in op.outputs), 0)
            feeds |= {v: feeds.get(v, 0) | mask for v in op.inputs}
        groups = {key: tuple(s for s in self.states if reads[s] & members[key]) for key in members}
        cycles = {group: set(group) for group in groups.values()}
        for value, mask in reads.items():
            if shared := mask & feeds.get(value, 0):
                cycles[groups[closure[shared.bit_length() - 1]]].add(value)
        return cycles

    @property
    def cells(self) -> list[tuple[Value, ...]]:
        """The groups of states that pass through a matrix product on their way to the next step."""
        products = {op.outputs[0] for op in self.ops if op.name == "dot_general"}
        return [group for group, cycle in self.cycles.items() if not products.isdisjoint(cycle)]

    def replace(self, **fields: Any) -> "Loop":
        return dataclasses.replace(self, **fields)

    def keeping(self, states: Sequence[bool]) -> "Loop":
        """Returns the loop with only the flagged states."""
        old, new = (tuple(itertools.compress(v, states)) for v in (self.states, self.next_states))
        return self.replace(states=old, next_states=new)

    def giving(self, used: Sequence[bool]) -> "Loop":
        """Returns the smallest loop that gives the `used` ones of its last states and outputs."""
        needed = self.upstream(itertools.compress(self.states + self.outputs, used))
        loop = self.keeping([state in needed for state in self.states]).replace(
            constants=tuple(v for v in self.constants if v in needed),
            inputs=tuple(v for v in self.inputs if v in needed),
            outputs=tuple(itertools.compress(self.outputs, used[len(self.states) :])),
        )
        return loop.replace(ops=graph.ancestors(self.ops, loop.results, set(loop.arguments)))

    def reading(self, renamed: Mapping[Value, Value]) -> "Loop":
        """Returns the loop with some values replaced wherever they are read."""
        ops = tuple(op.reading(renamed) for op in self.ops)
        return self._with_step(Graph(ops, (), tuple(renamed.get(v, v) for v in self.results)))

    def rewritten(self, rule: Callable[[Op], Graph | None]) -> "Loop":
        """Replaces each operation for which the rule has a graph. With none, returns `self`."""
        ops: list[Op] = []
        renamed: dict[Value, Value] = {}
        for op in self.ops:
            if (other := rule(op)) is None:
                ops.append(op)
                continue
            ops += [each.replace(origin=op.origin) for each in other.ops]
            renamed.update(zip(op.outputs, (renamed.get(v, v) for v in other.outputs), strict=True))
        return self.replace(ops=tuple(ops)).reading(renamed) if renamed else self

    @functools.cached_property
    def opened(self) -> "Loop":
        """The loop with no calls in it. It has the same values, but not the same derivatives."""
        return self._with_step(graph.inlined(Graph(self.ops, (), self.results), with_rules=True))

    def _with_step(self, step: Graph) -> "Loop":
        results, count = step.outputs, len(self.states)
        return self.replace(ops=step.ops, next_states=results[:count], outputs=results[count:])

    def upstream(self, wanted: Iterable[Value]) -> set[Value]:
        """Returns `wanted`, and all that it depends on at this step or an earlier one."""
        found, waiting = set(), list(wanted)
        sources = {value: op.inputs for op in self.ops for value in op.outputs}
        sources |= {s: (new,) for s, new in zip(self.states, self.next_states, strict=True)}
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                waiting += sources.get(value, ())
        return found

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """Returns `sources`, and all that depends on them at this step or a later one."""
        found = graph.descendants(self.ops, sources)
        carried = zip(self.states, self.next_states, strict=True)
        reached = {state for state, new in carried if new in found} - found
        return self.downstream(found | reached) if reached else found

    def as_scan(self, *operands: Any) -> list[Any]:
        """Runs the loop as a `lax.scan`, which defines what it means."""
        return Part(self).as_scan(list(operands))

    def scan(self, step: Callable[..., Any], first: Any, inputs: Any) -> tuple[Any, Any]:
        """Calls `lax.scan` on a step, with this loop's length, direction and unrolling."""
        # `lax.scan` takes a symbolic length only from an input, so one is made up for that.
        length, clock = self.length, None
        if jax.export.is_symbolic_dim(length):
            length, clock = None, jnp.empty(self.length, bool)
        options = length, self.reverse, self.unroll
        return lax.scan(lambda state, now: step(state, now[0]), first, (inputs, clock), *options)

    def stacked(self, value: Value) -> Any:
        """Returns the type of a value at all steps."""
        sharding = value.aval.sharding
        spec = sharding.spec.update(partitions=(None,)) + sharding.spec  # it may be unreduced
        shape = self.length, *value.shape
        return value.aval.update(shape=shape, sharding=sharding.update(spec=spec))

    @property
    def result_types(self) -> list[Any]:
        return [v.aval for v in self.next_states] + [*map(self.stacked, self.outputs)]

    def __repr__(self) -> str:
        return f"{self.length} steps of {len(self.ops)} operations"


@dataclasses.dataclass(frozen=True)
class Part:
    """A loop that also gives the sums of `terms` over time, last and in at least 32 bits."""

    loop: Loop
    terms: tuple[Value, ...] = ()

    def as_scan(self, operands: list[Any]) -> list[Any]:
        """Runs the part as a `lax.scan`, which carries the sums beside the states."""
        loop, count = self.loop, len(self.loop.states)
        arrays = dict(zip(loop.arguments, operands, strict=True))

        def step(carry: tuple[list[Any], list[Any]], now: list[Any]) -> tuple[Any, list[Any]]:
            known = arrays | dict(zip(loop.states + loop.inputs, carry[0] + now, strict=True))
            results = graph.evaluate(loop.ops, known, self.terms + loop.results)
            sums = [s + term.astype(s.dtype) for s, term in zip(carry[1], results, strict=False)]
            return (results[len(sums) :][:count], sums), results[len(sums) + count :]

        zeros = [zeros_like_aval(v.aval.update(dtype=widened_type(v.dtype))) for v in self.terms]
        first, inputs = ([arrays[v] for v in values] for values in (loop.states, loop.inputs))
        (last, sums), outputs = loop.scan(step, (first, zeros), inputs)
        return last + outputs + sums


# A function from a loop's operands to its results.
Function: TypeAlias = Callable[..., list[Any]]
# A function from a part and its operands to its results.
Runner: TypeAlias = Callable[[Part, list[Any]], list[Any]]


def over_time(loop: Loop, arrays: Any, sequences: Iterable[Value], wanted: Any) -> list[Any]:
    """Computes `wanted` for all steps at once, from the constants and the given sequences."""
    constants, sequences = {v: arrays[v] for v in loop.constants}, list(sequences)

    def step(*now: Any) -> list[Any]:
        return graph.evaluate(loop.ops, constants | dict(zip(sequences, now, strict=True)), wanted)

    return jax.vmap(step, axis_size=loop.length)(*(arrays[v] for v in sequences))


def last_step(sequence: jax.Array, reverse: bool) -> jax.Array:
    """Returns what a sequence holds at the step that is taken last, with a time axis of 1."""
    steps = sequence.shape[0]
    return lax.slice_in_dim(sequence, *((0, 1) if reverse else (steps - 1, steps)))


def delayed(first: jax.Array, sequence: jax.Array, reverse: bool) -> jax.Array:
    """Returns, at each step, what the sequence held at the step before."""
    steps = sequence.shape[0]
    rest = lax.slice_in_dim(sequence, *((1, steps) if reverse else (0, steps - 1)))
    return lax.concatenate(placed_alike([rest, first] if reverse else [first, rest]), 0)
