"""The named operands and results of the sweeps.

With `*G` the group axes (one set of weights each), `*B` the batch axes and N = gates*H:

    w_ih [*G, I, N]   w_hh [*G, H, N]   b_z, b_q [*G, N]           parameters
    x [*G, T, *B, I]   z, q [*G, T, *B, N]   gates [*G, T, *B, 4H]
    h, c [*G, T, *B, H]   flags [*G, T, *B]                        sequences
    h0, c0, h_last, c_last [*G, *B, H]                             boundary states

`h` and `c` are the carried state, so a skipped step repeats them; `z`, `q` and `gates` are zero
there. `_algebra` explains those three.

The linear sweeps take *values*, which fix the linear map, and *ports*, which it maps. The tangent
sweep maps tangents of the forward sweep's operands, and terms added to z, q, h and c at each step,
to the tangents of z, q, h, c, h_last and c_last. The adjoint sweep is its transpose. Every port is
optional, so no zeros are ever built. `second_order` adds a few more.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import jax

from jaxrnn._algebra import CELLS, Arrays, Cell

PARAMETERS = frozenset({"w_ih", "w_hh", "b_z", "b_q"})
SEQUENCES = frozenset({"x", "z", "q", "gates", "h", "c", "flags"})
# Prefixes of further names, each shaped like the name that follows it.
BAR, MOVED = "bar_", "moved_"

Item = TypeVar("Item")
# A sweep with its names fixed: from values and ports to results.
SweepFunction: TypeAlias = Callable[[Arrays, Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Config:
    """What all the sweeps of one pass share."""

    cell: str
    reverse: bool
    precision: Any
    implementation: str | None
    format: str | None = None  # the CUDA kernels' types: a key of `cuda.FORMATS`

    @property
    def algebra(self) -> Cell:
        return CELLS[self.cell]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The static side of one call of a primitive, whose operands are the values, then the ports."""

    kind: Literal["forward", "tangent", "adjoint"]
    config: Config
    values: tuple[str, ...]
    ports: tuple[str, ...]
    results: tuple[str, ...]
    partitioned: bool = False  # set while lowering, once the batch has been cut into groups

    def named(self, operands: Sequence[Item]) -> tuple[dict[str, Item], dict[str, Item]]:
        """The values and the ports, or anything else of which there is one for each operand."""
        count = len(self.values)
        return (
            dict(zip(self.values, operands[:count], strict=True)),
            dict(zip(self.ports, operands[count:], strict=True)),
        )

    def __repr__(self) -> str:
        inputs = " ".join(self.ports or self.values)
        return f"{self.config.cell}_{self.kind}({inputs} -> {' '.join(self.results)})"


def stem(name: str) -> str:
    return name.removeprefix(BAR).removeprefix(MOVED)


def group_rank(values: dict[str, Any]) -> int:
    return len(values["w_hh"].shape) - 2


def result_shape(name: str, values: dict[str, Any]) -> tuple[Any, ...]:
    name, (*groups, hidden, columns) = stem(name), values["w_hh"].shape
    if name in ("w_ih", "w_hh", "x"):
        return tuple(values[name].shape)
    if name in PARAMETERS:
        return (*groups, columns)
    if name in SEQUENCES:
        width = {"z": columns, "q": columns, "gates": 4 * hidden}.get(name, hidden)
        return (*values["x"].shape[:-1], width)
    return tuple(values["h0"].shape)


def template(name: str) -> str:
    """The value whose leading axes, and so whose sharding, the named array has."""
    return "w_hh" if stem(name) in PARAMETERS else "x" if stem(name) in SEQUENCES else "h0"


def per_group(function: SweepFunction) -> SweepFunction:
    """Extends a function written for one set of weights over the group axes."""

    def grouped(values: Arrays, ports: Arrays) -> Arrays:
        mapped = function
        for _ in range(group_rank(values)):
            mapped = jax.vmap(mapped)
        return mapped(values, ports)

    return grouped
