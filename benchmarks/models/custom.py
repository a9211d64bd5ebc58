"""Cells that are neither a standard LSTM nor a standard GRU."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from benchmarks.models.building import (
    Model,
    Size,
    dense,
    dense_shapes,
    from_haiku,
    from_linen,
    from_step,
    norm,
    norm_shapes,
)


def layer_norm_lstm(size: Size) -> Model:
    """With the three norms of PyTorch's `LayerNormLSTMCell` benchmark."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        h, c = states
        gates = norm(p["x norm"], x @ p["x"]) + norm(p["h norm"], h @ p["h"])
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        c = norm(p["c norm"], sigmoid(f) * c + sigmoid(i) * jnp.tanh(g))
        return sigmoid(o) * jnp.tanh(c), c

    _, _, inputs, hidden = size
    shapes = {
        "x": (inputs, 4 * hidden),
        "h": (hidden, 4 * hidden),
        "x norm": norm_shapes(4 * hidden),
        "h norm": norm_shapes(4 * hidden),
        "c norm": norm_shapes(hidden),
    }
    return from_step(step, shapes, [hidden] * 2, size)


def slstm(size: Size) -> Model:
    """xLSTM's scalar cell: exponential gates with a stabiliser `m`, and four heads."""
    _, _, inputs, hidden = size
    heads = int(np.gcd(hidden, 4))

    def step(p: Any, states: Any, from_x: jax.Array) -> Any:
        h, c, n, m = states
        from_h = jnp.einsum("bnd,ndge->bgne", h.reshape(len(h), heads, -1), p["h"])
        i, f, z, o = jnp.split(from_x + from_h.reshape(len(h), -1), 4, axis=-1)
        kept = m + jax.nn.log_sigmoid(f)
        m = jnp.where(n == 0, i, jnp.maximum(i, kept))
        i, f = jnp.exp(i - m), jnp.exp(kept - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        return sigmoid(o) * c / n, c, n, m

    width = hidden // heads
    shapes = {"x": dense_shapes(inputs, 4 * hidden), "h": (heads, width, 4, width)}
    return from_step(step, shapes, [hidden] * 4, size, lambda p, x: dense(p["x"], x))


def ligru(size: Size) -> Model:
    """SpeechBrain's light GRU: no reset gate, a ReLU, and a batch norm ahead of the loop."""

    def step(p: Any, states: Any, from_x: jax.Array) -> Any:
        (h,) = states
        candidate, z = jnp.split(from_x + h @ p["h"], 2, axis=-1)
        z = sigmoid(z)
        return (z * h + (1 - z) * jax.nn.relu(candidate),)

    _, _, inputs, hidden = size
    shapes = {"x": (inputs, 2 * hidden), "h": (hidden, 2 * hidden), "n": norm_shapes(2 * hidden)}
    return from_step(step, shapes, [hidden], size, lambda p, x: norm(p["n"], x @ p["x"], (0, 1)))


def projected_lstm(size: Size) -> Model:
    """The LSTMP of speech recognition: peepholes, and an output projected to half its width."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        h, c = states
        i, g, f, o = jnp.split(dense(p["gates"], jnp.concatenate([x, h], -1)), 4, axis=-1)
        c = sigmoid(f + p["peep f"] * c) * c + sigmoid(i + p["peep i"] * c) * jnp.tanh(g)
        return (sigmoid(o + p["peep o"] * c) * jnp.tanh(c)) @ p["projection"], c

    _, _, inputs, hidden = size
    outputs = (hidden + 1) // 2
    shapes = {"gates": dense_shapes(inputs + outputs, 4 * hidden), "projection": (hidden, outputs)}
    peepholes = {f"peep {gate}": (hidden,) for gate in "ifo"}
    return from_step(step, shapes | peepholes, [outputs, hidden], size)


def haiku_gru(size: Size) -> Model:
    """It resets the state before the product, so a step has two products in a row."""
    return from_haiku("GRU", size)


def linen_mgu(size: Size) -> Model:
    return from_linen(nn.MGUCell(size.hidden), size)


def dreamer_gru(size: Size) -> Model:
    """DreamerV3's: one normed product of the state and the input, and a bias towards keeping."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        (h,) = states
        gates = norm(p["norm"], jnp.concatenate([h, x], -1) @ p["kernel"])
        reset, candidate, update = jnp.split(gates, 3, axis=-1)
        update = sigmoid(update - 1)
        return (update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h,)

    _, _, inputs, hidden = size
    shapes = {"kernel": (hidden + inputs, 3 * hidden), "norm": norm_shapes(3 * hidden)}
    return from_step(step, shapes, [hidden], size)


def leaky_rnn(size: Size) -> Model:
    """The rate network of neuroscience: Euler steps of `τ v' = -v + tanh(v) J + x W + b`."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        (v,) = states
        return (v + 0.1 * (-v + jnp.tanh(v) @ p["h"] + dense(p["x"], x)),)

    _, _, inputs, hidden = size
    shapes = {"x": dense_shapes(inputs, hidden), "h": (hidden, hidden)}
    return from_step(step, shapes, [hidden], size)


def cfc(size: Size) -> Model:
    """The closed-form continuous-time cell of `ncps`, with its defaults and evenly spaced steps."""

    def step(p: Any, states: Any, x: jax.Array) -> Any:
        z = 1.7159 * jnp.tanh(0.666 * dense(p["backbone"], jnp.concatenate([x, *states], -1)))
        blend = sigmoid(dense(p["rate"], z) + dense(p["offset"], z))
        early, late = jnp.tanh(dense(p["early"], z)), jnp.tanh(dense(p["late"], z))
        return (early * (1 - blend) + blend * late,)

    _, _, inputs, hidden = size
    heads = {name: dense_shapes(128, hidden) for name in ("early", "late", "rate", "offset")}
    return from_step(step, heads | {"backbone": dense_shapes(inputs + hidden, 128)}, [hidden], size)


MODELS = (
    layer_norm_lstm,
    slstm,
    ligru,
    projected_lstm,
    haiku_gru,
    linen_mgu,
    dreamer_gru,
    leaky_rnn,
    cfc,
)
