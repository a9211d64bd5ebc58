"""Estimates how long XLA and the general kernel take for one step of a loop, in nanoseconds."""

import math
from collections.abc import Iterable

from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.translation import Translation

MULTIPLY_ADD = 0.025


def in_xla(ops: Iterable[Op]) -> float:
    return 1e30


def in_kernel(translation: Translation) -> float:
    rows = math.prod(map(graph.nominal, translation.axes.sizes.values()))
    return rows * sum(5 + e.depth * (2 + e.count / 16) for s, e in translation.program.code)
