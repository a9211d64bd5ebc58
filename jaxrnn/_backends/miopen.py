"""The back end for AMD's MIOpen, which it calls through `lib/vendor/miopen`.

The layout of the weights and the limits on sizes are taken from MIOpen's source.
"""

from typing import Any, ClassVar

import numpy as np

from jaxrnn._backends.layout import WeightLayout
from jaxrnn._backends.vendor import Vendor
from jaxrnn._core.backend import Case
from jaxrnn._core.cell import Cell
from jaxrnn._core.weights import Sizes

_MAX_ELEMENTS = 2**31 - 1  # MIOpen indexes with `int`


class Miopen(Vendor):
    """Runs networks of the standard cells on MIOpen."""

    name, title, platform = "miopen", "MIOpen", "rocm"
    # A layer holds both directions' input matrices, and then their recurrent ones. The gates are
    # i, f, o, g and z, r, n.
    layout = WeightLayout(
        within_layer=lambda directions, names: [(d, name) for name in names for d in directions],
        gate_orders={4: (0, 1, 3, 2), 3: (1, 0, 2)},
    )
    saved: ClassVar = {"lstm": 7, "gru": 8, "tanh": 2, "relu": 2}

    def unsupported(self, case: Case) -> str | None:
        return "MIOpen has no float64" if case.dtype == np.float64 else super().unsupported(case)

    def max_steps(self, cell: Cell, sizes: Sizes, batch: int) -> int:
        if self.layout.count(sizes, cell.gates) > _MAX_ELEMENTS:
            return 0
        return _MAX_ELEMENTS // (batch * max(self._saved_by_a_row(cell, sizes), sizes.input))

    def reserve_bytes(self, cell: Cell, sizes: Sizes, x: Any) -> int:
        """Returns a bound on the bytes that training saves, by the layout of MIOpen 3.0 to 3.3."""
        steps, batch, _ = x.shape
        return steps * batch * self._saved_by_a_row(cell, sizes) * np.dtype(x.dtype).itemsize

    def _saved_by_a_row(self, cell: Cell, sizes: Sizes) -> int:
        """Returns how many numbers training saves for one row at one step."""
        return sizes.layers * sizes.directions * self.saved[cell.name] * sizes.hidden
