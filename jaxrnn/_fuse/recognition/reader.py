"""Reads a block of one of a step's values as a polynomial, by following its operations back.

A step may mask or reset rows by flags: booleans, one for each row, that do not depend on the cell's
state. A `Reader` assumes a setting of the flags, under which each such select or product is
decided. `views.py` explains blocks, and `polynomial.py` atoms.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import widened_type
from jaxrnn._fuse.recognition.polynomial import Applied, Mismatch, Polynomial, Product, Sum
from jaxrnn._fuse.recognition.relu import is_relu
from jaxrnn._fuse.recognition.views import DEPTH, UNITS, Axis, View, origin, pieces
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Op, Value

ZERO, ONE = Polynomial(), Polynomial.of()
# This gives the value that is assumed for each flag.
Flags: TypeAlias = Mapping[View, bool]
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}


class Undecided(Exception):
    """Raised when a reading needs a flag that has no setting yet. Its argument is that flag."""


@dataclasses.dataclass(frozen=True)
class StepGraph:
    """The facts about a loop's step that all readings of one cell's states share."""

    producers: Mapping[Value, Op]
    state_dependent: set[Value]  # the cell's states, and all that depends on them
    varying: set[Value]  # the values that may change from step to step
    dtype: Any  # the type of the recurrent products' factors
    precision: Any

    @property
    def types(self) -> tuple[Any, Any]:
        """The two types that the cell's values may have: that of its products, and the wide one.

        A cell with 16-bit products may do the rest in float32, as a network always does.
        """
        return self.dtype, widened_type(self.dtype)

    def origin(self, view: View) -> View:
        """Returns the earliest view of the same elements, looking through casts between `types`.

        It stops at a cast that rounds an input, since the network must get that input rounded.
        """
        view = origin(view, self.producers)
        op = self.producers.get(view.value)
        if op is None or op.name != "convert_element_type":
            return view
        source, result = op.inputs[0], view.value
        is_input = result in self.varying and result not in self.state_dependent
        rounds_input = is_input and result.dtype == self.dtype
        if rounds_input or not (source.dtype in self.types and result.dtype in self.types):
            return view
        return self.origin(View(source, view.axes))


class Reader:
    """Reads views as polynomials under one setting of the flags, and remembers the results.

    Whatever depends on the state is multiplied out. Any other value is one atom, unless it is a
    number, a sum or an input's product. With `from_zero`, the old state reads as zero.
    """

    def __init__(self, step: StepGraph, flags: Flags, *, from_zero: bool = False) -> None:
        self.step, self.flags, self.from_zero = step, flags, from_zero
        self.found: dict[View, Polynomial] = {}  # each after those that it is made of
        # The names of the operations by which a flag removed a value that depends on the state.
        self.flagged: set[str] = set()
        self._numbers: dict[tuple[View, bool], Any] = {}

    def polynomial(self, view: View) -> Polynomial:
        """Returns the view's polynomial. Raises `Mismatch`, or `Undecided` for a new flag."""
        view = self.step.origin(view)
        if view not in self.found:
            if view.value.dtype not in self.step.types:
                raise Mismatch(f"it mixes {view.value.dtype} with products in {self.step.dtype}")
            read = (
                self._read_state_dependent
                if view.value in self.step.state_dependent
                else self._read_independent
            )
            self.found[view] = read(view, self.step.producers.get(view.value))
        return self.found[view]

    def number(self, view: View, *, with_flags: bool = True) -> Any:
        """Returns the finite number that fills the block, or None.

        Without `with_flags`, a value that depends on a flag counts as no number.
        """
        key = origin(view, self.step.producers), with_flags
        if key not in self._numbers:
            with np.errstate(all="ignore"):
                number = self._number(*key)
            self._numbers[key] = number if number is not None and np.isfinite(number) else None
        return self._numbers[key]

    def _number(self, view: View, with_flags: bool) -> Any:
        """Evaluates a block that is made only of scalar constants and flags, or returns None."""
        value, op = view.value, self.step.producers.get(view.value)
        is_real = any(jnp.issubdtype(value.dtype, k) for k in (jnp.floating, jnp.integer, bool))
        if value in self.step.state_dependent or not is_real:
            return None
        if value.literal is not None:
            return graph.scalar(value)
        if value.dtype == bool and not (op and op.name == "not"):
            if not with_flags or UNITS in view.labels:
                return None
            if view not in self.flags:
                raise Undecided(view)
            return np.bool_(self.flags[view])
        if op is None or op.name not in {*_ARITHMETIC, "convert_element_type", "not", "select_n"}:
            return None
        numbers = []
        for operand in op.inputs:
            numbers.append(self.number(view.operand(operand), with_flags=with_flags))
            if numbers[-1] is None or (op.name in _ARITHMETIC and operand.dtype != value.dtype):
                return None
        match op.name:
            case "convert_element_type":
                is_cut = numbers[0].dtype.kind not in "bi" and value.dtype.kind in "iu"
                return None if is_cut else numbers[0].astype(value.dtype)
            case "not":
                return ~numbers[0]
            case "select_n":
                return numbers[1 + int(numbers[0])] if op.inputs[0].dtype == bool else None
        return _ARITHMETIC[op.name](*numbers)

    def _read_independent(self, view: View, op: Op | None) -> Polynomial:
        """Returns the polynomial of a value that does not depend on the state. `op` produces it."""
        if (number := self.number(view, with_flags=False)) is not None:
            return ONE.times(float(number))
        if op and op.name in ("add", "sub"):
            left, right = (self.polynomial(view.operand(value)) for value in op.inputs)
            # A 16-bit sum rounds coarsely, so one that has no product is computed as written.
            atoms = (*left.linear(), *right.linear())
            if view.value.dtype.itemsize > 2 or any(isinstance(a, Product) for a in atoms):
                return self._sum(left, right if op.name == "add" else right.times(-1))
        if op and op.name == "dot_general" and (factors := self._factors(view, op)):
            return self._product(*factors)
        return Polynomial.of(view)

    def _read_state_dependent(self, view: View, op: Op | None) -> Polynomial:
        """Returns the polynomial of a value that depends on the state. `op` is None for a state."""
        if op is None:
            return ZERO if self.from_zero else Polynomial.of(view)
        if op.name == "dot_general" and (factors := self._factors(view, op)):
            return self._product(*factors)
        if op.name == "select_n" and op.inputs[0].dtype == bool:
            if (chosen := self.number(view.operand(op.inputs[0]))) is None:
                raise Mismatch(f"{op} is no mask or reset of whole rows")
            self.flagged.add(op.name)
            return self._operand(view, op.inputs[1 + int(chosen)])
        is_function = op.name in ("logistic", "tanh", "exp") and not op.params.get("accuracy")
        if is_function or is_relu(op):
            argument = self._operand(view, op.inputs[0])
            return Polynomial.of(Applied(op.name if is_function else "relu", argument))
        if op.name not in {*_ARITHMETIC, "div"}:
            raise Mismatch(f"its step has {op}")
        left, right = (self._operand(view, value) for value in (op.inputs[0], op.inputs[-1]))
        match op.name:
            case "add":
                return _tanh_as_sigmoid(self._sum(left, right))
            case "sub":
                return self._sum(left, right.times(-1))
            case "neg":
                return left.times(-1)
            case "div":
                return left * _reciprocal(right)
        for value, factor in zip(op.inputs, (left, right), strict=True):
            if not factor and value not in self.step.state_dependent:
                if self.number(view.operand(value), with_flags=False) == 0:
                    raise Mismatch  # to drop the other factor would hide its NaN
                self.flagged.add(op.name)
        return left * right

    def _sum(self, left: Polynomial, right: Polynomial) -> Polynomial:
        """Returns `left + right`, with the offsets of the two sides kept together in a `Sum`.

        An offset is an input, a bias or a number. A matrix product may join a sum anywhere.
        """

        def is_offset(atom: Any) -> bool:
            is_known = isinstance(atom, View) and atom.value not in self.step.state_dependent
            return is_known or isinstance(atom, Sum)

        one, other = (
            Polynomial(term for term in side.terms.items() if all(map(is_offset, term[0])))
            for side in (left, right)
        )
        if one and other:
            left, right = left - one, right - other + Polynomial.of(Sum(one, other))
        total = left + right
        if len(total.terms) < len(left.terms | right.terms):
            raise Mismatch  # terms that cancel would still round, and pass on a NaN
        return total

    def _operand(self, view: View, value: Value) -> Polynomial:
        """Returns the polynomial of the block of the operand `value` that gives `view`."""
        block = view.operand(value)
        number = self.number(block) if value.dtype in self.step.types else None
        return self.polynomial(block) if number is None else ONE.times(float(number))

    def _factors(self, view: View, op: Op) -> tuple[View, View, int] | None:
        """Returns a product's varying factor, constant factor and depth, if a network takes it."""
        (summed, paired), step = op.params["dimension_numbers"], self.step
        is_varying = [value in step.varying for value in op.inputs]
        if len(summed[0]) != 1 or sum(is_varying) != 1 or op.params["precision"] != step.precision:
            return None
        depth = op.inputs[0].shape[summed[0][0]]
        if jax.export.is_symbolic_dim(depth) or not depth:
            return None
        free, views = iter(view.axes[len(paired[0]) :]), []
        for value, (inner,), shared in zip(op.inputs, summed, paired, strict=True):
            is_narrower = value.dtype.itemsize < step.dtype.itemsize
            if value.dtype != step.dtype and not (is_narrower and value.dtype.kind in "fV"):
                return None
            given = dict(zip(shared, view.axes, strict=False)) | {inner: Axis.of(DEPTH, depth)}
            axes = (given[n] if n in given else next(free) for n in range(len(value.shape)))
            views.append(View(value, tuple(axes)))
        source, matrix = views if is_varying[0] else views[::-1]
        return None if UNITS in source.labels or matrix.rows else (source, matrix, depth)

    def _product(self, source: View, matrix: View, depth: int) -> Polynomial:
        """Returns `source @ matrix`, with a `Product` for each part of the source."""
        source, matrix = self.step.origin(source), self.step.origin(matrix)
        if source.value not in self.step.state_dependent:
            source = source.along(DEPTH, label=UNITS)
            return Polynomial.of(Product(source, matrix, depth))
        op = self.step.producers.get(source.value)
        if op and op.name == "concatenate":
            return sum((self._product(*part) for part in _parts(op, source, matrix)), ZERO)
        total = ZERO
        for atom, factor in self.polynomial(source.along(DEPTH, label=UNITS)).linear().items():
            if not isinstance(atom, View) or atom.value not in self.step.state_dependent:
                raise Mismatch
            total += Polynomial.of(Product(atom, matrix, depth), times=factor)
        return total


