"""Translates the core of a loop into a program for the general kernel."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn._ops.loop import graph, integers, operations, program
from jaxrnn._ops.loop.addresses import Addresses
from jaxrnn._ops.loop.assembler import Assembler, Reach
from jaxrnn._ops.loop.axes import Axes, Labels
from jaxrnn._ops.loop.body import Part, Unfusable
from jaxrnn._ops.loop.buffers import Buffer
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Category

_MOST_PRODUCTS = 8  # that one sum takes together
_EXACT_INTEGERS = 1 << 24  # float32 holds every integer up to this


class Translation:
    """The program for the core of a loop, and the buffers of its call.

    Each value that varies becomes an array of addresses, in the shape of its part of one row.
    """

    def __init__(self, part: Part, axes: Axes) -> None:
        loop, code = part.loop, Assembler()
        self.loop, self.axes, self.code = loop, axes, code
        read = {*loop.varying, *(value for op in loop.varying_ops for value in op.inputs)}
        is_double = any(value.dtype.itemsize == 8 for value in read)
        self.dtype = np.dtype(np.float64 if is_double else np.float32)  # in which it computes
        self.operands: dict[Buffer, Addresses] = {}  # after the first, which holds `code.numbers`
        self.results: list[Buffer] = []  # in the order of the part's
        self.pieces: dict[Op, int] = {}  # how many instructions each operation took
        self.readers = {value: op for op in loop.ops for value in op.inputs}  # the last of each
        self.uses = collections.Counter(v for op in loop.ops for v in op.inputs)
        self.uses.update([*loop.results, *part.terms])
        # For each sum: its products, and the rest as one addend, as `Assembler.add` takes them.
        self.addends: dict[Value, tuple[list[Any], list[Any]]] = {}
        self.addresses = {state: self.new_state(state) for state in loop.states}
        for value in loop.inputs:
            self.addresses[value] = self.operand(value, axes.of(value), has_time=True)
        for op in loop.varying_ops:
            if op not in axes.reductions:
                before = code.instruction_count
                self.addresses.update(zip(op.outputs, self.apply(op), strict=True))
                self.pieces[op] = code.instruction_count - before

        for state, new in zip(loop.states, loop.next_states, strict=True):
            self.results.append(self.result(state))
            first = self.operand(state, axes.of(state))
            code.carry(self.addresses[state], first, self.read(new, axes.of(state)))
        for value in loop.outputs:
            self.results.append(self.result(value, has_time=True))
            code.output(self.addresses[value])
        self.results += map(self.total, part.terms)
        # If no buffer has a time axis, an empty last operand gives the number of steps.
        self.has_time = any(buffer.has_time for buffer in (*self.operands, *self.results))
        if not self.has_time:
            code.new("operand", 0)
        self.program = program.link(code, loop.reverse)

    def result(self, value: Value, **fields: Any) -> Buffer:
        partial = self.axes.partial.get(value, frozenset())
        return Buffer.of(self.axes, value, self.axes.of(value), partial=partial, **fields)

    def in_row(self, shape: Sequence[Any], labels: Labels) -> tuple[int, ...]:
        """Returns the shape of an array's addresses."""
        sizes = self.axes.in_row(shape, labels)
        if any(map(jax.export.is_symbolic_dim, sizes)):
            raise Unfusable("its step mixes elements along an axis of symbolic size")
        return tuple(map(int, sizes))

    def shape_of(self, value: Value) -> tuple[int, ...]:
        return self.in_row(value.shape, self.axes.of(value))

    def memory_order(self, value: Value) -> list[int]:
        """Returns the order in which a value's axes are to lie in memory."""
        order, reader = list(range(len(value.shape))), self.readers.get(value)
        producer = self.loop.producers.get(value)
        is_product = producer is not None and producer.name == "dot_general"
        if is_product and reader and reader.name == "transpose" and self.uses[value] == 1:
            order = list(reader.params["permutation"])  # as JAX's derivative of a product has it
        labels = self.axes.of(value)
        return sorted(order, key=lambda n: labels[n] is not None and labels[n] == self.axes.lanes)

    def new_state(self, like: Value) -> Addresses:
        shape, order = self.shape_of(like), self.memory_order(like)
        node = self.code.new("state", math.prod(shape), Reach.STATES)
        return _restored(node.reshape([shape[n] for n in order]), order)

    def first_address(self, buffer: Buffer) -> Addresses:
        if buffer not in self.operands:
            (width,) = self.in_row([buffer.width], (None,))
            reach = Reach.INPUTS if buffer.has_time else Reach.CONSTANTS
            self.operands[buffer] = self.code.new("operand", width, reach)
        return self.operands[buffer]

    def operand(self, value: Value, labels: Labels, has_time: bool = False) -> Addresses:
        first = self.first_address(Buffer.of(self.axes, value, labels, has_time=has_time))
        shape = self.in_row(value.shape, labels)
        return (first + np.arange(math.prod(shape))).reshape(shape)

    def read(self, value: Value, labels: Labels) -> Addresses:
        """Returns a value's addresses. A constant becomes a number, or else an operand."""
        if value in self.addresses:
            return self.addresses[value]
        shape, axes = self.in_row(value.shape, labels), tuple(range(len(labels)))
        number = graph.number(value, self.loop.producers)
        if number is not None and value.dtype not in integers.TYPES:
            return np.broadcast_to(self.code.number(number), shape)
        if number is not None and abs(number) <= _EXACT_INTEGERS:
            return np.broadcast_to(integers.constant(self.code.elementwise, int(number)), shape)
        # The operand is the array as it was before any broadcast.
        while (op := self.loop.producers.get(value)) and op.name in ("broadcast_in_dim", "pvary"):
            value = op.inputs[0]
            axes = tuple(axes[n] for n in op.params.get("broadcast_dimensions", range(len(axes))))
        sizes = zip(axes, value.shape, strict=True)
        labels = tuple(None if size == 1 else labels[n] for n, size in sizes)
        return operations.broadcast(self.operand(value, labels), axes, shape)

    def input(self, op: Op, place: int) -> Addresses:
        return self.read(op.inputs[place], self.axes.of_input(op, place))

    def inputs(self, op: Op) -> list[Addresses]:
        return [self.input(op, place) for place in range(len(op.inputs))]

    def apply(self, op: Op) -> list[Addresses]:
        """Emits an operation's instructions, and returns the addresses of its results."""
        out, (category, emit, *_) = op.outputs[0], operations.of(op)
        shape, order = self.shape_of(out), self.memory_order(out)
        if category is Category.REARRANGEMENT:
            moved = emit(shape, *self.inputs(op), **op.params)
            return list(map(np.asarray, moved if op.primitive.multiple_results else [moved]))
        # From here on, arrays have their axes in the order of the result's memory.
        if category is Category.LOOKUP:
            result = self.lookup(op).transpose(order)
        elif self.axes.has_shared_matrix(op):
            result = self.matrix_product(op).reshape(shape).transpose(order)
        elif category is Category.PRODUCT:
            result = self.product_in_row(op, order)
        elif category is Category.REDUCTION:
            result = self.reduction(op, order)
        else:
            operands = [np.broadcast_to(x, shape).transpose(order) for x in self.inputs(op)]
            result = self.elementwise(op, operands)
        if out not in self.axes.partial:  # which is rounded once it is whole
            result = self.rounded(op, result)
        return [np.broadcast_to(_restored(result, order), shape)]

    def elementwise(self, op: Op, operands: list[Addresses]) -> Addresses:
        do, source, target = self.code.elementwise, op.inputs[-1].dtype, op.outputs[0].dtype
        if op.name == "convert_element_type" and {source, target} & integers.TYPES:
            return integers.converted(do, operands[0], source, target, self.dtype)
        if operations.of(op).category is Category.IDENTITY:
            return operands[0]
        if source in integers.TYPES:
            return integers.FORMULAS[op.name](do, *operands)
        if op.name in ("add", "add_any") and target == self.dtype:
            return self.add(op, operands)
        return operations.of(op).emit(do, *operands, **op.params)

    def rounded(self, op: Op, result: Addresses) -> Addresses:
        """Brings a result into the range and precision of its type."""
        do, dtype = self.code.elementwise, op.outputs[0].dtype
        if dtype in integers.TYPES:
            may_overflow = op.name in (*integers.ARITHMETIC, "reduce_sum")
            return integers.wrapped(do, result, dtype, self.dtype) if may_overflow else result
        narrow = operations.rounded_type(op)
        if narrow is None or narrow in (self.dtype, np.float64):
            return result
        return (
            do("ne", result, 0.0)
            if narrow.kind == "b"
            else do(operations.ROUNDINGS[narrow], result)
        )

    def add(self, op: Op, operands: list[Addresses]) -> Addresses:
        """Lets a matrix product join a sum of sums anywhere. The other addends keep their order."""
        products, rest = [], []
        for value, addresses in zip(op.inputs, operands, strict=True):
            source, is_sole = self.source(value)
            own_products, own_rest = self.addends.get(value, ([], []))
            if is_sole and 0 < len(own_products) < _MOST_PRODUCTS:
                products += own_products
                rest += own_rest
            elif source and value in self.loop.varying and self.axes.has_shared_matrix(source):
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
        if self.axes.lanes is None:  # or a later sum might have its axes in another order
            self.addends[op.outputs[0]] = products, rest
        return self.code.add(products + rest)

    def is_serial(self, addend: tuple[Addresses, bool]) -> bool:
        return self.code.node_at(addend[0]).reach == Reach.STATES

    def source(self, value: Value) -> tuple[Op | None, bool]:
        """Returns the operation that computes a value under any name, and if only one reads it."""
        op, is_sole = self.loop.producers.get(value), True
        if op and op.name in ("transpose", "reshape", "squeeze", "pvary"):
            op, is_sole = self.source(op.inputs[0])
        return op, is_sole and self.uses[value] == 1

    def reduction(self, op: Op, order: list[int]) -> Addresses:
        (value,), reduced, code = op.inputs, op.params["axes"], self.code
        kept, shape = [n for n in range(len(value.shape)) if n not in reduced], self.shape_of(value)
        summed = [n for n in self.memory_order(value) if n in reduced]

        def lines(x: Addresses) -> Addresses:
            return _table(np.broadcast_to(x, shape), *([kept[n]] for n in order), summed)

        x, negated = lines(self.addresses[value]), functools.partial(code.elementwise, "neg")
        if value.dtype in integers.TYPES:
            combine = integers.FORMULAS[op.name.removeprefix("reduce_").replace("sum", "add")]
            return code.fold(functools.partial(combine, code.elementwise), x)
        if op.name in ("argmax", "argmin"):
            return code.within_lines("argmax", x if op.name == "argmax" else negated(x))
        if op.name in ("reduce_min", "reduce_and"):
            return negated(code.largest(negated(x)))
        if op.name != "reduce_sum":
            return code.largest(x)
        producer = self.loop.producers.get(value)
        if (
            producer
            and producer.name == "mul"
            and value.dtype == self.dtype
            and self.uses[value] == 1
        ):
            return code.sum_of_products(*map(lines, self.inputs(producer)))
        return code.sum_of_products(x)

    def lookup(self, op: Op) -> Addresses:
        table, labels = op.inputs[0], self.axes.of_input(op, 0)
        *batch, entries, width = self.in_row(table.shape, labels)
        first = self.first_address(Buffer.of(self.axes, table, labels))
        starts = (first + np.arange(math.prod(batch)) * entries * width).reshape(batch)
        indices = self.input(op, 1)[..., 0]
        places = op.params["dimension_numbers"].start_indices_batching_dims
        return self.code.lookup(indices, operations.broadcast(starts, places, indices.shape), width)

    def product_in_row(self, op: Op, order: list[int]) -> Addresses:
        left, right = (_Side.of(op, n, self.axes) for n in (0, 1))
        is_last = [
            left.labels[n] is not None and left.labels[n] == self.axes.lanes for n in left.summed
        ]
        factors = []
        for x, side in zip(self.inputs(op), (left, right), strict=True):
            summed = [side.summed[n] for n in np.argsort(is_last, kind="stable")]
            x = _table(x, *([n] for n in side.batch + side.free), summed)
            # The result's axes are the batch axes, the left factor's own, and the right one's.
            start, count = (
                (x.ndim - 1, len(right.free)) if side is left else (len(side.batch), len(left.free))
            )
            x = np.expand_dims(x, tuple(range(start, start + count)))
            factors.append(x.transpose(*order, len(order)))
        return self.code.sum_of_products(*factors)

    def matrix_product(self, op: Op) -> Addresses:
        """Returns the product with three axes in the result's order: batch, left and right."""
        sides = [_Side.of(op, n, self.axes) for n in (0, 1)]
        place = int(op.inputs[0] in self.loop.varying)
        weights, side, own = op.inputs[place], sides[place], sides[1 - place]
        left = _table(self.addresses[op.inputs[1 - place]], own.batch, own.free, own.summed)
        (matrices, lines, depth), shape = left.shape, self.in_row(weights.shape, side.labels)
        columns = math.prod(shape) // (matrices * depth)
        # Either order of its axes serves, so XLA need not transpose it.
        transposed = max(side.free, default=-1) < min(side.summed, default=-1)
        order = side.batch + (side.free + side.summed if transposed else side.summed + side.free)
        features = tuple(n for n in order if side.labels[n] not in self.axes.batch)
        first = self.first_address(Buffer.of(self.axes, weights, side.labels, features=features))
        starts = first + np.arange(matrices).repeat(lines) * depth * columns
        out = self.code.product(left.reshape(-1, depth), starts, columns, transposed)
        out = out.reshape(matrices, lines, columns)
        return out if place else out.swapaxes(1, 2)

    def total_of_products(self, op: Op) -> Buffer:
        """Lets the kernel sum over rows. Any other summed axis stays, after the product's own."""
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
        return Buffer.of(
            self.axes, term, labels, shape, features=features, has_rows=False, summed=extra
        )

    def total(self, term: Value) -> Buffer:
        """Emits the sum of a value over time, and returns the result that holds it."""
        op, axes = self.loop.producers.get(term), self.axes
        if op and op in axes.reductions and op.name == "dot_general":
            return self.total_of_products(op)
        value, summed = (
            (op.inputs[0], op.params["axes"]) if op and op in axes.reductions else (term, ())
        )
        labels, addresses = axes.of(value), self.addresses[value]
        # Beside large products, a sum over rows is one more, which takes no time from the steps.
        sums_rows = axes.rows and not axes.tiles and {labels[n] for n in summed} >= set(axes.rows)
        if sums_rows and any(map(axes.has_shared_matrix, self.loop.varying_ops)):
            self.code.accumulate(self.code.number(1.0).reshape(1, 1), addresses.reshape(1, -1))
            shape = [1 if a in axes.rows else n for a, n in zip(labels, value.shape, strict=True)]
            return Buffer.of(axes, term, labels, shape, has_rows=False, summed=summed)
        state, order = self.new_state(value), self.memory_order(value)  # each row has its own sum
        addends = (
            (state.transpose(order), False),
            (addresses.transpose(order), self.uses[value] == 1),
        )
        zeros = np.broadcast_to(self.code.number(0.0), state.shape)
        self.code.carry(state, zeros, _restored(self.code.add(addends), order))
        return Buffer.of(
            axes,
            term,
            labels,
            value.shape,
            summed=summed,
            partial=axes.partial.get(term, frozenset()),
        )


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
    """Returns the array with one axis for each list of its axes."""
    sizes = [math.prod(x.shape[n] for n in some) for some in axes]
    return x.transpose([n for some in axes for n in some]).reshape(sizes)


def _restored(x: Addresses, order: Sequence[int]) -> Addresses:
    """Undoes `x.transpose(order)`."""
    return np.asarray(x).transpose(np.argsort(order).tolist())
