"""Loops that draw random numbers, or make discrete choices, at every step."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid

from benchmarks.models.building import (
    Model,
    Sampled,
    Size,
    batch_major,
    matrix,
    normal,
    random_params,
)


def dreamer_rssm(size: Size) -> Model:
    """DreamerV3's world model at its smallest size, as it observes a batch of episodes.

    A block-diagonal GRU carries the deterministic state. The stochastic state is 32 categorical
    draws of 4 classes, with straight-through gradients.
    """
    steps, batch, width, deter = size
    blocks, variables, classes, actions = 8, 32, 4, 6

    def activate(layer: Any, x: jax.Array) -> jax.Array:
        x = x + layer["bias"]
        x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-4)
        return jax.nn.silu(x * layer["scale"])

    def hidden(layer: Any, x: jax.Array) -> jax.Array:
        return activate(layer, x @ layer["kernel"])

    def grouped(x: jax.Array) -> jax.Array:
        return x.reshape(batch, blocks, -1)

    def core(p: Any, h: jax.Array, z: jax.Array, action: jax.Array) -> jax.Array:
        parts = [hidden(p["deter"], h), hidden(p["stoch"], z), hidden(p["action"], action)]
        x = jnp.concatenate(parts, -1)[:, None].repeat(blocks, 1)
        x = jnp.einsum("bki,kio->bko", jnp.concatenate([grouped(h), x], -1), p["mix"]["kernel"])
        x = jnp.einsum("bki,kio->bko", grouped(activate(p["mix"], x.reshape(h.shape))), p["gru"])
        reset, candidate, update = (gate.reshape(h.shape) for gate in jnp.split(x, 3, -1))
        update = sigmoid(update - 1)
        return update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h

    def apply(p: Any, tokens: jax.Array, moves: jax.Array, firsts: jax.Array, key: Any) -> Sampled:
        def observe(carry: Any, now: Any) -> Any:
            token, action, is_first, key = now
            h, z = (jnp.where(is_first[:, None], 0, state) for state in carry)
            h = core(p, h, z, action)
            logits = hidden(p["observe"], jnp.concatenate([h, token], -1)) @ p["logits"]
            logits = logits.reshape(batch, variables, classes)
            probs = 0.99 * jax.nn.softmax(logits) + 0.01 / classes
            index = jax.random.categorical(key, jnp.log(probs))
            z = jax.nn.one_hot(index, classes, dtype=h.dtype) + (probs - lax.stop_gradient(probs))
            z = z.reshape(batch, -1)
            return (h, z), (h, z, logits)

        first = tuple(jnp.zeros((batch, n), tokens.dtype) for n in (deter, variables * classes))
        inputs = *batch_major((tokens, moves, firsts)), jax.random.split(key, steps)
        h, z, logits = batch_major(lax.scan(observe, first, inputs)[1])
        return Sampled((h, z, logits), z > 0.5)

    def layer(*shape: int, outputs: int = width) -> dict[str, jax.Array]:
        bias, scale = normal(2, outputs, seed=shape[-2]) / 10
        return {"kernel": matrix(*shape), "bias": bias, "scale": 1 + scale}

    block = deter // blocks
    params = {
        "deter": layer(deter, width),
        "stoch": layer(variables * classes, width),
        "action": layer(actions, width),
        "mix": layer(blocks, block + 3 * width, block, outputs=deter),
        "gru": matrix(blocks, block, 3 * block),
        "observe": layer(deter + width, width),
        "logits": matrix(width, variables * classes),
    }
    data = normal(batch, steps, actions), normal(batch, steps) > 2.5, jax.random.key(0)
    return Model(apply, params, normal(batch, steps, width), data, rows=batch)


@jax.custom_gradient
def _spike(excess: jax.Array) -> Any:
    """The Heaviside step, with a triangle as its surrogate gradient."""
    fired = jnp.where(excess > 0, 1, 0).astype(excess.dtype)
    return fired, lambda cotangent: cotangent * jnp.maximum(0, 1 - 2 * jnp.abs(excess))


def spiking_lif(size: Size) -> Model:
    """Spyx's network for spoken digits: two leaky integrate-and-fire layers and a leaky readout."""
    steps, batch, channels, hidden = size
    widths = hidden, hidden, 20

    def apply(layers: Any, _: None, events: jax.Array) -> Sampled:
        def step(voltages: Any, x: jax.Array) -> Any:
            after, spikes = [], []
            for layer, voltage in zip(layers, voltages, strict=True):
                charged = jnp.clip(layer["beta"], 0, 1) * voltage + x @ layer["kernel"]
                if layer is not layers[-1]:
                    x = _spike(voltage - 1)
                    charged -= x
                    spikes.append(x)
                after.append(charged)
            return after, (after[-1], spikes)

        rest = [jnp.zeros((batch, width), events.dtype) for width in widths]
        trace, spikes = batch_major(lax.scan(step, rest, batch_major(events))[1])
        return Sampled((trace, spikes), spikes)

    layers = [  # at a gain of one, the second layer would hardly ever fire
        {"kernel": 2 * matrix(inputs, width, seed=n), "beta": 0.7 + normal(width, seed=n) / 20}
        for n, (inputs, width) in enumerate(zip((channels, hidden, hidden), widths, strict=True))
    ]
    events = np.random.default_rng(0).random((batch, steps, channels)) < 0.16
    return Model(apply, layers, None, (jnp.asarray(events, "float32"),), rows=batch)


