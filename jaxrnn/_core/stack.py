"""The one canonical form in which every back end receives a network's call."""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxrnn._core.cell import Cell
from jaxrnn._core.weights import Layers, Sizes, sizes_of

# `(h,)`, or `(h, c)` for an LSTM.
State: TypeAlias = tuple[jax.Array, ...]
# `y` and the final state.
Results: TypeAlias = tuple[jax.Array, State]
# What a skipped step outputs: zeros; the carried `h`; or that, once a real step has been read.
RepeatOnSkip: TypeAlias = bool | Literal["after_first"]


def static(**options: Any) -> Any:
    """A dataclass field that is part of the pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """A checked, time-major, non-empty stack of layers with no dropout between them.

    The float arrays come in whatever types the user gave. A back end converts them, and returns
    `y` and the state in `dtype` or wider.
    """

    layers: Layers
    x: jax.Array  # [T, B, I]; may hold NaN at skipped steps
    state: State  # each [layers*directions, B, width]
    cell: Cell = static()
    dtype: np.dtype = static()  # of the user's `y`
    precision: Any = static()  # a pair of `lax.Precision`, or a dot algorithm
    lengths: jax.Array | None = None  # int32 [B], within 0..T
    mask: jax.Array | None = None  # bool [T, B]
    resets: jax.Array | None = None  # bool [T, B]
    gains: jax.Array | None = None  # shaped like the first `h`; on `h` as it enters `w_hh`
    reverse: bool = static(default=False)
    repeat_on_skip: RepeatOnSkip = static(default=False)
    all_states: bool = static(default=False)  # the state returned then has a T axis before B
    batch_major: bool = static(default=False)  # a hint: the user's `x` and `y` are transposed
    # The mesh axes that the batch is sharded over, where the user's types state them.
    batch_axes: tuple[str, ...] | None = static(default=None)

    @property
    def sizes(self) -> Sizes:
        return sizes_of(self.layers, self.cell.gates)
