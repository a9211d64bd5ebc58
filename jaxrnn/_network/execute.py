"""Runs a network's checked call on the back end that was chosen for it.

This does all that is the same for every back end: it converts the call to a time-major `Stack`,
draws the dropout masks, answers empty calls, and gives the results their layout, type and sharding.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arguments import Arguments
from jaxrnn._core.arrays import Dimension, widened_type
from jaxrnn._core.backend import Choice
from jaxrnn._core.mesh import explicit_mesh, run_on_auto_axes
from jaxrnn._core.stack import Results, Stack


@functools.partial(jax.jit, static_argnames="choice")
def execute(arguments: Arguments, choice: Choice) -> Results:
    """Returns `y` and the final state, in the user's layout and types.

    With explicit mesh axes, `y` is sharded like `x` but for its last axis, and the state like the
    batch. The sharding of everything in between is left to XLA.
    """
    mesh = explicit_mesh(map(jax.typeof, jax.tree.leaves(arguments)))
    if mesh is None:
        return _execute(choice, None, arguments)
    steps = tuple(jax.typeof(arguments.x).sharding.spec)[:-1]
    spec = dict(zip(arguments.axes, steps, strict=True))
    batch = (spec["B"],) if "B" in spec else ()
    states = (None, spec["T"]) if arguments.all_states else (None,)
    run = functools.partial(_execute, choice, tuple(jax.tree.leaves(batch)))
    specs = jax.P(*steps), (jax.P(*states, *batch),) * len(arguments.cell.states)
    return run_on_auto_axes(mesh, specs, run, arguments)


def _execute(choice: Choice, batch_axes: tuple[str, ...] | None, arguments: Arguments) -> Results:
    """Runs the call as a stack, and converts the results back to the user's layout and types."""
    stack, sizes = _as_stack(arguments, batch_axes), arguments.sizes
    steps, batch = stack.x.shape[:2]
    if steps == 0 or batch == 0:
        y = jnp.zeros((steps, batch, sizes.directions * sizes.output), stack.dtype)
        state = stack.state
        if stack.all_states:
            state = tuple(jnp.repeat(part[:, None], steps, 1) for part in state)
    elif arguments.dropout is None:
        y, state = choice.best.run_network(choice, stack)
    else:
        y, state = _run_with_dropout(choice, stack, arguments.dropout, arguments.key)
    y = y.astype(stack.dtype)
    state = tuple(new.astype(old.dtype) for new, old in zip(state, stack.state, strict=True))
    if "B" not in arguments.axes:
        state = tuple(part.squeeze(-2) for part in state)
    y = y.swapaxes(0, 1) if arguments.axes == "BT" else y.squeeze(_absent(arguments))
    return y, state


def _absent(arguments: Arguments) -> tuple[int, ...]:
    """Returns the positions of those of a stack's axes T and B that the user's `x` lacks."""
    return tuple(n for n, axis in enumerate("TB") if axis not in arguments.axes)


def _as_stack(given: Arguments, batch_axes: tuple[str, ...] | None) -> Stack:
    """Returns the call as a time-major `Stack`, with zeros for a state that was not given."""

    def time_major(array: jax.Array) -> jax.Array:
        return (
            array.swapaxes(0, 1) if given.axes == "BT" else jnp.expand_dims(array, _absent(given))
        )

    x, sizes = time_major(given.x), given.sizes
    steps, batch = x.shape[:2]
    if given.state is None:
        rows = sizes.layers * sizes.directions, batch
        state = tuple(jnp.zeros((*rows, n), given.dtype) for n in sizes.state_widths(given.cell))
    else:
        state = tuple(part if "B" in given.axes else part[:, None] for part in given.state)
    dropout_scale = None
    if given.recurrent_dropout is not None:
        ones = jnp.ones(state[0].shape, widened_type(given.dtype))
        dropout_scale = _dropped(ones, given.recurrent_dropout, given.key, 0)
    return Stack(
        layers=given.layers,
        x=x,
        state=state,
        cell=given.cell,
        dtype=given.dtype,
        precision=given.precision,
        lengths=None if given.lengths is None else _clamp(given.lengths, steps).reshape(batch),
        mask=None if given.mask is None else time_major(given.mask.astype(bool)),
        resets=None if given.resets is None else time_major(given.resets.astype(bool)),
        dropout_scale=dropout_scale,
        reverse=given.reverse,
        repeat_on_skip=given.repeat_on_skip,
        all_states=given.all_states,
        batch_major=given.axes == "BT",
        batch_axes=batch_axes,
    )


def _clamp(lengths: jax.Array, steps: Dimension) -> jax.Array:
    """Returns the lengths as int32, clamped to 0..steps."""
    # Wide types are bounded before the cast, or they would wrap; narrow ones cannot hold T.
    if lengths.dtype.itemsize >= 4:
        lengths = jnp.clip(lengths, 0, jnp.iinfo(jnp.int32).max)
    return jnp.clip(lengths.astype(jnp.int32), 0, jnp.asarray(steps, jnp.int32))


def _dropped(array: jax.Array, rate: Any, key: Any, stream: int) -> jax.Array:
    """Returns the array after dropout. Each `stream` draws another mask from the same key.

    Masks are drawn outside the back ends, so that one key gives one mask on all of them.
    """
    draws = jax.random.uniform(jax.random.fold_in(key, stream), array.shape, jnp.float32)
    rate = float(rate) if isinstance(rate, float) else rate
    # A traced rate has not been checked, so it is clamped to below 1.
    rate = jnp.clip(jnp.asarray(rate, widened_type(array.dtype)), 0, 1 - 2**-24)
    kept = (array.astype(rate.dtype) / (1 - rate)).astype(array.dtype)
    return jnp.where(draws >= rate.astype(jnp.float32), kept, 0)


def _run_with_dropout(choice: Choice, stack: Stack, rate: Any, key: Any) -> Results:
    """Runs the stack one layer at a time, with dropout on the input of each but the first."""
    y, states = stack.x, []
    for n, layer in enumerate(stack.layers):
        if n:
            y = _dropped(y, rate, key, n)
        passes = operator.itemgetter(slice(n * len(layer), (n + 1) * len(layer)))
        state, dropout_scale = jax.tree.map(passes, (stack.state, stack.dropout_scale))
        one_layer = dataclasses.replace(
            stack, layers=(layer,), x=y, state=state, dropout_scale=dropout_scale
        )
        y, state = choice.best.run_network(choice, one_layer)
        states.append(state)
    return y, tuple(jnp.concatenate(parts) for parts in zip(*states, strict=True))
