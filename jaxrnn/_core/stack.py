"""Defines `Stack`, the one form in which every back end receives a network's call."""

import dataclasses
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxrnn._core.cell import Cell
from jaxrnn._core.weights import Layers, Sizes, sizes_of

# A state is `(h,)`, or `(h, c)` for an LSTM.
State: TypeAlias = tuple[jax.Array, ...]
# A call returns `y` and the final state.
Results: TypeAlias = tuple[jax.Array, State]
# A skipped step outputs zeros (False), the carried `h` (True), or zeros until the first real step
# and the carried `h` from then on ("after_first").
RepeatOnSkip: TypeAlias = bool | Literal["after_first"]


def static(**options: Any) -> Any:
    """Returns a dataclass field that is part of the pytree's structure, and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """A stack of layers with its checked, time-major, non-empty inputs.

    There is no dropout between these layers: a call that has any is run as a stack for each layer.

    The float arrays come in whatever types the user gave. A back end converts them, and returns
    `y` and the state in `dtype` or wider.
    """

    layers: Layers
    x: jax.Array  # [T, B, I]; may hold NaN at skipped steps
    state: State  # each [layers*directions, B, width]
    cell: Cell = static()
    dtype: np.dtype = static()  # the type of the user's `y`
    precision: Any = static()  # a pair of `lax.Precision`, or a dot algorithm
    lengths: jax.Array | None = None  # int32 [B], within 0..T
    mask: jax.Array | None = None  # bool [T, B]
    resets: jax.Array | None = None  # bool [T, B]
    # Recurrent dropout multiplies `h` by this as it enters `w_hh`. It is shaped like `state[0]`.
    dropout_scale: jax.Array | None = None
    reverse: bool = static(default=False)
    repeat_on_skip: RepeatOnSkip = static(default=False)
    all_states: bool = static(default=False)  # the state returned then has a T axis before B
    batch_major: bool = static(default=False)  # a hint: the user's `x` and `y` are transposed
    # The mesh axes that the batch is sharded over, where the user's types state them.
    batch_axes: tuple[str, ...] | None = static(default=None)

    @property
    def sizes(self) -> Sizes:
        return sizes_of(self.layers, self.cell.gates)
