"""Tells when two scans have the same step, so that an eager call does not compile it again."""

import functools
from collections.abc import Hashable
from typing import Any

import jax

from jaxrnn._fuse.recognition.relu import is_relu
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Value


def token(jaxpr: Any) -> Any:
    """Returns one object for all jaxprs that are written alike, under the settings now in force."""
    fingerprint = _fingerprint(jaxpr)
    return jaxpr if fingerprint is None else _nothing.trace(fingerprint).jaxpr


# JAX keeps one jaxpr of this for each argument and each state of its settings, and of ours.
@functools.partial(jax.jit, static_argnums=0)
def _nothing(fingerprint: Hashable) -> None:
    pass


def _fingerprint(jaxpr: Any) -> Hashable | None:
    """Returns a hashable description of a jaxpr's operations, types and scalar constants.

    Returns None if the jaxpr holds an array or a function, since those cannot be compared.
    """
    body = graph.inlined(graph.read(jaxpr))
    made = [*body.inputs, *(value for op in body.ops for value in op.outputs)]
    read = [*(value for op in body.ops for value in op.inputs), *body.outputs]
    names: dict[Value, Hashable] = {value: n for n, value in enumerate(made)}
    for literal in {*read} - {*made}:
        if (number := graph.scalar(literal)) is None:
            return None
        names[literal] = literal.aval, number.tobytes()
    ops = []
    for op in body.ops:
        is_opaque = any(map(callable, op.params.values())) or op.jaxprs
        if is_opaque and not is_relu(op):
            return None
        params = () if is_opaque else tuple(op.params.items())
        ops.append((op.primitive, params, len(op.inputs), op.equation.ctx))
    return tuple(ops), tuple(value.aval for value in made), tuple(map(names.__getitem__, read))
