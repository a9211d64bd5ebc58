"""A stack of layers as one pass over time for each layer and direction."""

import jax
import jax.numpy as jnp

from jaxrnn import _flags, _plain_scan, _sweeps
from jaxrnn._arrays import widened_type
from jaxrnn._problem import Problem, State


def solve(problem: Problem, implementation: str | None = None) -> tuple[jax.Array, State]:
    """Runs on the named sweeps, or with None on the best ones of whichever platform compiles it."""
    formula, dtype = problem.formula, widened_type(problem.dtype)
    layers, y, state = jax.tree.map(
        lambda array: array.astype(dtype), (problem.layers, problem.x, problem.state)
    )
    real = _flags.real_steps(problem)
    directions = (False, True) if len(layers[0]) == 2 else (formula.reverse,)
    flags = {reverse: _flags.encode(real, problem.resets, reverse) for reverse in directions}

    def zero_skipped(array: jax.Array) -> jax.Array:
        return array if real is None else jnp.where(real[..., None], array, 0)

    y = zero_skipped(y)  # or NaN padding would reach the gradient of w_ih
    finals: list[State] = []
    for layer in layers:
        outputs = []
        for weights, reverse in zip(layer, directions, strict=True):
            arrays = weights, y, tuple(part[len(finals)] for part in state), flags[reverse]
            if formula.departures(layers):
                h, final = _plain_scan.run(formula, reverse, problem.precision, *arrays)
            else:
                config = _sweeps.Config(formula.cell, reverse, problem.precision, implementation)
                h, final = _sweeps.run(config, *arrays)
            outputs.append(h)
            finals.append(final)
        y = zero_skipped(jnp.concatenate(outputs, axis=-1))
    return y, tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))
