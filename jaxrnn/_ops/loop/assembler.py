"""Builds the general kernel's instructions from operations on arrays of addresses.

A *node* is a run of numbers in each row, and an address is a node's index and an offset in it. A
value of the step is an array of addresses, with one element along each axis of the batch. Slicing,
joining and broadcasting therefore cost nothing. An operation on such arrays takes one instruction
for each stretch in which every operand is contiguous or constant.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxrnn._ops.loop.body import Unfusable

Addresses: TypeAlias = np.ndarray
Kind: TypeAlias = Literal["operand", "state", "result", "computed"]

OFFSET_BITS = 32
_MOST_INSTRUCTIONS = 1 << 14


class Place(NamedTuple):
    node: int
    offset: int
    stride: int = 1


class Instruction(NamedTuple):
    """See lib/cpu/loop/instruction.h."""

    code: str
    count: int  # type: ignore[assignment]
    places: tuple[Place, ...]
    depth: int = 1


@dataclasses.dataclass(eq=False)
class Node:
    kind: Kind
    width: int
    reach: int  # 0 if only constants reach it, 1 if inputs do, 2 if states do
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    plus: Callable[[Addresses], Addresses] | None = None  # builds it again with an addend folded in

    @property
    def sources(self) -> set[int]:
        return {place.node for each in self.instructions for place in each.places[1:]}


def place_of(address: Any, stride: Any = 1) -> Place:
    return Place(*divmod(int(address), 1 << OFFSET_BITS), int(stride))


class Assembler:
    def __init__(self) -> None:
        self.nodes = [Node("operand", 0, 0)]  # the first holds the numbers
        self.numbers: list[float] = []
        self.opening: list[Instruction] = []
        self.updates: list[Instruction] = []  # of the states, last in a step
        self.closing: list[Instruction] = []
        self._known: dict[Any, Addresses] = {}
        self.count = 0  # of instructions
        self._zero = self.number(0.0)

    def new(self, kind: Kind, width: int, reach: int = 0) -> Addresses:
        """For an operand, which may be a large matrix, only the first address."""
        self.nodes.append(Node(kind, width, reach))
        return np.arange(1 if kind == "operand" else width) + (len(self.nodes) - 1 << OFFSET_BITS)

    def number(self, value: float) -> Addresses:
        if (key := value.hex()) not in self._known:
            self._known[key] = np.array(len(self.numbers))
            self.numbers.append(value)
        return self._known[key]

    def node_at(self, addresses: Addresses) -> Node:
        return self.nodes[addresses.flat[0] >> OFFSET_BITS]

    def elementwise(self, code: str, *operands: Addresses | float) -> Addresses:
        arrays = [self.number(x) if isinstance(x, float) else np.asarray(x) for x in operands]
        arrays = list(np.broadcast_arrays(*arrays))
        shape = arrays[0].shape
        # What is repeated along an axis is computed once.
        varies = (any(x.strides[n] for x in arrays) for n in range(len(shape)))
        once = tuple(slice(None) if own else slice(1) for own in varies)
        arrays = [x[(*once, ...)] for x in arrays]
        trivial = (arrays[0] == self._zero) | (arrays[-1] == self._zero)
        if code == "add" and trivial.any():
            result = np.where(arrays[0] == self._zero, arrays[1], arrays[0])  # as after a `pad`
            if not trivial.all():
                result[~trivial] = self.elementwise(code, *(x[~trivial] for x in arrays))
            return np.broadcast_to(result, shape)
        flat = [x.ravel() for x in arrays]
        if (key := (code, *(x.tobytes() for x in flat))) not in self._known:
            instructions = functools.partial(self.stretches, code, operands=flat)
            self._known[key] = out = self._computed(flat[0].size, instructions)
            if code == "mul":
                self.node_at(out).plus = functools.partial(self.elementwise, "fma", *flat)
        return np.broadcast_to(self._known[key].reshape(arrays[0].shape), shape)

    def stretches(self, code: str, out: Addresses, operands: list[Addresses]) -> list[Instruction]:
        """The arrays are flat, and `out` is contiguous."""
        steps = np.diff(np.stack(operands))
        changes = np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1
        found, start, size = [], 0, len(out)
        while start < size:
            strides = steps[:, start].tolist() if start + 1 < size else [1] * len(operands)
            if set(strides) <= {0, 1}:
                later = np.searchsorted(changes, start, "right")
                end = int(changes[later]) + 1 if later < len(changes) else size
            else:
                strides, end = [1] * len(operands), start + 1
            places = (place_of(x[start], n) for x, n in zip(operands, strides, strict=True))
            found.append(self._instruction(code, end - start, [place_of(out[start]), *places]))
            start = end
        return found

    def add(self, addends: Sequence[tuple[Addresses, bool]]) -> Addresses:
        """Adds in any order. Each addend says whether nothing else reads it, and so may fold in.

        Constants come first and states last, so that less is left to the serial part of the loop.
        """
        shape = np.broadcast_shapes(*(x.shape for x, _ in addends))

        def folding(x: Addresses, is_sole: bool) -> Any:
            node = self.node_at(x)
            is_whole = node.width == math.prod(shape) == x.size and _is_contiguous(x)
            return is_sole and is_whole and node.plus

        ordered = sorted(addends, key=lambda a: (self.node_at(a[0]).reach, bool(folding(*a))))
        total = ordered[0][0]
        for x, is_sole in ordered[1:]:
            if plus := folding(x, is_sole):
                total = plus(np.broadcast_to(total, shape).ravel()).reshape(shape)
            else:
                total = self.elementwise("add", total, x)
        return total

    def reduce(self, code: Literal["sum", "largest"], table: Addresses) -> Addresses:
        """Each line of the table to one number."""
        lines, length = table.shape
        if (length <= lines and not _is_contiguous(table[0])) or length == 1:
            combine = functools.partial(self.elementwise, "add" if code == "sum" else "max")
            return functools.reduce(combine, table.T)
        sources = self._starts(table)

        def instructions(out: Addresses) -> list[Instruction]:
            pairs = zip(map(place_of, out), sources, strict=True)
            return [self._instruction(code, length, pair) for pair in pairs]

        return self._computed(lines, instructions)

    def product(
        self,
        left: Addresses,
        starts: Addresses,
        columns: int,
        transposed: bool,
        initial: Any = None,
    ) -> Addresses:
        """Each line of `left` times the matrix that starts at its address in `starts`."""
        code = "product_transposed" if transposed else "product"
        operands = [self._starts(left), list(map(place_of, starts))]
        operands += [] if initial is None else [self._starts(initial.reshape(-1, columns))]

        def instructions(out: Addresses) -> list[Instruction]:
            lines = zip(map(place_of, out[::columns]), *operands, strict=True)
            return [self._instruction(code, columns, line, left.shape[1]) for line in lines]

        out = self._computed(len(left) * columns, instructions)
        if initial is None:
            again = functools.partial(self.product, left, starts, columns, transposed)
            self.node_at(out).plus = again
        return out

    def accumulate(self, left: Addresses, right: Addresses) -> None:
        """A new result: the outer products of their lines, summed over rows and steps."""
        (lines, depth), count = left.shape, right.shape[1]
        pairs = list(zip(self._starts(left), self._starts(right), strict=True))
        node = Node("result", lines * depth * count, 2)
        for line, pair in enumerate(pairs):
            out = Place(len(self.nodes), line * depth * count)
            node.instructions.append(self._instruction("accumulate", count, (out, *pair), depth))
        self.nodes.append(node)

    def output(self, value: Addresses) -> None:
        """A new result, for each step."""
        out = self.new("result", value.size)
        self.node_at(out).instructions = self._copy(out, value)

    def carry(self, state: Addresses, first: Addresses, new: Addresses) -> None:
        """Gives a state its values, and adds a result for its last."""
        if any(self.nodes[n].kind == "state" for n in np.unique(new >> OFFSET_BITS)):
            new = self.elementwise("copy", new)  # or an earlier update could overwrite it
        self.opening += self._copy(state, first)
        self.updates += self._copy(state, new)
        self.closing += self._copy(self.new("result", state.size), state)

    def _copy(self, to: Addresses, source: Addresses) -> list[Instruction]:
        return self.stretches("copy", to.ravel(), [source.ravel()])

    def _starts(self, table: Addresses) -> list[Place]:
        """Of its lines, which are copied together unless each is contiguous."""
        if not (np.diff(table) == 1).all():
            if (key := table.tobytes()) not in self._known:
                self._known[key] = self._computed(table.size, lambda out: self._copy(out, table))
            table = self._known[key].reshape(table.shape)
        return list(map(place_of, table[:, 0]))

    def _computed(self, width: int, instructions: Callable[..., list[Instruction]]) -> Addresses:
        out = self.new("computed", width)
        node = self.node_at(out)
        node.instructions = instructions(out)
        node.reach = max(self.nodes[n].reach for n in node.sources)
        return out

    def _instruction(self, code: str, count: int, places: Any, depth: int = 1) -> Instruction:
        self.count += 1
        if self.count > _MOST_INSTRUCTIONS:
            raise Unfusable(f"its step cuts each row into over {_MOST_INSTRUCTIONS:,} pieces")
        return Instruction(code, count, tuple(places), depth)


def _is_contiguous(addresses: Addresses) -> bool:
    return bool((np.diff(addresses.ravel()) == 1).all())
