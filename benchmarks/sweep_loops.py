"""The kinds of loop in the sweep. Each can be built at any size, and estimates its own work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models import custom, standard
from benchmarks.models.building import (
    Model,
    Sampled,
    Size,
    batch_major,
    dense,
    dense_shapes,
    from_linen,
    from_step,
    matrix,
    normal,
    random_params,
)

_TOKENS = 32


class Kind(NamedTuple):
    """A loop of width H has about `matrices` shared H×H matrices.

    For each row, a step computes about `vectors` arrays of H numbers and `squares` arrays of H×H,
    and it takes `draws` random numbers.
    """

    build: Callable[[Size], Model]
    matrices: int
    vectors: int
    squares: int = 0
    draws: int = 0


def _tanh_rnn(size: Size) -> Model:
    def step(p: Any, states: Any, x: jax.Array) -> Any:
        return (jnp.tanh(dense(p["x"], x) + states[0] @ p["h"]),)

    shapes = {"x": dense_shapes(size.inputs, size.hidden), "h": (size.hidden, size.hidden)}
    return from_step(step, shapes, [size.hidden], size)


def _gru(size: Size) -> Model:
    return from_linen(nn.GRUCell(size.hidden), size)


def _gated(size: Size) -> Model:
    """An elementwise recurrence whose gate reads the state, as in the SRU."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        gate = jax.nn.sigmoid(x + p["peephole"] * states[0] + p["bias"])
        return (gate * states[0] + (1 - gate) * x,)

    shapes = {"peephole": (size.hidden,), "bias": (size.hidden,)}
    return from_step(step, shapes, [size.hidden], size._replace(inputs=size.hidden))


def _read_out(size: Size) -> Model:
    """A linear recurrence that reads two arrays as large as its state, and gives only a sum."""
    steps, batch, _, hidden = size

    def step(h: jax.Array, now: Any) -> Any:
        decay, drive, weights = now
        h = decay * h + drive
        return h, h @ weights

    def apply(_: None, x: Any) -> jax.Array:
        return lax.scan(step, jnp.zeros((batch, hidden), x[0].dtype), x)[1]

    decay, drive = normal(2, steps, batch, hidden)
    return Model(apply, None, (jax.nn.sigmoid(decay), drive, normal(steps, hidden)))


def _diffusion(size: Size) -> Model:
    """A stencil of a few cheap operations, which XLA does in one pass."""
    steps, batch, _, hidden = size

    def apply(rate: jax.Array, first: jax.Array) -> jax.Array:
        def step(h: jax.Array, _: None) -> Any:
            h += rate * (jnp.roll(h, 1, -1) + jnp.roll(h, -1, -1) - 2 * h)
            return h, h

        return lax.scan(step, first, length=steps)[1]

    return Model(apply, jnp.float32(0.1), normal(batch, hidden))


def _ensemble(size: Size) -> Model:
    """Each row is a network with weights of its own."""

    def member(weights: jax.Array, x: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, jnp.zeros_like(x[0]), x)[1]

    steps, batch, _, hidden = size
    return Model(jax.vmap(member), matrix(batch, hidden, hidden) / 2, normal(batch, steps, hidden))


def _matrix_state(size: Size) -> Model:
    """Linear attention with a decay."""
    steps, batch, _, hidden = size

    def step(state: jax.Array, now: Any) -> Any:
        q, k, v, decay = now
        state = jax.nn.sigmoid(decay)[:, None, None] * state + k[:, :, None] * v[:, None, :]
        return state, jnp.einsum("bk,bkv->bv", q, state)

    def apply(_: None, x: Any) -> jax.Array:
        return lax.scan(step, jnp.zeros((batch, hidden, hidden), x[0].dtype), x)[1]

    q, k, v = (normal(steps, batch, hidden, seed=seed) for seed in range(3))
    return Model(apply, None, (q, k, v, normal(steps, batch)))


def _sampler(size: Size) -> Model:
    """A tanh cell that reads the embedding of the token that it drew last."""
    steps, batch, _, hidden = size

    def apply(p: Any, h: jax.Array, key: Any) -> Sampled:
        def step(carry: Any, key: Any) -> Any:
            h = jnp.tanh(carry[0] @ p["h"] + p["embedding"][carry[1]])
            token = jax.random.categorical(key, h @ p["logits"])
            return (h, token), Sampled(h, token)

        first = h, jnp.zeros(batch, int)
        return batch_major(lax.scan(step, first, jax.random.split(key, steps))[1])

    shapes = {"h": (hidden, hidden), "embedding": (_TOKENS, hidden), "logits": (hidden, _TOKENS)}
    params = random_params(shapes, hidden)
    return Model(apply, params, normal(batch, hidden), (jax.random.key(0),), rows=batch)


KINDS = {
    "tanh": Kind(_tanh_rnn, matrices=1, vectors=3),
    "gru": Kind(_gru, matrices=3, vectors=8),
    "lstm": Kind(standard.plain_lstm, matrices=4, vectors=10),
    "custom": Kind(custom.linen_mgu, matrices=2, vectors=6),
    "gated": Kind(_gated, matrices=0, vectors=3),
    "read-out": Kind(_read_out, matrices=0, vectors=3),
    "diffusion": Kind(_diffusion, matrices=0, vectors=3),
    "ensemble": Kind(_ensemble, matrices=0, vectors=3, squares=1),
    "matrix": Kind(_matrix_state, matrices=0, vectors=4, squares=2),
    "sampling": Kind(_sampler, matrices=1, vectors=4, draws=_TOKENS),
}
