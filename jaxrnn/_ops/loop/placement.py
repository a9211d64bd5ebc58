"""Says where each value of a step lies within a row of the general kernel."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn._ops.loop import graph, integers, operations
from jaxrnn._ops.loop.addresses import Addresses, untransposed
from jaxrnn._ops.loop.assembler import Assembler, Reach
from jaxrnn._ops.loop.axes import Axes, Labels
from jaxrnn._ops.loop.body import Part, Unfusable
from jaxrnn._ops.loop.buffers import Buffer
from jaxrnn._ops.loop.graph import Op, Value

_EXACT_INTEGERS = 1 << 24  # float32 holds every integer up to this


class Placement:
    """The addresses of a loop's values, each in the shape of the value's part of one row.

    It starts with the states and inputs. A constant gets its addresses when it is first read.
    """

    def __init__(self, part: Part, axes: Axes) -> None:
        loop = part.loop
        self.loop, self.axes, self.code = loop, axes, Assembler()
        self.operands: dict[Buffer, Addresses] = {}  # after the first, which holds `code.numbers`
        self.readers = {value: op for op in loop.ops for value in op.inputs}  # the last of each
        self.uses = collections.Counter(v for op in loop.ops for v in op.inputs)
        self.uses.update([*loop.results, *part.terms])
        self.addresses = {state: self.new_state(state) for state in loop.states}
        for value in loop.inputs:
            self.addresses[value] = self.operand(value, axes.of(value), has_time=True)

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
        """Adds a state with the shape and layout of a value, and returns its addresses."""
        shape, order = self.shape_of(like), self.memory_order(like)
        node = self.code.new("state", math.prod(shape), Reach.STATES)
        return untransposed(node.reshape([shape[n] for n in order]), order)

    def first_address(self, buffer: Buffer) -> Addresses:
        """Returns where a buffer starts, and makes it an operand of the call if it is not one."""
        if buffer not in self.operands:
            (width,) = self.in_row([buffer.width], (None,))
            reach = Reach.INPUTS if buffer.has_time else Reach.CONSTANTS
            self.operands[buffer] = self.code.new("operand", width, reach)
        return self.operands[buffer]

    def operand(self, value: Value, labels: Labels, has_time: bool = False) -> Addresses:
        """Returns the addresses of a value that the call gets as an operand."""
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
