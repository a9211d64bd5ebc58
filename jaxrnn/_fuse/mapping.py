"""Finds how much larger than it looks a scan is about to become through `vmap`.

This only informs estimates of time. A `vmap` around a `jit` cannot be seen, and counts as none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Loop


class Mapping(NamedTuple):
    size: int  # how many copies of the loop there will be
    has_own_weights: bool  # each copy has matrices of its own, as in an ensemble


UNMAPPED = Mapping(1, False)


def copies_of(operand: Any) -> int:
    """Returns how many arrays an operand stands for, by the tracers that are wrapped around it."""
    if (axis := getattr(operand, "batch_dim", None)) is not None:
        return graph.nominal(operand.val.shape[axis]) * copies_of(operand.val)
    return copies_of(operand.primal) if hasattr(operand, "primal") else 1


def of(loop: Loop, copies: Sequence[int]) -> Mapping:
    """Takes the number of copies of each of the loop's operands."""
    constants = zip(loop.constants, copies, strict=False)
    return Mapping(max(copies, default=1), any(n > 1 and len(v.shape) > 1 for v, n in constants))
