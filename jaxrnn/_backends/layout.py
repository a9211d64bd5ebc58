"""Converts between our layers and the single vector of weights that cuDNN or MIOpen takes.

The vector holds every matrix, transposed, and then every bias.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.weights import Layers, Sizes, Weights, sizes_of

_MATRICES, _BIASES = ("w_ih", "w_hh", "w_proj"), ("b_ih", "b_hh")


@dataclasses.dataclass(frozen=True, eq=False)
class WeightLayout:
    """The order of the weights in one vendor's vector."""

    # Given the directions and the names of a layer's matrices or biases, this yields each
    # `(direction, name)` in the vendor's order.
    within_layer: Callable[[range, Sequence[str]], Iterable[tuple[int, str]]]
    # For a cell with so many gates, the indices of our gates in the vendor's order. A cell that is
    # not listed has the same order in both.
    gate_orders: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def pack(self, layers: Layers, gates: int, dtype: np.dtype) -> jax.Array:
        """Returns the vector for these layers. Absent biases become zeros."""
        parts = []
        shapes = self._shapes(sizes_of(layers, gates), gates)
        for (layer, direction, name), shape in shapes.items():
            given = getattr(layers[layer][direction], name)
            part = jnp.zeros(shape, dtype) if given is None else jnp.asarray(given.T, dtype)
            parts.append(_reorder(part, self.gate_orders.get(gates)).ravel())
        return jnp.concatenate(parts)

    def unpack(self, flat: jax.Array, sizes: Sizes, gates: int) -> Layers:
        """Returns the layers that a vector holds, each with both biases."""
        shapes, order = self._shapes(sizes, gates), self.gate_orders.get(gates)
        inverse = order and tuple(map(order.index, range(gates)))
        ends = list(itertools.accumulate(map(math.prod, shapes.values())))
        passes: dict[tuple[int, int], dict[str, jax.Array]] = {}
        for ((layer, direction, name), shape), part in zip(
            shapes.items(), jnp.split(flat, ends[:-1]), strict=True
        ):
            arrays = passes.setdefault((layer, direction), {})
            arrays[name] = _reorder(part.reshape(shape), inverse).T
        return tuple(
            tuple(Weights(**passes[layer, direction]) for direction in range(sizes.directions))
            for layer in range(sizes.layers)
        )

    def count(self, sizes: Sizes, gates: int) -> int:
        """Returns the length of the vector."""
        return sum(map(math.prod, self._shapes(sizes, gates).values()))

    def _shapes(self, sizes: Sizes, gates: int) -> dict[tuple[int, int, str], tuple[int, ...]]:
        """Returns the shape of each part of the vector, in order, by layer, direction and name."""
        rows = gates * sizes.hidden

        def shape(layer: int, name: str) -> tuple[int, ...]:
            return {
                "w_ih": (rows, sizes.directions * sizes.output if layer else sizes.input),
                "w_hh": (rows, sizes.output),
                "w_proj": (sizes.output, sizes.hidden),
            }.get(name, (rows,))

        matrices = _MATRICES if sizes.output != sizes.hidden else _MATRICES[:2]
        return {
            (layer, direction, name): shape(layer, name)
            for names in (matrices, _BIASES)
            for layer in range(sizes.layers)
            for direction, name in self.within_layer(range(sizes.directions), names)
        }


def _reorder(part: jax.Array, order: Sequence[int] | None) -> jax.Array:
    """Returns `part` with its gates' blocks, which lie along the first axis, in this order."""
    if order is None:
        return part
    blocks = jnp.split(part, len(order))
    return jnp.concatenate([blocks[gate] for gate in order])
