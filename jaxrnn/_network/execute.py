"""From checked arguments to results: sharding, layout, empty inputs, dropout and result types."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxrnn._core.arguments import Arguments
from jaxrnn._core.arrays import Dimension
from jaxrnn._core.backend import Choice
from jaxrnn._core.stack import Results, Stack


@functools.partial(jax.jit, static_argnames="choice")
def execute(arguments: Arguments, choice: Choice) -> Results:
    """With explicit mesh axes a call states its results' sharding, and leaves the rest to XLA.

    `y` is sharded like `x` but for its last axis, and the state like the batch.
    """
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return _execute(choice, None, arguments)
    steps = tuple(jax.typeof(arguments.x).sharding.spec)[:-1]
    batch = () if arguments.x.ndim == 2 else steps[1:] if arguments.time_major else steps[:1]
    y, part = (jax.NamedSharding(mesh, spec) for spec in (jax.P(*steps), jax.P(None, *batch)))
    run = functools.partial(_execute, choice, tuple(jax.tree.leaves(batch)))
    shardings = y, (part,) * len(arguments.cell.states)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(
            arguments
        )


def _execute(choice: Choice, batch_axes: tuple[str, ...] | None, arguments: Arguments) -> Results:
    stack, sizes = _as_stack(arguments, batch_axes), arguments.sizes
    steps, batch = stack.x.shape[:2]
    if steps == 0 or batch == 0:
        y = jnp.zeros((steps, batch, sizes.directions * sizes.output), stack.dtype)
        state = stack.state
    elif arguments.key is None:
        y, state = choice.best.run_network(choice, stack)
    else:
        y, state = _run_with_dropout(choice, stack, arguments.dropout, arguments.key)
    y = y.astype(stack.dtype)
    state = tuple(new.astype(old.dtype) for new, old in zip(state, stack.state, strict=True))
    if arguments.x.ndim == 2:
        return y[:, 0], tuple(part[:, 0] for part in state)
    return (y if arguments.time_major else y.swapaxes(0, 1)), state


def _as_stack(given: Arguments, batch_axes: tuple[str, ...] | None) -> Stack:
    def time_major(array: jax.Array) -> jax.Array:
        if given.x.ndim == 2:
            return array[:, None]
        return array if given.time_major else array.swapaxes(0, 1)

    x, sizes = time_major(given.x), given.sizes
    steps, batch = x.shape[:2]
    if given.state is None:
        rows = sizes.layers * sizes.directions, batch
        state = tuple(jnp.zeros((*rows, n), given.dtype) for n in sizes.state_widths(given.cell))
    else:
        state = tuple(part[:, None] if given.x.ndim == 2 else part for part in given.state)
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
        reverse=given.reverse,
        batch_axes=batch_axes,
    )


def _clamp(lengths: jax.Array, steps: Dimension) -> jax.Array:
    # Wide types are bounded before the cast, or they would wrap; narrow ones cannot hold T.
    if lengths.dtype.itemsize >= 4:
        lengths = jnp.clip(lengths, 0, jnp.iinfo(jnp.int32).max)
    return jnp.clip(lengths.astype(jnp.int32), 0, jnp.asarray(steps, jnp.int32))


def _run_with_dropout(choice: Choice, stack: Stack, rate: float, key: jax.Array) -> Results:
    """Dropout stays outside the back ends, so that one key gives one mask on all of them."""
    y, states = stack.x, []
    for n, layer in enumerate(stack.layers):
        if n:
            draws = jax.random.uniform(jax.random.fold_in(key, n), y.shape, jnp.float32)
            y = jnp.where(draws >= rate, y / (1 - rate), 0)
        passes = slice(n * len(layer), (n + 1) * len(layer))
        state = tuple(part[passes] for part in stack.state)
        one_layer = dataclasses.replace(stack, layers=(layer,), x=y, state=state)
        y, state = choice.best.run_network(choice, one_layer)
        states.append(state)
    return y, tuple(jnp.concatenate(parts) for parts in zip(*states, strict=True))
