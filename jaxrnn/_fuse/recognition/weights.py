"""Builds a network's weights and input from the arrays of a loop that was recognised as a cell.

The cell's formula says which blocks of those arrays each gate reads. They are cut out, summed and
joined gate by gate. A matrix's depth is the axis that its product sums over.

Every array here is `[T, *rows, width]`, or `[T, *rows, depth, width]` for a matrix, with size 1
on any leading axis along which it does not vary.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import widened_type
from jaxrnn._core.weights import Weights
from jaxrnn._fuse.recognition.formulas import is_bias
from jaxrnn._fuse.recognition.polynomial import Polynomial, Product, Sum
from jaxrnn._fuse.recognition.recurrence import Recurrence
from jaxrnn._fuse.recognition.views import DEPTH, UNITS, View
from jaxrnn._ops.loop.graph import Value

# A linear polynomial, as the factor of each `View`, `Product` or `Sum`, and under None a constant.
Terms: TypeAlias = dict[Any, float]


@dataclasses.dataclass(frozen=True)
class WeightBuilder:
    """Evaluates the terms of a recurrence's formula on the loop's arrays."""

    recurrence: Recurrence
    arrays: Mapping[Value, jax.Array]
    rows: Sequence[int]  # the labels of the state's axes of rows
    is_faster_in_16_bits: bool  # whether the platform multiplies faster in 16 bits

    @functools.cached_property
    def dtype(self) -> Any:
        """The network's type: the products' own if that loses nothing, and else the wide one.

        A factor must not be folded into 16-bit weights. Weights that the step casts to float16
        must get their gradient in float32, since its sum over time may overflow.
        """
        formula, own = self.recurrence.formula, self.recurrence.step.dtype
        terms = [term for gate in formula.from_h + formula.from_x for term in gate.linear().items()]
        has_factor = any(atom is not None and abs(factor) != 1 for atom, factor in terms)
        is_mixed = any(a.dtype != own for a in self.arrays.values() if a.dtype != bool)
        is_plain = all(isinstance(a, Product) or is_bias(a, self.recurrence.step) for a, _ in terms)
        may_round = self.is_faster_in_16_bits and own == jnp.bfloat16 and is_plain
        return widened_type(own) if has_factor or (is_mixed and not may_round) else own

    @property
    def width(self) -> int:
        return self.recurrence.formula.states[0].width

    def weights_and_input(self) -> tuple[Weights, jax.Array]:
        """Returns the network's weights, and its input `x`.

        If all gates multiply the same inputs, the network does those products itself. Otherwise
        `w_ih` is None, and `x` holds the input's share of the pre-activations.
        """
        formula = self.recurrence.formula
        is_shared = functools.partial(is_bias, step=self.recurrence.step)
        from_h = [gate.linear() for gate in formula.from_h]
        from_x = [_with_bias_apart(gate.linear(), is_shared) for gate in formula.from_x]
        weights = {"w_hh": self._matrix(from_h, formula.states[0], self.width)}
        for name, gates in (("b_ih", from_x), ("b_hh", from_h)):
            if any(biases := _select(gates, is_shared)):
                weights[name] = self._joined(biases, ())
        inputs = _select(from_x, lambda atom: not is_shared(atom))
        # For each gate, the left factors of its products, and None if it has any other term.
        each: Any = [dict.fromkeys(getattr(a, "factor", None) for a in gate) for gate in inputs]
        if not any(inputs):  # A zero stands in, since a network takes T from `x`.
            weights["w_ih"], x = jnp.zeros_like(weights["w_hh"][..., :1, :]), self._sum({}, (1,))
        elif None not in each[0] and all(sources == each[0] for sources in each):
            weights["w_ih"] = _concatenate([self._matrix(inputs, *own) for own in each[0]], -2)
            x = _concatenate([self._factor(view, (depth,)) for view, depth in each[0]], -1)
        else:
            x = self._joined(inputs, ())
        fields = {name: lax.squeeze(w, range(x.ndim - 1)) for name, w in weights.items()}
        return Weights(fields.pop("w_ih", None), **fields), x

    def _matrix(self, gates: list[Terms], source: View, depth: int) -> jax.Array:
        """Returns the matrices by which the gates multiply `source`, side by side."""
        products = _select(gates, lambda atom: getattr(atom, "factor", None) == (source, depth))
        return self._joined([{p.matrix: x for p, x in gate.items()} for gate in products], (depth,))

    def _joined(self, gates: list[Terms], depth: tuple[int, ...]) -> jax.Array:
        """Returns the sum of each gate's terms, with the gates side by side.

        Gates that already lie side by side in the loop's array are read as one block.
        """
        runs: list[tuple[Terms, int]] = []
        for gate in gates:
            if runs and gate == _changed(runs[-1][0], start=runs[-1][1]):
                runs[-1] = runs[-1][0], runs[-1][1] + self.width
            else:
                runs.append((gate, self.width))
        blocks = [self._sum(_changed(run, size=width), (*depth, width)) for run, width in runs]
        return _concatenate(blocks, -1)

    def _sum(self, terms: Terms, sizes: tuple[int, ...]) -> jax.Array:
        """Returns the sum of the terms, as an array whose last axes have these sizes."""
        shape, dtype = (1,) * (1 + len(self.rows)) + sizes, self.dtype
        precision = self.recurrence.precision

        def term(atom: Any, factor: float) -> jax.Array:
            if atom is None:
                return jnp.full(shape, factor, dtype)
            if isinstance(atom, Sum):
                array = self._sum(atom.left.linear(), sizes) + self._sum(atom.right.linear(), sizes)
            elif isinstance(atom, Product):
                source = self._factor(atom.source, (atom.depth,))
                matrix = self._factor(atom.matrix, (atom.depth, *sizes))
                array = jnp.einsum("...k,...kn->...n", source, matrix, precision=precision)
            else:
                array = (self._factor if DEPTH in atom.labels else self._block)(atom, sizes)
            return array if factor == 1 else array * factor

        terms = terms or {None: 0}  # an empty sum is the constant 0
        return functools.reduce(operator.add, (term(*pair) for pair in terms.items()))

    def _block(self, view: View, sizes: tuple[int, ...]) -> jax.Array:
        """Returns a view's elements in the network's type, with last axes of these sizes."""
        array = view.read(self.arrays[view.value], [*self.rows, *(DEPTH, UNITS)[-len(sizes) :]])
        shape = array.shape[: -len(sizes)] + sizes
        return jnp.broadcast_to(array, shape).astype(self.dtype)

    def _factor(self, view: View, sizes: tuple[int, ...]) -> jax.Array:
        """Returns a product's factor, rounded as the step rounds it. Its gradient stays wide."""
        array, own = self._block(view, sizes), self.recurrence.step.dtype
        if view.value.dtype == own or self.dtype == own:
            return array
        error = jnp.where(jnp.isinf(array), 0, array.astype(own).astype(self.dtype) - array)
        return array + lax.stop_gradient(error)


