"""The operands and results of a single step's two primitives.

A step `F` maps its inputs to its outputs, which `_algebra.py` explains:

            inputs                             outputs
    lstm    z [..., 4H], c_prev [..., H]       h, c [..., H]
    gru     z, q [..., 3H], h_prev [..., H]    h [..., H]

`forward` takes the inputs as its values, and returns outputs.

`linear` takes the same values, and perhaps cotangents `bar_h` and `bar_c`. It maps ports to
results, both named and shaped like inputs and outputs. With `J` the Jacobian of `F`, and `C` the
Hessian of `<bar, F>` in the inputs,

    results[inputs]  = C ports[inputs] + Jᵀ ports[outputs]
    results[outputs] = J ports[inputs]

That is the gradient, the tangent, and the derivative of the gradient. It is symmetric, and so is
its own transpose. An absent port or bar is zero, and an absent result is unwanted. All arrays have
one float type; in 16 bits the arithmetic is float32.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeVar

from jaxrnn._algebra import CELLS

T = TypeVar("T")
BAR = "bar_"
PREVIOUS = {"lstm": "c_prev", "gru": "h_prev"}


@dataclasses.dataclass(frozen=True)
class Step:
    """A primitive's one parameter. The operands are the values, and then the ports."""

    kind: Literal["forward", "linear"]
    cell: str
    implementation: str | None
    values: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    operands_live_on: bool = False  # a derivative of this call reads them again

    @property
    def previous(self) -> str:
        return PREVIOUS[self.cell]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*CELLS[self.cell].sums, self.previous)

    @property
    def outputs(self) -> tuple[str, ...]:
        return CELLS[self.cell].states

    @property
    def pushes(self) -> bool:
        """Whether a port is an input's tangent."""
        return any(name in self.inputs for name in self.ports)

    @property
    def pulls(self) -> bool:
        """Whether a port is an output's cotangent."""
        return any(name in self.outputs for name in self.ports)

    @property
    def curves(self) -> bool:
        return any(name.startswith(BAR) for name in self.values)

    def named(self, operands: Sequence[T]) -> tuple[dict[str, T], dict[str, T]]:
        """The values and the ports."""
        count = len(self.values)
        return (
            dict(zip(self.values, operands[:count], strict=True)),
            dict(zip(self.ports, operands[count:], strict=True)),
        )
