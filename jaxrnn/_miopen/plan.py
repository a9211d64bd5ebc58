"""What MIOpen's source fixes about a call: its weight vector, its reserve and its limits."""

from typing import Any

import numpy as np

from jaxrnn._formula import GATES, Formula
from jaxrnn._vendor import Layout
from jaxrnn._weights import Sizes

# A layer holds both directions' input matrices, and then their recurrent ones. The gates are
# i, f, o, g and z, r, n.
LAYOUT = Layout(
    within_layer=lambda directions, names: [(d, name) for name in names for d in directions],
    gate_orders={4: (0, 1, 3, 2), 3: (1, 0, 2)},
)
# The values that training saves for each unit and step.
_SAVED = {"lstm": 7, "gru": 8, "tanh": 2, "relu": 2}
_MAX_ELEMENTS = 2**31 - 1  # MIOpen indexes with `int`


def reserve_bytes(cell: str, sizes: Sizes, x: Any) -> int:
    """What MIOpen 3.0 to 3.3 ask for, from shapes alone, so that lowering needs no card.

    Should a release ask for more, the backward handler runs the forward call again.
    """
    steps, batch, _ = x.shape
    return steps * batch * _saved_by_a_row(cell, sizes) * np.dtype(x.dtype).itemsize


def max_steps(formula: Formula, sizes: Sizes, batch: int) -> int:
    if LAYOUT.count(sizes, GATES[formula.kind]) > _MAX_ELEMENTS:
        return 0
    return _MAX_ELEMENTS // (batch * max(_saved_by_a_row(formula.cell, sizes), sizes.input))


def _saved_by_a_row(cell: str, sizes: Sizes) -> int:
    return sizes.layers * sizes.directions * _SAVED[cell] * sizes.hidden
