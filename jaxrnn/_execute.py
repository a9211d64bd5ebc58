"""From a checked call to its results: layout, empty inputs, dropout and result types."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrnn._arguments import Call, state_widths
from jaxrnn._arrays import Dimension
from jaxrnn._explicit_axes import with_automatic_axes
from jaxrnn._problem import Problem, State

Solver = Callable[[Problem], tuple[jax.Array, State]]


@functools.partial(jax.jit, static_argnames="solve")
def execute(call: Call, solve: Solver) -> tuple[jax.Array, State]:
    return with_automatic_axes(functools.partial(_execute, solve), call)


def _execute(
    solve: Solver, call: Call, batch_axes: tuple[str, ...] | None
) -> tuple[jax.Array, State]:
    problem = dataclasses.replace(canonical_problem(call), batch_axes=batch_axes)
    steps, batch = problem.x.shape[:2]
    if steps == 0 or batch == 0:
        y = jnp.zeros((steps, batch, call.sizes.directions * call.sizes.output), call.dtype)
        state = problem.state
    elif call.key is None:
        y, state = solve(problem)
    else:
        y, state = _solve_with_dropout(problem, solve, call.dropout, call.key)
    y = y.astype(call.dtype)
    state = tuple(new.astype(old.dtype) for new, old in zip(state, problem.state, strict=True))
    if call.x.ndim == 2:
        return y[:, 0], tuple(part[:, 0] for part in state)
    return (y if call.time_major else y.swapaxes(0, 1)), state


def canonical_problem(call: Call) -> Problem:
    def time_major(array: jax.Array) -> jax.Array:
        if call.x.ndim == 2:
            return array[:, None]
        return array if call.time_major else array.swapaxes(0, 1)

    x = time_major(call.x)
    steps, batch = x.shape[:2]
    if call.state is None:
        passes = call.sizes.layers * call.sizes.directions
        widths = state_widths(call.formula, call.sizes)
        state = tuple(jnp.zeros((passes, batch, width), call.dtype) for width in widths)
    else:
        state = tuple(part[:, None] if call.x.ndim == 2 else part for part in call.state)
    return Problem(
        layers=call.layers,
        x=x,
        state=state,
        lengths=None if call.lengths is None else _clamp(call.lengths, steps).reshape(batch),
        mask=None if call.mask is None else time_major(call.mask.astype(bool)),
        resets=None if call.resets is None else time_major(call.resets.astype(bool)),
        formula=call.formula,
        dtype=call.dtype,
        precision=call.precision,
    )


def _clamp(lengths: jax.Array, steps: Dimension) -> jax.Array:
    # Wide types are bounded before the cast, or they would wrap; narrow ones cannot hold T.
    if lengths.dtype.itemsize >= 4:
        lengths = jnp.clip(lengths, 0, jnp.iinfo(jnp.int32).max)
    return jnp.clip(lengths.astype(jnp.int32), 0, jnp.asarray(steps, jnp.int32))


def _solve_with_dropout(
    problem: Problem, solve: Solver, rate: float, key: jax.Array
) -> tuple[jax.Array, State]:
    """Dropout stays outside the back ends, so that one key gives one mask on all of them."""
    y, states = problem.x, []
    for n, layer in enumerate(problem.layers):
        if n:
            draws = jax.random.uniform(jax.random.fold_in(key, n), y.shape, jnp.float32)
            y = jnp.where(draws >= rate, y / (1 - rate), 0)
        passes = slice(n * len(layer), (n + 1) * len(layer))
        state = tuple(part[passes] for part in problem.state)
        y, state = solve(dataclasses.replace(problem, layers=(layer,), x=y, state=state))
        states.append(state)
    return y, tuple(jnp.concatenate(parts) for parts in zip(*states, strict=True))
