"""What a drop-in needs to run another library's cell as a one-layer network."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import FLOAT_TYPES
from jaxrnn._network.networks import Network


class Unfusable(Exception):
    """The library's own loop has to run this. Raised before anything with a side effect."""


def require(condition: Any) -> None:
    if not condition:
        raise Unfusable


def are_real_arrays(leaves: Iterable[Any]) -> bool:
    return all(
        hasattr(leaf, "shape") and getattr(leaf, "dtype", "") in FLOAT_TYPES for leaf in leaves
    )


def run(
    network: Network,
    x: jax.Array,
    state: tuple[jax.Array, ...],
    lengths: Any = None,
    resets: Any = None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """For `x` `[T, *B, I]` and a state of arrays `[*B, H]`, with any number of batch axes.

    As in a scan of a cell, the output has the type of the carried `h`.
    """
    steps, *batch, inputs = x.shape
    rows = math.prod(batch)
    flat = tuple(part.reshape(1, rows, part.shape[-1]) for part in state)
    y, final = network(
        x.reshape(steps, rows, inputs),
        flat if len(flat) == 2 else flat[0],
        lengths=None if lengths is None else lengths.reshape(rows),
        resets=None if resets is None else jnp.reshape(resets, (steps, rows)),
        time_major=True,
    )
    pairs = zip(jax.tree.leaves(final), state, strict=True)
    y = y.reshape(steps, *batch, y.shape[-1]).astype(state[0].dtype)
    return y, tuple(new.reshape(old.shape) for new, old in pairs)
