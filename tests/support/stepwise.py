"""Checks a recognised loop against its own steps, taken one at a time."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._fuse import routes
from jaxrnn._fuse.mapping import UNMAPPED
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Unfusable
from jaxrnn._ops.loop.normalising import normalised


def network_route(loop):
    """Returns what `fuse` makes of a loop of any size, or None if that has no network in it."""
    try:
        route = routes.fastest(normalised(loop), UNMAPPED)
    except Unfusable:
        return None
    return route if route.kind == "network" else None


def recognise(loop):
    """Returns the route's function, from the scan's operands to its results, or None."""
    return (route := network_route(loop)) and route.run


def operand_types(loop):
    return [v.aval for v in loop.constants + loop.states] + [*map(loop.stacked, loop.inputs)]


def random_operands(loop, seed=0):
    rng = np.random.default_rng(seed)

    def draw(shape, dtype):
        if jnp.issubdtype(dtype, jnp.floating):
            return jnp.asarray((rng.normal(size=shape) / 2).astype(dtype))
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(seed), shape)
        return jnp.asarray(rng.integers(2 if dtype == jnp.bool else 5, size=shape).astype(dtype))

    return [draw(aval.shape, aval.dtype) for aval in operand_types(loop)]


def step_by_step(loop, *operands):
    """What `lax.scan` gives, with nothing to compile."""
    arrays, steps = dict(zip(loop.arguments, operands, strict=True)), []
    inputs = {v: jnp.unstack(arrays[v]) for v in loop.inputs}
    for t in range(loop.length)[:: -1 if loop.reverse else 1]:
        now = arrays | {v: sequence[t] for v, sequence in inputs.items()}
        results = graph.evaluate(loop.ops, now, loop.results)
        arrays |= zip(loop.states, results, strict=False)
        steps.append(results[len(loop.states) :])
    outputs = zip(*steps[:: -1 if loop.reverse else 1], strict=True)
    return [arrays[state] for state in loop.states] + [jnp.stack(each) for each in outputs]


def with_gradients(function, operands):
    results, pull = jax.vjp(function, *operands)
    rng = np.random.default_rng(1)

    def cotangent(result):
        is_float = jnp.issubdtype(result.dtype, jnp.floating)
        noise = rng.normal(size=result.shape)
        return noise.astype(result.dtype) if is_float else np.zeros(noise.shape, jax.dtypes.float0)

    gradients = pull(list(map(cotangent, results)))
    return results + [g for g in gradients if g.dtype != jax.dtypes.float0]


def with_tangents(function, operands):
    """Shows any difference in the gradient but a `custom_vjp`'s, at a third of the cost."""
    is_float = [jnp.issubdtype(array.dtype, jnp.floating) for array in operands]
    rng, floats = np.random.default_rng(1), list(itertools.compress(operands, is_float))

    def of_floats(*floats):
        moved = iter(floats)
        return function(*(next(moved) if f else a for a, f in zip(operands, is_float, strict=True)))

    noise = [rng.normal(size=array.shape).astype(array.dtype) for array in floats]
    results, tangents = jax.jvp(of_floats, floats, noise)
    return results + [t for t in tangents if t.dtype != jax.dtypes.float0]


def assert_same(loop, recognised, operands=None, tolerance=2e-5, derive=with_gradients):
    """In values, types and derivatives."""
    operands = operands or random_operands(loop)
    expected = derive(functools.partial(step_by_step, loop), operands)
    for got, want in zip(derive(recognised, operands), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.asarray(got, float), np.asarray(want, float)
        scale = abs(want).max(initial=1, where=np.isfinite(want))
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
