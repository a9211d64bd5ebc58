"""Translates the core of a loop into a program, and says what each of its buffers holds."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn._ops.loop import graph, operations, program
from jaxrnn._ops.loop.assembler import Addresses, Assembler
from jaxrnn._ops.loop.axes import Axes, Labels
from jaxrnn._ops.loop.body import Part, Unfusable
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Kind

_MOST_PRODUCTS = 8  # that one sum takes together


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in the kernel's layout, `[*groups, steps, rows, features]`."""

    value: Value
    shape: tuple[Any, ...]  # of the array at one step
    labels: Labels
    features: tuple[int, ...]  # the axes that are not the batch's, in the buffer's order
    has_time: bool = False
    has_rows: bool = True
    summed: tuple[int, ...] = ()  # of a result: axes that are still to be summed


class Translation:
    """The program for the core of a loop, and the buffers of its call."""

    def __init__(self, part: Part, axes: Axes) -> None:
        loop, code = part.loop, Assembler()
        self.loop, self.axes, self.code = loop, axes, code
        is_double = any(value.dtype == np.float64 for value in loop.varying)
        self.dtype = np.dtype(np.float64 if is_double else np.float32)  # in which it computes
        self.groups = {axis: axes.sizes[axis] for axis in axes.groups}
        self.rows = {axis: axes.sizes[axis] for axis in axes.rows}
        self.operands: dict[Buffer, Addresses] = {}  # after the first, which holds `code.numbers`
        self.results: list[Buffer] = []  # in the order of the part's
        self.pieces: dict[Op, int] = {}  # how many instructions each operation took
        self.producers = graph.producers(loop.ops)
        self.uses = collections.Counter(v for op in loop.ops for v in op.inputs)
        self.uses.update([*loop.results, *part.terms])
        # Of each sum: its products, and the rest as one addend, as `Assembler.add` takes them.
        self.addends: dict[Value, tuple[list[Any], list[Any]]] = {}
        self.addresses = {state: self.new_state(state) for state in loop.states}
        for value in loop.inputs:
            self.addresses[value] = self.operand(self.buffer(value, axes.of(value), has_time=True))
        for op in loop.ops:
            if op.outputs[0] in loop.varying and op not in axes.reductions:
                before = code.count
                self.addresses.update(zip(op.outputs, self.apply(op), strict=True))
                self.pieces[op] = code.count - before

        for state, new in zip(loop.states, loop.next_states, strict=True):
            self.results.append(buffer := self.buffer(state, axes.of(state)))
            code.carry(self.addresses[state], self.operand(buffer), self.read(new, axes.of(state)))
        for value in loop.outputs:
            self.results.append(self.buffer(value, axes.of(value), has_time=True))
            code.output(self.addresses[value])
        self.results += map(self.total, part.terms)
        # If no buffer has a time axis, an empty last operand gives the number of steps.
        self.has_time = any(buffer.has_time for buffer in (*self.operands, *self.results))
        if not self.has_time:
            code.new("operand", 0)
        self.program = program.link(code, loop.reverse)

    def buffer(self, value: Value, labels: Labels, shape: Any = None, **fields: Any) -> Buffer:
        features = tuple(n for n, axis in enumerate(labels) if axis not in self.axes.batch)
        fields.setdefault("features", features)
        return Buffer(value, tuple(shape or value.shape), labels, **fields)

    def in_row(self, shape: Sequence[Any], labels: Labels) -> tuple[int, ...]:
        """The shape of an array's addresses."""
        sizes = tuple(1 if a in self.axes.batch else n for a, n in zip(labels, shape, strict=True))
        if any(map(jax.export.is_symbolic_dim, sizes)):
            raise Unfusable("its step mixes elements along an axis of symbolic size")
        return tuple(map(int, sizes))

    def new_state(self, like: Value) -> Addresses:
        shape = self.in_row(like.shape, self.axes.of(like))
        return self.code.new("state", math.prod(shape), reach=2).reshape(shape)

    def first_address(self, buffer: Buffer) -> Addresses:
        if buffer not in self.operands:
            width = math.prod(self.in_row(buffer.shape, buffer.labels))
            self.operands[buffer] = self.code.new("operand", width, buffer.has_time)
        return self.operands[buffer]

    def operand(self, buffer: Buffer) -> Addresses:
        shape = self.in_row(buffer.shape, buffer.labels)
        return (self.first_address(buffer) + np.arange(math.prod(shape))).reshape(shape)

    def read(self, value: Value, labels: Labels) -> Addresses:
        """A constant becomes an operand, as it was before any broadcast, or else a number."""
        if value in self.addresses:
            return self.addresses[value]
        shape, axes = self.in_row(value.shape, labels), tuple(range(len(labels)))
        if (number := graph.number(value, self.producers)) is not None:
            return np.broadcast_to(self.code.number(number), shape)
        while (op := self.producers.get(value)) and op.name in ("broadcast_in_dim", "pvary"):
            value = op.inputs[0]
            axes = tuple(axes[n] for n in op.params.get("broadcast_dimensions", range(len(axes))))
        sizes = zip(axes, value.shape, strict=True)
        labels = tuple(None if size == 1 else labels[n] for n, size in sizes)
        return operations.broadcast(self.operand(self.buffer(value, labels)), axes, shape)

    def inputs(self, op: Op) -> list[Addresses]:
        return [self.read(v, self.axes.of_input(op, n)) for n, v in enumerate(op.inputs)]

    def apply(self, op: Op) -> list[Addresses]:
        out, do = op.outputs[0], self.code.elementwise
        shape = self.in_row(out.shape, self.axes.of(out))
        kind, emit, *_ = operations.of(op)
        if kind is Kind.REARRANGEMENT:
            moved = emit(shape, *self.inputs(op), **op.params)
            return list(map(np.asarray, moved if op.primitive.multiple_results else [moved]))
        if kind is Kind.PRODUCT:
            result = self.product(op).reshape(shape)
        elif kind is Kind.REDUCTION:
            result = self.reduce(op.name, self.inputs(op)[0], op.params["axes"]).reshape(shape)
        elif op.name in ("add", "add_any") and out.dtype == self.dtype:
            result = self.add(op)
        elif kind is Kind.ELEMENTWISE:
            result = emit(do, *self.inputs(op), **op.params)
        else:
            (result,) = self.inputs(op)
        rounded = operations.rounded_type(op)
        if rounded is not None and rounded.kind == "b":
            result = do("ne", result, 0.0)
        elif rounded is not None and rounded not in (self.dtype, np.float64):
            result = do(operations.ROUNDINGS[rounded], result)
        return [np.broadcast_to(result, shape)]

    def add(self, op: Op) -> Addresses:
        """A matrix product may join a sum of sums anywhere. The other addends keep their order."""
        products, rest = [], []
        for value, addresses in zip(op.inputs, self.inputs(op), strict=True):
            source, is_sole = self.source(value)
            own_products, own_rest = self.addends.get(value, ([], []))
            if is_sole and 0 < len(own_products) < _MOST_PRODUCTS:
                products += own_products
                rest += own_rest
            elif source and source.name == "dot_general" and value in self.loop.varying:
                products.append((addresses, is_sole))
            else:
                rest.append((addresses, is_sole))
        if len(rest) > 1:
            early, late = sorted(rest, key=self.is_serial)
            if self.is_serial(late) and not self.is_serial(early):  # it can run ahead of the steps
                ahead = [product for product in products if not self.is_serial(product)]
                early = (self.code.add([early, *ahead]), False) if ahead else early
                products = list(filter(self.is_serial, products))
            rest = [(self.code.add([early, late]), False)]
        self.addends[op.outputs[0]] = products, rest
        return self.code.add(products + rest)

    def is_serial(self, addend: tuple[Addresses, bool]) -> bool:
        return self.code.node_at(addend[0]).reach == 2

    def source(self, value: Value) -> tuple[Op | None, bool]:
        """Returns the operation that computes a value under any name, and if only one reads it."""
        op, is_sole = self.producers.get(value), True
        if op and op.name in ("transpose", "reshape", "squeeze", "pvary"):
            op, is_sole = self.source(op.inputs[0])
        return op, is_sole and self.uses[value] == 1

    def reduce(self, name: str, x: Addresses, axes: Sequence[int]) -> Addresses:
        table = _table(x, [n for n in range(x.ndim) if n not in axes], axes)
        if name in ("reduce_min", "reduce_and"):
            negated = functools.partial(self.code.elementwise, "neg")
            return negated(self.code.reduce("largest", negated(table)))
        return self.code.reduce("sum" if name == "reduce_sum" else "largest", table)

    def product(self, op: Op) -> Addresses:
        """With its axes in the order of the result's: batch, left and right."""
        sides = [_Side.of(op, n, self.axes) for n in (0, 1)]
        if self.loop.varying.issuperset(op.inputs):  # no weights: a sum of elementwise products
            pairs = zip(self.inputs(op), sides, strict=True)
            left, right = (_table(x, side.batch, side.free, side.summed) for x, side in pairs)
            terms = self.code.elementwise("mul", left[:, :, None], right[:, None])
            return self.reduce("reduce_sum", terms, [3])
        place = int(op.inputs[0] in self.loop.varying)
        weights, side, own = op.inputs[place], sides[place], sides[1 - place]
        left = _table(self.addresses[op.inputs[1 - place]], own.batch, own.free, own.summed)
        (matrices, lines, depth), shape = left.shape, self.in_row(weights.shape, side.labels)
        columns = math.prod(shape) // (matrices * depth)
        # Either order of its axes serves, so XLA need not transpose it.
        transposed = max(side.free, default=-1) < min(side.summed, default=-1)
        order = side.batch + (side.free + side.summed if transposed else side.summed + side.free)
        features = tuple(n for n in order if side.labels[n] not in self.axes.batch)
        first = self.first_address(self.buffer(weights, side.labels, features=features))
        starts = first + np.arange(matrices).repeat(lines) * depth * columns
        out = self.code.product(left.reshape(-1, depth), starts, columns, transposed)
        out = out.reshape(matrices, lines, columns)
        return out if place else out.swapaxes(1, 2)

    def total_of_products(self, op: Op) -> Buffer:
        """The kernel sums over rows. Any other summed axis stays, after the product's own."""
        sides = [_Side.of(op, n, self.axes) for n in (0, 1)]
        pairs = zip(self.inputs(op), sides, strict=True)
        tables = [_table(x, side.batch + side.summed, side.free) for x, side in pairs]
        (term,), (left, right) = op.outputs, sides
        summed = [n for n in left.summed if left.labels[n] not in self.axes.rows]
        shape = term.shape + tuple(op.inputs[0].shape[n] for n in summed)
        labels = self.axes.of(term) + tuple(left.labels[n] for n in summed)
        edges = np.cumsum([0, len(left.batch), len(left.free), len(right.free), len(summed)])
        batch, *free, extra = (tuple(range(a, b)) for a, b in itertools.pairwise(edges))
        # JAX's rule gives a weight's gradient transposed.
        if tables[0].shape[1] >= tables[1].shape[1]:
            tables, free = tables[::-1], free[::-1]
        self.code.accumulate(*tables)
        order = batch + extra + free[0] + free[1]
        features = tuple(n for n in order if labels[n] not in self.axes.batch)
        return self.buffer(term, labels, shape, features=features, has_rows=False, summed=extra)

    def total(self, term: Value) -> Buffer:
        op = self.producers.get(term)
        if op and op in self.axes.reductions and op.name == "dot_general":
            return self.total_of_products(op)
        is_sum = op in self.axes.reductions
        value, summed = (op.inputs[0], op.params["axes"]) if op and is_sum else (term, ())
        labels, addresses = self.axes.of(value), self.addresses[value]
        if {labels[n] for n in summed} >= set(self.axes.rows):
            self.code.accumulate(self.code.number(1.0).reshape(1, 1), addresses.reshape(1, -1))
            shape = [1 if a in self.rows else n for a, n in zip(labels, value.shape, strict=True)]
            return self.buffer(term, labels, shape, has_rows=False, summed=summed)
        state = self.new_state(value)  # each row has a sum of its own
        zeros = np.broadcast_to(self.code.number(0.0), state.shape)
        self.code.carry(state, zeros, self.code.elementwise("add", state, addresses))
        return self.buffer(term, labels, value.shape, summed=summed)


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


def _table(x: Addresses, *axes: Sequence[int]) -> Addresses:
    """With one axis for each list of its axes."""
    sizes = [math.prod(x.shape[n] for n in some) for some in axes]
    return x.transpose([n for some in axes for n in some]).reshape(sizes)