def char_decoder(size: Size) -> Model:
    """A Flax LSTM that writes text: each character that it samples is its next input.

    It returns each sample's log-probability, which is what a policy gradient trains.
    """
    steps, batch, embedding, hidden = size
    characters = 65

    class Decoder(nn.Module):
        @nn.compact
        def __call__(self, carry: Any, _: None) -> Any:
            state, token, key = carry
            key, subkey = jax.random.split(key)
            state, y = nn.OptimizedLSTMCell(hidden)(state, nn.Embed(characters, embedding)(token))
            logits = nn.Dense(characters)(y)
            token = jax.random.categorical(subkey, logits / 0.8)
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], -1)
            return (state, token, key), Sampled(chosen[:, 0], token)

    decoder = nn.scan(
        Decoder, variable_broadcast="params", split_rngs={"params": False}, out_axes=1, length=steps
    )()

    def apply(params: Any, state: Any, token: jax.Array, key: Any) -> Any:
        return decoder.apply(params, (state, token, key), None)[1]

    state = tuple(normal(2, batch, hidden) / 2)
    data = jnp.arange(batch) % characters, jax.random.key(0)
    shapes = jax.eval_shape(decoder.init, jax.random.key(0), (state, *data), None)
    return Model(apply, random_params(shapes, hidden), state, data, rows=batch)


def noisy_rnn(size: Size) -> Model:
    """A small rate network of neuroscience, with private noise, for one trial under `vmap`."""
    steps, batch, inputs, hidden = size

    def trial(p: Any, stimulus: jax.Array, key: Any) -> jax.Array:
        def step(carry: Any, u: jax.Array) -> Any:
            v, key = carry
            key, subkey = jax.random.split(key)
            noise = 0.05 * jax.random.normal(subkey, v.shape, v.dtype)
            v = v + 0.2 * (-v + jnp.tanh(v) @ p["recurrent"] + u @ p["input"] + p["bias"]) + noise
            return (v, key), jnp.tanh(v) @ p["readout"]

        return lax.scan(step, (jnp.zeros(hidden, stimulus.dtype), key), stimulus)[1]

    params = {
        "recurrent": 0.8 * matrix(hidden, hidden),
        "input": matrix(inputs, hidden),
        "bias": normal(hidden) / 10,
        "readout": matrix(hidden, 2),
    }
    keys = jax.random.split(jax.random.key(0), batch)
    return Model(jax.vmap(trial, (None, 0, 0)), params, normal(batch, steps, inputs), (keys,))


def bandit_agent(size: Size) -> Model:
    """The tiny GRU of cognitive science, which plays a bandit with `size.inputs` arms."""
    steps, batch, arms, hidden = size
    cell = nn.GRUCell(hidden)

    def apply(p: Any, h: jax.Array, odds: jax.Array, key: Any) -> Sampled:
        def play(h: jax.Array, key: Any) -> Any:
            for_choice, for_reward = jax.random.split(key)
            logits = h @ p["policy"]
            arm = jax.random.categorical(for_choice, logits)
            reward = jax.random.bernoulli(for_reward, odds[jnp.arange(batch), arm])
            seen = jax.nn.one_hot(arm, arms, dtype=h.dtype), reward[:, None].astype(h.dtype)
            return cell.apply(p["cell"], h, jnp.concatenate(seen, -1))[0], Sampled(logits, arm)

        return batch_major(lax.scan(play, h, jax.random.split(key, steps))[1])

    h = normal(batch, hidden) / 2
    shapes = jax.eval_shape(cell.init, jax.random.key(0), h, normal(batch, arms + 1))
    params = random_params({"cell": shapes, "policy": (hidden, arms)}, hidden)
    return Model(apply, params, h, (sigmoid(normal(batch, arms)), jax.random.key(0)), rows=batch)


# Each has the size at which its own community runs it.
MODELS = {
    dreamer_rssm: Size(64, 16, 64, 512),
    spiking_lif: Size(128, 256, 128, 64),
    char_decoder: Size(128, 16, 64, 256),
    noisy_rnn: Size(300, 64, 3, 16),
    bandit_agent: Size(200, 128, 2, 4),
}
