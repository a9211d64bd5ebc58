"""Builds the general kernel's instructions from operations on arrays of addresses.

Each operation makes a new node for its result, in the order of the arrays that it is given. It
takes one instruction for each rectangle in which its operands are evenly spaced.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jaxrnn._ops.loop import addresses
from jaxrnn._ops.loop.addresses import OFFSET_BITS, Addresses, Place, Rectangle, place_of
from jaxrnn._ops.loop.body import Unfusable

Role: TypeAlias = Literal["operand", "state", "result", "computed"]

_MOST_INSTRUCTIONS = 1 << 14  # far more than any step that could gain, to bound the time to compile
# A line of fewer elements than this, two AVX2 vectors, spends most of its time on its own loop.
SHORT_LINE = 16


class Reach(enum.IntEnum):
    """The most changeable thing that a node depends on."""

    CONSTANTS = 0
    INPUTS = 1
    STATES = 2


class Instruction(NamedTuple):
    """See lib/cpu/loop/instruction.h."""

    code: str
    count: int  # type: ignore[assignment]
    places: tuple[Place, ...]
    depth: int = 1


@dataclasses.dataclass(eq=False)
class Node:
    """A run of `width` numbers in each row, and the instructions that compute it."""

    role: Role
    width: int
    reach: Reach
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    # For a product: a function that builds it again with an addend folded into the instruction.
    plus: Callable[[Addresses], Addresses] | None = None

    @property
    def sources(self) -> set[int]:
        return {place.node for each in self.instructions for place in each.places[1:]}


class Assembler:
    """Collects the nodes of one program. Equal computations share their node."""

    def __init__(self) -> None:
        self.nodes = [Node("operand", 0, Reach.CONSTANTS)]  # the first holds `numbers`
        self.numbers: list[float] = []
        self.opening: list[Instruction] = []  # these give the states their first values
        self.updates: list[Instruction] = []  # these end a step, with the states' next values
        self.closing: list[Instruction] = []  # these write the last states to results
        self.instruction_count = 0
        self._known: dict[Any, Addresses] = {}
        self._zero, self._one = self.number(0.0), self.number(1.0)

    def new(self, role: Role, width: int, reach: Reach = Reach.CONSTANTS) -> Addresses:
        """Returns a new node's addresses. An operand may be huge, so it gets only its first."""
        self.nodes.append(Node(role, width, reach))
        return np.arange(1 if role == "operand" else width) + (len(self.nodes) - 1 << OFFSET_BITS)

    def number(self, value: float) -> Addresses:
        """Returns the address of a literal number."""
        if (key := value.hex()) not in self._known:
            self._known[key] = np.array(len(self.numbers))
            self.numbers.append(value)
        return self._known[key]

    def node_at(self, x: Addresses) -> Node:
        return self.nodes[x.flat[0] >> OFFSET_BITS]

    def elementwise(self, code: str, *operands: Addresses | float) -> Addresses:
        """Applies an instruction to operands that broadcast against each other."""
        arrays = [self.number(x) if isinstance(x, float) else np.asarray(x) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        # What all the operands repeat along an axis is computed once.
        arrays = [addresses.without_repeats(np.broadcast_to(x, shape)) for x in arrays]
        once = np.broadcast_shapes(*(x.shape for x in arrays))
        arrays = [np.broadcast_to(x, once) for x in arrays]
        is_trivial = (arrays[0] == self._zero) | (arrays[-1] == self._zero)
        if code == "add" and is_trivial.any():  # as after a `pad`
            result = np.where(arrays[0] == self._zero, arrays[1], arrays[0])
            if not is_trivial.all():
                result[~is_trivial] = self.elementwise(code, *(x[~is_trivial] for x in arrays))
            return np.broadcast_to(result, shape)
        if (key := (code, *(x.tobytes() for x in arrays))) not in self._known:
            flat = [self._in_long_lines(x).ravel() for x in arrays]
            self._known[key] = out = self._computed(
                code, flat[0].size, lambda out: addresses.rectangles([out, *flat])
            )
            if code == "mul":
                self.node_at(out).plus = lambda x: self.elementwise("fma", *arrays, x.reshape(once))
        return np.broadcast_to(self._known[key].reshape(once), shape)

    def add(self, addends: Sequence[tuple[Addresses, bool]]) -> Addresses:
        """Adds in any order. Each addend says whether nothing else reads it, and so may fold in.

        Constants come first and states last, so that less is left to the serial part of the loop.
        """
        shape = np.broadcast_shapes(*(x.shape for x, _ in addends))

        def folding(x: Addresses, is_sole: bool) -> Any:
            node = self.node_at(x)
            is_whole = node.width == math.prod(shape) == x.size and addresses.is_contiguous(x)
            return is_sole and is_whole and node.plus

        def rank(addend: tuple[Addresses, bool]) -> tuple[int, ...]:
            # Of two elementwise products the older folds in, so fewer nodes are alive at once.
            age = -int(addend[0].flat[0]) if self._is_mul(addend[0]) else 0
            return self.node_at(addend[0]).reach, bool(folding(*addend)), age

        ordered = sorted(addends, key=rank)
        total = ordered[0][0]
        if len(ordered) == 2 and not folding(*ordered[1]) and self._is_mul(total):
            ordered.reverse()  # so `state + a * b` is one instruction too
            total = ordered[0][0]
        for x, is_sole in ordered[1:]:
            if plus := folding(x, is_sole):
                total = plus(np.broadcast_to(total, shape)).reshape(shape)
            else:
                total = self.elementwise("add", total, x)
        return total

    def sum_of_products(self, a: Addresses, b: Addresses | None = None) -> Addresses:
        """Sums `a * b`, or else `a`, along the last axis."""
        if a.shape[-1] == 1:
            return a[..., 0] if b is None else self.elementwise("mul", a[..., 0], b[..., 0])
        factors = np.broadcast_arrays(a, self._one if b is None else b)
        shape = factors[0].shape[:-1]
        if _is_better_by_lines(max(factors, key=lambda x: addresses.without_repeats(x).size)):
            return self._sum_of_lines([np.moveaxis(x, -1, 0) for x in factors]).reshape(shape)
        return self.within_lines("sum", a) if b is None else self.within_lines("dot", *factors)

    def largest(self, x: Addresses) -> Addresses:
        """Takes the maximum along the last axis."""
        if x.shape[-1] == 1 or _is_better_by_lines(x):
            return self.fold(functools.partial(self.elementwise, "max"), x)
        return self.within_lines("largest", x)

    def fold(self, combine: Callable[..., Addresses], x: Addresses) -> Addresses:
        """Reduces the last axis with an elementwise function, by halving it again and again."""
        lines = self._in_long_lines(np.moveaxis(x, -1, 0))
        while (half := len(lines) // 2) > 0:
            lines = np.concatenate(
                [combine(lines[:half], lines[half : 2 * half]), lines[2 * half :]]
            )
        return np.asarray(lines[0])

    def within_lines(self, code: str, *operands: Addresses) -> Addresses:
        """Applies an instruction that makes one number of each line along the last axis."""
        *shape, length = operands[0].shape
        starts = [self._line_starts(x) for x in operands]
        out = self._computed(
            code, math.prod(shape), lambda out: addresses.evenly_spaced([out, *starts], length)
        )
        return out.reshape(shape)

    def lookup(self, indices: Addresses, tables: Addresses, width: int) -> Addresses:
        """For each index, copies that line of `width` numbers from the table at its address."""

        def find(out: Addresses) -> Iterable[Rectangle]:
            for table in np.unique(tables):
                own = [x.ravel()[tables.ravel() == table] for x in (out[::width], indices)]
                for each in addresses.evenly_spaced(own, width):
                    yield each._replace(places=(*each.places, place_of(table, 1, width)))

        return self._computed("lookup", indices.size * width, find).reshape(*indices.shape, width)

    def product(
        self,
        left: Addresses,
        starts: Addresses,
        columns: int,
        transposed: bool,
        initial: Addresses | None = None,
    ) -> Addresses:
        """Multiplies each line of `left` by the matrix that starts at its address in `starts`."""
        code = "product_transposed" if transposed else "product"
        operands = [self._line_starts(left), starts]
        operands += [] if initial is None else [self._line_starts(initial.reshape(-1, columns))]

        def find(out: Addresses) -> Iterable[Rectangle]:
            for line in zip(out[::columns], *operands, strict=True):
                yield Rectangle(left.shape[1], columns, tuple(map(place_of, line)))

        out = self._computed(code, len(left) * columns, find)
        if initial is None:
            again = functools.partial(self.product, left, starts, columns, transposed)
            self.node_at(out).plus = again
        return out

    def accumulate(self, left: Addresses, right: Addresses) -> None:
        """Adds a result: the outer products of two tables' lines, summed over rows and steps."""
        (lines, depth), count = left.shape, right.shape[1]
        pairs = list(zip(self._line_starts(left), self._line_starts(right), strict=True))
        out = Place(len(self.nodes), 0)
        found = [
            Rectangle(depth, count, (out._replace(offset=n * depth * count), *map(place_of, pair)))
            for n, pair in enumerate(pairs)
        ]
        instructions = self._instructions("accumulate", found)
        self.nodes.append(Node("result", lines * depth * count, Reach.STATES, instructions))

    def output(self, value: Addresses) -> None:
        """Adds a result that holds a value at each step."""
        out = self.new("result", value.size)
        self.node_at(out).instructions = self._copy(out, value)

    def carry(self, state: Addresses, first: Addresses, new: Addresses) -> None:
        """Gives a state its first and next values, and adds a result for its last."""
        in_memory = np.argsort(state.ravel())
        own, first, new = (x.ravel()[in_memory] for x in (state, first, new))
        if any(self.nodes[n].role == "state" for n in np.unique(new >> OFFSET_BITS)):
            new = self.contiguous(new)  # or an earlier update could overwrite it
        self.opening += self._copy(own, first)
        self.updates += self._copy(own, new)
        self.closing += self._copy(self.new("result", state.size), state)

    def contiguous(self, x: Addresses) -> Addresses:
        """Returns a copy in a node of its own."""
        if (key := x.tobytes()) not in self._known:
            self._known[key] = self._computed(
                "copy", x.size, lambda out: addresses.rectangles([out, x.ravel()], any_stride=True)
            )
        return self._known[key].reshape(x.shape)

    def _is_mul(self, x: Addresses) -> bool:
        return any(each.code == "mul" for each in self.node_at(x).instructions[:1])

    def _in_long_lines(self, x: Addresses) -> Addresses:
        """Returns the same numbers, copied if they would cut an instruction into tiny pieces."""
        own = addresses.without_repeats(x)
        if own.size == 1 or (axis := addresses.innermost_axis(x.shape)) is None:
            return x
        is_constant = all(
            self.nodes[n].reach == Reach.CONSTANTS for n in np.unique(own >> OFFSET_BITS)
        )
        if is_constant and own.size < x.size and x.shape[axis] < SHORT_LINE:
            return self.contiguous(x)  # a constant is written out only once
        return np.broadcast_to(self.contiguous(own), x.shape) if addresses.is_scattered(x) else x

    def _line_starts(self, x: Addresses) -> Addresses:
        """Returns the first address of each line along the last axis, which is made contiguous."""
        if x.shape[-1] > 1 and addresses.even_step(x, -1) != 1:
            own = addresses.without_repeats(x)
            whole_lines = np.broadcast_to(own, (*own.shape[:-1], x.shape[-1]))
            x = np.broadcast_to(self.contiguous(whole_lines), x.shape)
        return x[..., 0]

    def _sum_of_lines(self, factors: list[Addresses]) -> Addresses:
        """Sums the product of two factors along their first axis."""
        for n, x in enumerate(factors):
            if addresses.is_scattered(x) or addresses.even_step(x, 0) is None:
                factors[n] = np.broadcast_to(self.contiguous(addresses.without_repeats(x)), x.shape)
        line_strides = [0, *(addresses.even_step(x, 0) or 0 for x in factors)]

        def find(out: Addresses) -> Iterable[Rectangle]:
            for _, length, places in addresses.stretches([out, *(x[0].ravel() for x in factors)]):
                pairs = zip(places, line_strides, strict=True)
                spaced = tuple(place._replace(line_stride=step) for place, step in pairs)
                yield Rectangle(len(factors[0]), length, spaced)

        return self._computed("sum_of_lines", factors[0][0].size, find)

    def _copy(self, to: Addresses, source: Addresses) -> list[Instruction]:
        found = addresses.rectangles([to.ravel(), source.ravel()], any_stride=True)
        return self._instructions("copy", found)

    def _computed(
        self, code: str, width: int, find: Callable[[Addresses], Iterable[Rectangle]]
    ) -> Addresses:
        """Adds a node. `find` takes its addresses, and gives its instructions' rectangles."""
        out = self.new("computed", width)
        node = self.node_at(out)
        node.instructions = self._instructions(code, find(out))
        node.reach = max(self.nodes[n].reach for n in node.sources)
        return out

    def _instructions(self, code: str, found: Iterable[Rectangle]) -> list[Instruction]:
        instructions = [Instruction(code, each.length, each.places, each.lines) for each in found]
        self.instruction_count += len(instructions)
        if self.instruction_count > _MOST_INSTRUCTIONS:
            raise Unfusable(f"its step cuts each row into over {_MOST_INSTRUCTIONS:,} pieces")
        return instructions


def _is_better_by_lines(x: Addresses) -> bool:
    """Returns whether to reduce the last axis by combining whole lines of the other axes.

    The other way combines the lanes of a vector for each number of the result, which is slow.
    """
    if (axis := addresses.innermost_axis(x.shape[:-1])) is None:
        return False
    if x.shape[-1] < SHORT_LINE <= x.shape[axis]:
        return True
    return addresses.even_step(x, -1) != 1 and not addresses.is_scattered(x[..., 0])
