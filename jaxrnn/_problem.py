"""The one canonical form in which every back end receives a call."""

import dataclasses
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrnn._formula import Formula
from jaxrnn._weights import Layers

# `(h,)`, or `(h, c)` for an LSTM.
State: TypeAlias = tuple[jax.Array, ...]


def static() -> Any:
    """A dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A checked, time-major, non-empty stack of layers with no dropout between them.

    The float arrays come in whatever types the user gave. A back end converts them, and returns
    `y` and the state in `dtype` or wider.
    """

    layers: Layers
    x: jax.Array  # [T, B, I]; may hold NaN at skipped steps
    state: State  # each [layers*directions, B, width]
    lengths: jax.Array | None  # int32 [B], within 0..T
    mask: jax.Array | None  # bool [T, B]
    resets: jax.Array | None  # bool [T, B]
    formula: Formula = static()
    dtype: np.dtype = static()  # of the user's `y`
    precision: Any = static()  # a pair of `lax.Precision`, or a dot algorithm
    # The mesh axes that the batch is sharded over, where the user's types state them.
    batch_axes: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})