def _with_bias_apart(gate: Terms, is_shared: Callable[[Any], bool]) -> Terms:
    """Returns the gate with a lone `Sum` of an input and a bias opened into its two terms.

    That regroups nothing, since a network adds those two before anything else.
    """
    (atom, factor), *others = gate.items() or [(None, 0)]
    if others or factor != 1 or not isinstance(atom, Sum):
        return gate
    left, right = (side.linear() for side in atom)
    return left | right if is_shared(*left) != is_shared(*right) else gate


def _select(gates: list[Terms], is_kept: Callable[[Any], bool]) -> list[Terms]:
    return [{atom: x for atom, x in gate.items() if is_kept(atom)} for gate in gates]


def _changed(terms: Terms, start: int = 0, size: int | None = None) -> Terms:
    """Moves each window on the units along by `start`, and gives it this size."""

    def change(atom: Any) -> Any:
        if isinstance(atom, Sum):
            return Sum(change_each(atom.left), change_each(atom.right))
        if isinstance(atom, Product):
            return atom._replace(matrix=change(atom.matrix))
        for axis in atom.axes if atom else ():
            if axis.label == UNITS:
                return atom.along(UNITS, start=axis.start + start, size=size or axis.size)
        return atom

    def change_each(side: Polynomial) -> Polynomial:
        return Polynomial((frozenset(map(change, atoms)), x) for atoms, x in side.terms.items())

    return {change(atom): factor for atom, factor in terms.items()}


def _concatenate(parts: list[jax.Array], axis: int) -> jax.Array:
    if len(parts) == 1:
        return parts[0]
    leading = jnp.broadcast_shapes(*(part.shape[:axis] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(p, leading + p.shape[axis:]) for p in parts], axis)
