"""Runs inference a chunk of steps at a time, so that its temporary arrays do not grow with T.

A fused loop computes some values for all steps at once, before or after its kernel, where the scan
would have kept them for only one step. T is the number of steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval

from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Function, Loop

# Both of these are estimates.
_NEGLIGIBLE = 64  # arrays this many times smaller than the loop's own sequences do not count
_FEWEST_STEPS = 64  # in a chunk, since the kernel prepares its weights again for each


def bounded(loop: Loop, held: int, most: int, build: Callable[[Loop], Function]) -> Function | None:
    """Returns a function that runs the loop in chunks of `most` numbers, or None if it needs none.

    `build` takes the loop at any length, and returns a function that runs it fused. That function
    keeps `held` temporary numbers for each step.
    """
    # What is tiny beside the loop's own sequences is not worth the copying that chunks take. But a
    # cell with no outputs may copy its inputs, to give them the layout of its products.
    own = loop.outputs if loop.cells else loop.inputs + loop.outputs
    is_negligible = _NEGLIGIBLE * held < graph.elements(own)
    if jax.export.is_symbolic_dim(loop.length) or is_negligible:
        return None
    longest = max(_FEWEST_STEPS, most // max(held + graph.elements(loop.inputs + loop.states), 1))
    if loop.length < 2 * longest:
        return None
    # An even division spares the compilation of a last, shorter chunk.
    steps = next((n for n in range(longest, longest // 2, -1) if loop.length % n == 0), longest)

    # A derivative saves every step anyway, so it takes the loop whole.
    return differentiated_as(lambda *arrays: _in_chunks(loop, steps, build, arrays), build(loop))


def differentiated_as(function: Function, other: Function) -> Function:
    """Returns `function`, with the derivatives of another that computes the same values."""

    def run(*operands: Any) -> list[Any]:
        # The other is traced now, since the rule may be called when the settings are others.
        traced = graph.replayed(other, operands)
        ruled = jax.custom_jvp(lambda *arrays: function(*arrays))
        ruled.defjvp(lambda *both: _jvp(traced, *both), symbolic_zeros=True)
        return ruled(*operands)

    return run


def _jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Returns `jax.jvp` of a function, in only the operands whose tangents are not zero."""
    moving = {n: t for n, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def of_moving(some: dict[int, Any]) -> list[Any]:
        return function(*(some.get(n, primal) for n, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({n: primals[n] for n in moving},), (moving,))


def _in_chunks(loop: Loop, steps: int, build: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs the loop `steps` steps at a time, and writes each chunk's outputs into place."""
    given, count = dict(zip(loop.arguments, operands, strict=True)), len(loop.states)

    def advance(done: Any, length: int, carry: list[Any]) -> list[Any]:
        start = loop.length - done - length if loop.reverse else done
        inputs = [lax.dynamic_slice_in_dim(given[v], start, length) for v in loop.inputs]
        run = build(loop.replace(length=length))
        new = run(*(given[v] for v in loop.constants), *carry[:count], *inputs)
        pairs = zip(carry[count:], new[count:], strict=True)
        return new[:count] + [lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs]

    carry = [given[v] for v in loop.states] + [*map(zeros_like_aval, loop.result_types[count:])]
    carry = lax.fori_loop(0, loop.length // steps, lambda n, c: advance(n * steps, steps, c), carry)
    rest = loop.length % steps
    return advance(loop.length - rest, rest, carry) if rest else carry
