"""Lets the derivative of a loop with a large state save that state only every few steps.

The loop is cut into segments of about √T steps. The forward pass keeps the state between segments.
The backward pass runs each segment forward again, and then back through it while its states are
still in the cache. That takes about 2√T states of memory in place of T, for one more forward pass.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.mesh import as_type
from jaxrnn._ops.loop import graph, indexing, operations
from jaxrnn._ops.loop.body import Function, Loop
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Category

# These limits are estimates, which the large models of `benchmarks/fuse.py` bear out.
_FEWEST_STEPS, _FEWEST_STATE_BYTES = 16, 1 << 10
# States of fewer bytes than this, over all steps, stay in the cache, where storing them is cheap.
_FEWEST_BYTES = 2 << 20
# A derivative keeps the inputs and outputs of every step anyway, so the state must outweigh them.
_LEAST_STATE_RATIO = 2
# Writing a number to memory and reading it back takes about as long as this many multiply-adds.
_MOST_MULTIPLY_ADDS = 16


def pays(loop: Loop) -> bool:
    """Returns whether computing the states again costs less than storing them."""
    if jax.export.is_symbolic_dim(loop.length) or loop.length < _FEWEST_STEPS:
        return False
    loop = loop.opened
    states = [state for state in loop.states if _would_be_stored(state, loop)]
    size, ops = graph.elements(states), loop.varying_ops
    stored = loop.length * sum(graph.elements([v]) * v.dtype.itemsize for v in states)
    outweighs = size >= _LEAST_STATE_RATIO * graph.elements(loop.inputs + loop.outputs)
    has_unknown_cost = any(
        operations.of(op).category is Category.OTHER and not _is_light(op) for op in ops
    )
    is_cheap = not has_unknown_cost and graph.multiply_adds(ops) <= _MOST_MULTIPLY_ADDS * size
    return stored >= _FEWEST_BYTES and outweighs and is_cheap


def _would_be_stored(state: Value, loop: Loop) -> bool:
    """Returns whether a derivative needs a state, or something as large, from every step.

    It does not if the step only adds to the state, scales it by fixed numbers or indexes it.
    """
    size = graph.elements([state])
    is_small = size * state.dtype.itemsize < _FEWEST_STATE_BYTES
    if is_small or not jnp.issubdtype(state.dtype, jnp.inexact):
        return False
    reached = graph.descendants(loop.varying_ops, [state])

    def is_linear(op: Op) -> bool:
        factors = {"mul": op.inputs, "div": op.inputs[1:]}.get(op.name, ())
        scales = any(graph.number(value, loop.producers) is not None for value in factors)
        return scales or operations.of(op).is_linear or op.name in indexing.READS + indexing.WRITES

    return any(
        not is_linear(op)
        and any(v in reached and 2 * graph.elements([v]) >= size for v in op.inputs)
        for op in loop.varying_ops
    )


def _is_light(op: Op) -> bool:
    """Returns whether an operation that the kernel lacks takes about one pass over its arrays."""
    is_heavy = op.jaxprs or op.name.startswith("jaxrnn") or op.name in operations.HEAVY
    return not is_heavy or op.name in indexing.WRITES


def in_segments(loop: Loop, build: Callable[[Loop], Function]) -> Function:
    """Returns a function that runs the loop by segments. `build` gives a runner for any length."""
    usual = math.isqrt(loop.length)
    # An even division spares the compilation of a last, shorter segment.
    near = sorted(range(-(-usual * 2 // 3), usual * 3 // 2 + 1), key=lambda n: abs(n - usual))
    steps = next((n for n in near if loop.length % n == 0), usual)
    segments, rest = divmod(loop.length, steps)
    constant_count, state_count = len(loop.constants), len(loop.states)

    def advance(length: int, constants: Any, states: Any, inputs: Any) -> tuple[Any, Any]:
        own = loop.replace(length=length)
        results = list(map(as_type, build(own)(*constants, *states, *inputs), own.result_types))
        return results[:state_count], results[state_count:]

    def run(*operands: Any) -> list[Any]:
        constants, rest_of_operands = operands[:constant_count], operands[constant_count:]
        states, inputs = list(rest_of_operands[:state_count]), rest_of_operands[state_count:]
        # The steps that fill no whole segment are taken last, whichever way the loop runs.
        start, rest_start = (rest, 0) if loop.reverse else (0, segments * steps)
        whole = [lax.slice_in_dim(x, start, start + segments * steps) for x in inputs]
        whole = [x.reshape(segments, steps, *x.shape[1:]) for x in whole]
        segment = jax.checkpoint(lambda *both: advance(steps, constants, *both), prevent_cse=False)
        states, outputs = lax.scan(segment, states, whole, segments, loop.reverse)
        outputs = [y.reshape(segments * steps, *y.shape[2:]) for y in outputs]
        if rest:
            inputs = tuple(lax.slice_in_dim(x, rest_start, rest_start + rest) for x in inputs)
            states, last = advance(rest, constants, states, inputs)
            pairs = (
                zip(last, outputs, strict=True) if loop.reverse else zip(outputs, last, strict=True)
            )
            outputs = [lax.concatenate(pair, 0) for pair in pairs]
        return [*states, *outputs]

    return run
