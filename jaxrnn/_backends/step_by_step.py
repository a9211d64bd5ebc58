"""Runs one direction of one layer as a scan of the cell's own formula.

This serves what the sweep primitive does not: cell variants, recurrent dropout and single steps.
JAX differentiates the scan itself.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._backends.passes import LayerPass
from jaxrnn._core.arrays import widened_type
from jaxrnn._core.backend import Case, Choice
from jaxrnn._core.cell import affine
from jaxrnn._core.flags import RESET, SKIP, where_flagged
from jaxrnn._core.mesh import vary_alike
from jaxrnn._core.stack import Results, Stack, State
from jaxrnn._ops.loop import graph, operations, primitive
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.normalising import normalised


def as_scan(stack: Stack, reverse: bool, given: LayerPass) -> Results:
    """Returns every step's `h` and the final state, from a plain `lax.scan`."""
    cell = stack.cell
    weights, x, first, flags, dropout_scale = vary_alike(given)
    dot = functools.partial(jnp.matmul, precision=stack.precision)

    def step(state: State, now: tuple[jax.Array, jax.Array | None]) -> tuple[State, State]:
        x, flag = now
        old = dict(zip(cell.states, state, strict=True))
        previous = {f"{s}_prev": where_flagged(flag, RESET | SKIP, 0, old[s]) for s in old}
        from_x = affine(dot, x, weights.w_ih, weights.b_ih)
        new = cell.step(dot, weights, from_x, previous, dropout_scale)
        state = tuple(where_flagged(flag, SKIP, old[s], new[s]) for s in old)
        return state, state if stack.all_states else state[:1]

    last, every = lax.scan(step, first, (x, flags), reverse=reverse)
    return every[0], every if stack.all_states else last


def as_loop(choice: Choice, stack: Stack, reverse: bool, given: LayerPass) -> Results:
    """Returns the results of `as_scan`, with its scan replaced by the loop primitive.

    That is what `fuse` does to a user's scan, and it lets a CPU run the step on the general kernel.
    """
    run = functools.partial(as_scan, stack, reverse, given)
    closed, shapes = jax.make_jaxpr(run, return_shape=True)()
    traced = graph.read(closed)
    arrays: graph.Environment = {}
    for op in traced.ops:
        apply = op.apply
        if op.name == "scan" and not op.equation.effects:
            apply = functools.partial(primitive.bind, normalised(Loop.of_scan(op.params)), choice)
        arrays.update(zip(op.outputs, apply(*graph.evaluate((), arrays, op.inputs)), strict=True))
    results = graph.evaluate((), arrays, traced.outputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def beyond_general_kernel(case: Case) -> str | None:
    """Returns why the general kernel cannot run this cell variant, or None if it can.

    The general kernel is the CPU's interpreter for the step of any fused loop.
    """
    if jax.export.is_symbolic_dim(case.sizes.hidden):
        return "the general kernel needs a fixed H"
    if not isinstance(case.precision, tuple | None):
        return "the general kernel has no dot algorithms"
    x = graph.Value(jax.core.ShapedArray((2, case.sizes.hidden), widened_type(case.dtype)))
    for name, function in vars(case.cell).items():
        if callable(function):
            ops = graph.inlined(
                graph.traced(lambda x, f=function: [f(x)], [x]), with_rules=True
            ).ops
            reached = graph.descendants(ops, [x])
            for op in ops:
                if not reached.isdisjoint(op.inputs) and not operations.is_known(op):
                    return f"the general kernel has no {op}, for this network's {name}"
    return None
