"""Tells `jax.nn.relu` from every other function that has its values."""

import itertools
from typing import Any

import jax

from jaxrnn._fuse.recognition.views import Axis, View, origin
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Graph, Op, Value


def is_relu(op: Op) -> bool:
    """Returns whether it is `max(x, 0)` with the tangent `where(x > 0, dx, 0)`.

    The rule itself is read, since a user's own rule may wrap JAX's function and take its name.
    """
    if not _is_custom_maximum(op):
        return False
    operands = [Value(op.inputs[0].aval), Value(op.inputs[0].aval.to_tangent_aval())]
    try:
        rule = graph.traced(lambda x, dx: jax.tree.leaves(jax.jvp(op.apply, [x], [dx])), operands)
    except Exception:  # a user's rule that nobody calls need not work
        return False
    (x, dx), (y, dy) = rule.inputs, rule.outputs
    primal = graph.producers(rule.ops).get(y)
    is_recursive = primal is not None and primal.inputs == (x,) and _is_custom_maximum(primal)
    return is_recursive and _matches(rule, dy, ("select_n", ("gt", x, 0), 0, dx))


def _is_custom_maximum(op: Op) -> bool:
    """Returns whether the operation is `max(x, 0)` under a `custom_jvp`, whatever its rule."""
    if op.name != "custom_jvp_call" or len(op.inputs) != 1 or len(op.outputs) != 1:
        return False
    body = graph.inlined(graph.read(op.jaxprs[0]))
    return _matches(body, body.outputs[0], ("max", body.inputs[0], 0))


def _matches(body: Graph, value: Value, pattern: Any) -> bool:
    """Returns whether `body` computes `value` as the pattern says.

    A pattern is a value, a number, or an operation's name and the patterns of its inputs.
    """
    producers, axes = graph.producers(body.ops), tuple(map(Axis.of, itertools.count(), value.shape))

    def matches(view: View, pattern: Any) -> bool:
        view = origin(view, producers)
        if isinstance(pattern, int):
            return bool(graph.scalar(view.value) == pattern)
        if isinstance(pattern, Value):
            return view == View(pattern, axes)
        op, (name, *inputs) = producers.get(view.value), pattern
        if op is None or (op.name, len(op.inputs)) != (name, len(inputs)):
            return False
        return all(map(matches, map(view.operand, op.inputs), inputs))

    return matches(View(value, axes), pattern)
