"""Chooses what a loop saves for its derivative.

JAX saves every factor of the linearised step: about ten arrays the size of an LSTM's state. Any
set of values will do if the factors follow from it by cheap operations. The smallest is a minimum
cut, in the graph of the step, between the states and products on one side and the factors on the
other. What JAX saves is one such cut, so this never takes more memory.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

from jaxrnn._ops.loop import graph, operations
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Graph, Op, Value

_SOURCE, _SINK = "source", "sink"


def smallest_set(loop: Loop, factors: Iterable[Value], saved_anyway: set[Value]) -> list[Value]:
    """Returns the values that the forward loop should save.

    They are the smallest set, in bytes, from which `factors` can be computed again without a
    matrix product, given the loop's constants and inputs.
    """
    room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    # Each value is an edge from (value,) to itself, which is cut by saving it. None is quite free,
    # so none is saved that follows from the others: computed again, its operands might round
    # differently, and the derivative of a maximum compares them with it.
    factors = [v for v in factors if v in loop.varying]
    ops = [op for op in graph.ancestors(loop.ops, factors) if op.outputs[0] in loop.varying]
    values = [*loop.states, *(v for op in ops for v in op.outputs)]
    for value in values:
        connect((value,), value, 1 if value in saved_anyway else _bytes(value))
    for state in loop.states:
        connect(_SOURCE, (state,))
    for op in ops:
        for start in op.inputs if _is_cheap(op) else [_SOURCE]:
            for value in op.outputs:
                connect(start, (value,))
    for factor in factors:
        connect(factor, _SINK)

    # Edmonds and Karp's method, searching from the sink: of equal cuts that finds the one with the
    # least left to compute again.
    while _SOURCE in (onward := _paths_to_sink(room)):
        path = [_SOURCE]
        while path[-1] != _SINK:
            path.append(onward[path[-1]])
        edges = list(itertools.pairwise(path))
        flow = min(room[start][end] for start, end in edges)
        for start, end in edges:
            room[start][end] -= flow
            room[end][start] += flow
    return [v for v in values if v in onward and (v,) not in onward]


def _paths_to_sink(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Any]:
    """Returns each node's successor on a shortest path to the sink that has room to spare."""
    onward: dict[Hashable, Any] = {_SINK: None}
    waiting: collections.deque[Hashable] = collections.deque([_SINK])
    while waiting:
        end = waiting.popleft()
        for start in room[end]:
            if start not in onward and room[start][end] > 0:
                onward[start] = end
                waiting.append(start)
    return onward


def _bytes(value: Value) -> int:
    """Returns the cost of saving a value. The kernel saves a boolean as a float, and a byte."""
    return graph.elements([value]) * (5 if value.dtype == bool else value.dtype.itemsize)


def _is_cheap(op: Op) -> bool:
    """Returns whether an operation may run again in the derivative.

    An `argmax` may not: with other rounding, it could pick another of two nearly equal numbers.
    """

    def is_cheap(each: Op) -> bool:
        is_costly = each.name == "dot_general" and graph.depth(each) > 1
        return operations.is_known(each) and not is_costly and not each.name.startswith("arg")

    return all(
        map(is_cheap, graph.inlined(Graph((op,), op.inputs, op.outputs), with_rules=True).ops)
    )
