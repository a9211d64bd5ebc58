"""An LSTM or a GRU, as each library spells it."""

import functools
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid

from benchmarks.contenders import Unable
from benchmarks.models.building import (
    Model,
    Size,
    dense,
    dense_shapes,
    draw,
    from_haiku,
    from_init,
    from_linen,
    from_step,
)


def linen_lstm(size: Size) -> Model:
    return from_linen(nn.OptimizedLSTMCell(size.hidden), size)


def nnx_gru(size: Size) -> Model:
    from flax import nnx

    def build() -> nnx.RNN:
        return nnx.RNN(nnx.GRUCell(size.inputs, size.hidden, rngs=nnx.Rngs(0)), rngs=False)

    graph, shapes = nnx.split(nnx.eval_shape(build))

    def apply(params: Any, x: jax.Array) -> Any:
        first = jnp.zeros((len(x), size.hidden), x.dtype)
        return nnx.merge(graph, params, copy=True)(x, initial_carry=first)

    return draw(apply, shapes, size, time_major=False)


def resetting_gru(size: Size) -> Model:
    """The policy of PureJaxRL and JaxMARL: `nn.scan`, with the state cleared between episodes."""

    class Policy(nn.Module):
        @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
        @nn.compact
        def __call__(self, h: jax.Array, inputs: Any) -> Any:
            x, done = inputs
            return nn.GRUCell(size.hidden)(jnp.where(done[:, None], jnp.zeros_like(h), h), x)

    dones = np.random.default_rng(1).random((size.steps, size.batch)) < 0.1

    def call(method: Any, first_argument: Any, x: jax.Array) -> Any:
        return method(first_argument, jnp.zeros((size.batch, size.hidden), x.dtype), (x, dones))

    def apply(params: Any, x: jax.Array) -> jax.Array:
        return call(Policy().apply, params, x)[1]

    return from_init(functools.partial(call, Policy().init), apply, size, time_major=True)


def haiku_lstm(size: Size) -> Model:
    return from_haiku("LSTM", size)


def keras_lstm(size: Size) -> Model:
    """With a mask over the padding of rows that are at least half full."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    if keras.backend.backend() != "jax":
        raise Unable(f"Keras runs on {keras.backend.backend()} in this process")
    layer = keras.layers.LSTM(size.hidden, return_sequences=True)
    layer.build((size.batch, size.steps, size.inputs))
    seeds = [variable.value for variable in layer.non_trainable_variables]
    lengths = np.random.default_rng(1).integers(size.steps // 2, size.steps + 1, size.batch)
    mask = np.arange(size.steps) < lengths[:, None]

    def apply(params: Any, x: jax.Array) -> jax.Array:
        return layer.stateless_call(params, seeds, x, mask=mask)[0]

    return draw(apply, [v.value for v in layer.trainable_variables], size, time_major=False)


def equinox_gru(size: Size) -> Model:
    """A loop over one example, under `vmap`."""
    import equinox as eqx

    def one_example(cell: Any, x: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(size.hidden, x.dtype), x)[1]

    cell = eqx.filter_eval_shape(eqx.nn.GRUCell, size.inputs, size.hidden, key=jax.random.key(0))
    return draw(jax.vmap(one_example, (None, 0)), cell, size, time_major=False)


def plain_lstm(size: Size) -> Model:
    def step(p: Any, states: Any, x: jax.Array) -> Any:
        h, c = states
        i, f, g, o = jnp.split(dense(p["x"], x) + h @ p["h"], 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c

    _, _, inputs, hidden = size
    shapes = {"x": dense_shapes(inputs, 4 * hidden), "h": (hidden, 4 * hidden)}
    return from_step(step, shapes, [hidden] * 2, size)


MODELS = (linen_lstm, nnx_gru, resetting_gru, haiku_lstm, keras_lstm, equinox_gru, plain_lstm)
