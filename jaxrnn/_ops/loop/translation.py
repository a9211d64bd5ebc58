"""Translates the core of a loop into a program for the general kernel."""

import functools
import math
from typing import Any

import numpy as np

from jaxrnn._ops.loop import integers, operations, products, program
from jaxrnn._ops.loop.addresses import Addresses, as_table, untransposed
from jaxrnn._ops.loop.assembler import Reach
from jaxrnn._ops.loop.axes import Axes
from jaxrnn._ops.loop.body import Part
from jaxrnn._ops.loop.buffers import Buffer
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Category
from jaxrnn._ops.loop.placement import Placement

_MOST_PRODUCTS = 8  # that one sum takes together


class Translation(Placement):
    """The program for the core of a loop, and the buffers of its call."""

    def __init__(self, part: Part, axes: Axes) -> None:
        super().__init__(part, axes)
        loop, code = self.loop, self.code
        read = {*loop.varying, *(value for op in loop.varying_ops for value in op.inputs)}
        is_double = any(value.dtype.itemsize == 8 for value in read)
        self.dtype = np.dtype(np.float64 if is_double else np.float32)  # in which it computes
        self.results: list[Buffer] = []  # in the order of the part's
        self.pieces: dict[Op, int] = {}  # how many instructions each operation took
        # For each sum: its products, and the rest as one addend, as `Assembler.add` takes them.
        self.addends: dict[Value, tuple[list[Any], list[Any]]] = {}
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
        """Returns the buffer in which the kernel gives a value."""
        partial = self.axes.partial.get(value, frozenset())
        return Buffer.of(self.axes, value, self.axes.of(value), partial=partial, **fields)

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
            result = products.with_shared_matrix(self, op).reshape(shape).transpose(order)
        elif category is Category.PRODUCT:
            result = products.in_row(self, op, order)
        elif category is Category.REDUCTION:
            result = self.reduction(op, order)
        else:
            operands = [np.broadcast_to(x, shape).transpose(order) for x in self.inputs(op)]
            result = self.elementwise(op, operands)
        if out not in self.axes.partial:  # which is rounded once it is whole
            result = self.rounded(op, result)
        return [np.broadcast_to(untransposed(result, order), shape)]

    def elementwise(self, op: Op, operands: list[Addresses]) -> Addresses:
        """Emits an elementwise operation or a cast, without the rounding of its result."""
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
        """Lets a matrix product join a sum of sums anywhere. Other addends keep their order."""
        matrix_products, rest = [], []
        for value, addresses in zip(op.inputs, operands, strict=True):
            source, is_sole = self.source(value)
            own_products, own_rest = self.addends.get(value, ([], []))
            if is_sole and 0 < len(own_products) < _MOST_PRODUCTS:
                matrix_products += own_products
                rest += own_rest
            elif source and value in self.loop.varying and self.axes.has_shared_matrix(source):
                matrix_products.append((addresses, is_sole))
            else:
                rest.append((addresses, is_sole))
        if len(rest) > 1:
            early, late = sorted(rest, key=self.depends_on_state)
            is_late = self.depends_on_state
            if is_late(late) and not is_late(early):  # so `early` can be summed ahead of the steps
                ahead = [product for product in matrix_products if not is_late(product)]
                early = (self.code.add([early, *ahead]), False) if ahead else early
                matrix_products = list(filter(is_late, matrix_products))
            rest = [(self.code.add([early, late]), False)]
        if self.axes.lanes is None:  # or a later sum might have its axes in another order
            self.addends[op.outputs[0]] = matrix_products, rest
        return self.code.add(matrix_products + rest)

    def depends_on_state(self, addend: tuple[Addresses, bool]) -> bool:
        return self.code.node_at(addend[0]).reach == Reach.STATES

    def source(self, value: Value) -> tuple[Op | None, bool]:
        """Returns the operation that computes a value under any name, and if only one reads it."""
        op, is_sole = self.loop.producers.get(value), True
        if op and op.name in ("transpose", "reshape", "squeeze", "pvary"):
            op, is_sole = self.source(op.inputs[0])
        return op, is_sole and self.uses[value] == 1

    def reduction(self, op: Op, order: list[int]) -> Addresses:
        """Emits a reduction, whose result has its axes in the given order."""
        (value,), reduced, code = op.inputs, op.params["axes"], self.code
        kept, shape = [n for n in range(len(value.shape)) if n not in reduced], self.shape_of(value)
        summed = [n for n in self.memory_order(value) if n in reduced]

        def lines(x: Addresses) -> Addresses:
            return as_table(np.broadcast_to(x, shape), *([kept[n]] for n in order), summed)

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
        """Emits a `gather` from a constant table, in the form that `indexing` gives it."""
        table, labels = op.inputs[0], self.axes.of_input(op, 0)
        *batch, entries, width = self.in_row(table.shape, labels)
        first = self.first_address(Buffer.of(self.axes, table, labels))
        starts = (first + np.arange(math.prod(batch)) * entries * width).reshape(batch)
        indices = self.input(op, 1)[..., 0]
        places = op.params["dimension_numbers"].start_indices_batching_dims
        return self.code.lookup(indices, operations.broadcast(starts, places, indices.shape), width)

    def total(self, term: Value) -> Buffer:
        """Emits the sum of a value over time, and returns the result that holds it."""
        op, axes = self.loop.producers.get(term), self.axes
        if op and op in axes.reductions and op.name == "dot_general":
            return products.total(self, op)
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
        self.code.carry(state, zeros, untransposed(self.code.add(addends), order))
        return Buffer.of(
            axes,
            term,
            labels,
            value.shape,
            summed=summed,
            partial=axes.partial.get(term, frozenset()),
        )
