"""Loops in which each row has a matrix of its own, as its state or as a memory that it reads."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.models.building import Model, Size, normal, random_params
from benchmarks.models.linear import mamba_arguments

_HEADS = 4


def mamba_step(size: Size) -> Model:
    """Mamba-130m's selective scan, with the discretisation inside the step."""

    def sequence(a_log: jax.Array, x: Any) -> jax.Array:
        u, delta, b, c = x
        a = -jnp.exp(a_log)

        def step(h: jax.Array, now: Any) -> Any:
            u, delta, b, c = now
            h = jnp.exp(delta[:, None] * a) * h + jnp.outer(delta * u, b)
            return h, h @ c

        return lax.scan(step, jnp.zeros_like(a), (u, jax.nn.softplus(delta), b, c))[1]

    return Model(jax.vmap(sequence, (None, 0)), *mamba_arguments(size))


def mlstm(size: Size) -> Model:
    """xLSTM's matrix cell in its recurrent form, with four heads and a stabiliser `m`."""
    steps, batch, _, width = size

    def step(state: Any, now: Any) -> Any:
        c, n, m = state
        q, k, v, input_gate, forget_gate = now
        kept = jax.nn.log_sigmoid(forget_gate) + m
        m = jnp.maximum(kept, input_gate)
        f, i = jnp.exp(kept - m), jnp.exp(input_gate - m)
        c = f[..., None] * c + i[..., None] * (k[..., :, None] @ v[..., None, :])
        n = f * n + i * k
        q = q * width**-0.5
        normaliser = jnp.maximum(jnp.abs((q * n).sum(-1, keepdims=True)), jnp.exp(-m))
        return (c, n, m), (q[..., None, :] @ c).squeeze(-2) / (normaliser + 1e-6)

    def apply(_: None, x: Any) -> jax.Array:
        shapes = (width, width), (width,), (1,)
        first = tuple(jnp.zeros((batch, _HEADS, *shape), x[0].dtype) for shape in shapes)
        return lax.scan(step, first, x)[1]

    input_gate, forget_gate = normal(2, steps, batch, _HEADS, 1)
    x = *normal(3, steps, batch, _HEADS, width), input_gate, forget_gate + 3
    return Model(apply, None, x)


def deltanet(size: Size) -> Model:
    """The delta rule in its recurrent form, for one head under a `vmap` over heads and batch."""
    steps, batch, _, width = size

    def step(memory: jax.Array, now: Any) -> Any:
        q, k, v, beta = now
        memory = memory + jnp.outer(k, beta * (v - k @ memory))
        return memory, q @ memory

    def head(x: Any) -> jax.Array:
        q, k, v, beta = x
        q, k = (a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (q, k))
        empty = jnp.zeros((width, width), v.dtype)
        return lax.scan(step, empty, (q * width**-0.5, k, v, jax.nn.sigmoid(beta)))[1]

    x = *normal(3, batch, _HEADS, steps, width), normal(batch, _HEADS, steps)
    return Model(lambda _, x: jax.vmap(jax.vmap(head))(x), None, x)


def attention_decoder(size: Size) -> Model:
    """Bahdanau's decoder in Flax: a GRU that attends to as many encoder states as it has steps."""
    steps, batch, inputs, hidden = size

    class Step(nn.Module):
        @nn.compact
        def __call__(self, h: jax.Array, x: jax.Array, keys: jax.Array, memory: jax.Array) -> Any:
            query = nn.Dense(hidden)(h)
            scores = nn.Dense(1, use_bias=False)(nn.tanh(query[:, None] + keys)).squeeze(-1)
            context = jnp.einsum("bs,bsd->bd", nn.softmax(scores), memory)
            return nn.GRUCell(hidden)(h, jnp.concatenate([x, context], -1))

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> jax.Array:
            targets, memory = x
            unrolled = nn.scan(
                Step,
                variable_broadcast="params",
                split_rngs={"params": False},
                in_axes=(0, nn.broadcast, nn.broadcast),
            )
            return unrolled()(memory[:, -1], targets, nn.Dense(hidden)(memory), memory)[1]

    x = normal(steps, batch, inputs), normal(batch, steps, hidden, seed=1)
    shapes = jax.eval_shape(Decoder().init, jax.random.key(0), x)
    return Model(Decoder().apply, random_params(shapes, hidden), x)


# Each has the size at which its own community runs it.
MODELS = {
    mamba_step: Size(256, 2, 1536, 16),
    mlstm: Size(256, 2, 64, 64),
    deltanet: Size(256, 2, 64, 64),
    attention_decoder: Size(30, 32, 256, 256),
}
