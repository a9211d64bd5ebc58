"""cuDNN's single weight vector.

For each layer, then direction: the input matrix, the recurrent matrix and any projection, each
transposed. After all matrices come the biases in the same order, input then recurrent.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._formula import Formula
from jaxrnn._weights import Layers, Sizes, Weights


def lacking(formula: Formula, layers: Layers, sizes: Sizes) -> list[str]:
    """The names of the network's options and weights that cuDNN does not have."""
    departures = formula.departures(layers)
    names = [name for name in departures if name != "w_proj"]
    if "w_proj" in departures and sizes.output >= sizes.hidden:
        names.append(f"w_proj with P = {sizes.output}, which must be below H = {sizes.hidden}")
    return names


def pack(layers: Layers, dtype: np.dtype) -> jax.Array:
    """Absent biases become zeros."""
    passes = [weights for layer in layers for weights in layer]
    zeros = jnp.zeros(passes[0].w_ih.shape[1], dtype)
    matrices = [m.T for w in passes for m in (w.w_ih, w.w_hh, w.w_proj) if m is not None]
    biases = [zeros if b is None else b for w in passes for b in (w.b_ih, w.b_hh)]
    return jnp.concatenate([jnp.asarray(part, dtype).ravel() for part in matrices + biases])


def unpack(flat: jax.Array, sizes: Sizes, gates: int) -> Layers:
    """Layers with both biases."""
    shapes = _shapes(sizes, gates)
    ends = list(itertools.accumulate(map(math.prod, shapes.values())))
    passes: dict[tuple[int, int], dict[str, jax.Array]] = {}
    for ((place, name), shape), part in zip(
        shapes.items(), jnp.split(flat, ends[:-1]), strict=True
    ):
        passes.setdefault(place, {})[name] = part.reshape(shape).T
    return tuple(
        tuple(Weights(**passes[layer, direction]) for direction in range(sizes.directions))
        for layer in range(sizes.layers)
    )


def count(sizes: Sizes, gates: int) -> int:
    """The length of the vector."""
    return sum(map(math.prod, _shapes(sizes, gates).values()))


def _shapes(sizes: Sizes, gates: int) -> dict[tuple[tuple[int, int], str], tuple[int, ...]]:
    """The vector's parts in order, by (layer, direction) and name."""
    rows = gates * sizes.hidden
    places = list(itertools.product(range(sizes.layers), range(sizes.directions)))
    shapes: dict[tuple[tuple[int, int], str], tuple[int, ...]] = {}
    for place in places:
        shapes[place, "w_ih"] = rows, sizes.directions * sizes.output if place[0] else sizes.input
        shapes[place, "w_hh"] = rows, sizes.output
        if sizes.output != sizes.hidden:
            shapes[place, "w_proj"] = sizes.output, sizes.hidden
    return shapes | {(place, name): (rows,) for place in places for name in ("b_ih", "b_hh")}