def _parts(op: Op, source: View, matrix: View) -> list[tuple[View, View, int]]:
    """Splits a product with a concatenation: `[a, b] @ w` is `a @ w[:n] + b @ w[n:]`."""
    n = op.params["dimension"]
    if source.axes[n] != Axis(DEPTH, 0, source.value.shape[n]):
        raise Mismatch
    parts = []
    for piece in pieces(op, source):
        if size := piece.value.shape[n]:
            (first,) = (axis.start for axis in matrix.axes if axis.label == DEPTH)
            window = functools.partial(Axis.of, DEPTH, size)
            rows = matrix.along(DEPTH, **window(first - piece.axes[n].start)._asdict())
            parts.append((piece.along(DEPTH, **window()._asdict()), rows, size))
    return parts


def _tanh_as_sigmoid(total: Polynomial) -> Polynomial:
    """Rewrites a multiple of `1 + tanh(a)` as one of `2 σ(2a)`, and returns any other unchanged."""
    for tanh in total.applied("tanh"):
        if total == (ONE + Polynomial.of(tanh)).times(total.constant):
            sigmoid = Applied("logistic", tanh.argument.times(2))
            return Polynomial.of(sigmoid, times=2 * total.constant)
    return total


def _reciprocal(divisor: Polynomial) -> Polynomial:
    """Returns the reciprocal of a number, or that of `1 + exp(a)`, which is `σ(-a)`."""
    if divisor and divisor == ONE.times(divisor.constant):
        return ONE.times(1 / divisor.constant)
    for exp in divisor.applied("exp"):
        if divisor == ONE + Polynomial.of(exp):
            return Polynomial.of(Applied("logistic", exp.argument.times(-1)))
    raise Mismatch
