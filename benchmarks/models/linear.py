"""Recurrences that are linear in their state, with one decay for each of its elements."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid

import jaxrnn
from benchmarks.models.building import Model, Size, matrix, normal


def _compose(earlier: Any, later: Any) -> Any:
    """Composes two maps of the form `h -> a * h + b`."""
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def _with_either_scan(apply: Any, params: Any, x: jax.Array) -> Model:
    """`apply` takes an associative scan first: JAX's as published, and ours once edited."""
    published = functools.partial(apply, lax.associative_scan)
    return Model(published, params, x, edited=functools.partial(apply, jaxrnn.associative_scan))


def mingru(size: Size) -> Model:
    """The GRU of "Were RNNs All We Needed?", whose gate and candidate read only the input."""
    steps, batch, inputs, hidden = size

    def apply(scan: Any, p: Any, x: jax.Array) -> jax.Array:
        gate, candidate = sigmoid(x @ p["gate"]), x @ p["candidate"]
        return scan(_compose, (1 - gate, gate * candidate), axis=1)[1]

    params = {"gate": matrix(inputs, hidden), "candidate": matrix(inputs, hidden, seed=1)}
    return _with_either_scan(apply, params, normal(batch, steps, inputs))


def lru(size: Size) -> Model:
    """The linear recurrent unit: a complex diagonal state, for one sequence under `vmap`."""
    steps, batch, width, states = size

    def apply(scan: Any, p: Any, x: jax.Array) -> jax.Array:
        decay = jnp.exp(-jnp.exp(p["nu log"]) + 1j * jnp.exp(p["theta log"]))
        b = (p["b real"] + 1j * p["b imag"]) * jnp.exp(p["gamma log"])[:, None]
        c = p["c real"] + 1j * p["c imag"]

        def sequence(u: jax.Array) -> jax.Array:
            elements = jnp.repeat(decay[None], len(u), axis=0), jax.vmap(lambda u: b @ u)(u)
            _, h = scan(jax.vmap(_compose), elements)
            return jax.vmap(lambda h, u: (c @ h).real + p["d"] * u)(h, u)

        return jax.vmap(sequence)(x)

    rng = np.random.default_rng(0)
    radius, phase = rng.uniform(0.9, 0.999, states), rng.uniform(0.01, 2 * np.pi, states)
    params = {
        "nu log": jnp.asarray(np.log(-np.log(radius)), "float32"),
        "theta log": jnp.asarray(np.log(phase), "float32"),
        "gamma log": jnp.asarray(np.log(1 - radius**2) / 2, "float32"),
        "d": normal(width),
    }
    for seed, part in enumerate(("real", "imag")):
        params[f"b {part}"] = matrix(width, states, seed=seed).T
        params[f"c {part}"] = matrix(states, width, seed=seed + 2).T
    return _with_either_scan(apply, params, normal(batch, steps, width))


def rg_lru(size: Size) -> Model:
    """Griffin's real-gated unit: gates by blocks, and a scan that resets at each document."""
    steps, batch, _, width = size
    heads = 8

    def gate(layer: Any, x: jax.Array) -> jax.Array:
        blocks = jnp.einsum("bthi,hij->bthj", x.reshape(batch, steps, heads, -1), layer["kernel"])
        return sigmoid(blocks.reshape(x.shape) + layer["bias"])

    def apply(p: Any, x: jax.Array, starts: jax.Array) -> jax.Array:
        log_a = -8 * gate(p["recurrence"], x) * jax.nn.softplus(p["a"])
        scale = jnp.where(starts[..., None], 1, jnp.sqrt(1 - jnp.exp(2 * log_a)))
        a, b = jnp.exp(log_a) * ~starts[..., None], x * gate(p["input"], x) * scale

        def step(h: jax.Array, now: Any) -> Any:
            h = now[0] * h + now[1]
            return h, h

        first = jnp.zeros((batch, width), x.dtype)
        return lax.scan(step, first, (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)

    block = width // heads
    params: dict[str, Any] = {
        name: {"kernel": matrix(heads, block, block, seed=n), "bias": normal(width, seed=n) / 10}
        for n, name in enumerate(("recurrence", "input"))
    }
    params["a"] = normal(width, seed=2) / 2 - 4
    return Model(apply, params, normal(batch, steps, width), (normal(batch, steps) > 2.5,))


def mamba_arguments(size: Size) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Returns `log(-A)`, and `u`, `Δ`, `B` and `C`, for `inputs` channels of `hidden` states."""
    steps, batch, channels, states = size
    u, delta = normal(2, batch, steps, channels)
    return normal(channels, states), (u, delta - 4, *normal(2, batch, steps, states, seed=1))


def mamba_scan(size: Size) -> Model:
    """Mamba-130m's selective scan in its reference form, which discretises ahead of the loop."""

    @jax.checkpoint
    def sequence(a_log: jax.Array, x: Any) -> jax.Array:
        u, delta, b, c = x
        delta = jax.nn.softplus(delta)
        delta_a = jnp.exp(jnp.einsum("ld,dn->ldn", delta, -jnp.exp(a_log)))
        delta_b_u = jnp.einsum("ld,ln,ld->ldn", delta, b, u)

        def step(h: jax.Array, now: Any) -> Any:
            decay, drive, c = now
            h = decay * h + drive
            return h, jnp.einsum("dn,n->d", h, c)

        return lax.scan(step, jnp.zeros_like(a_log), (delta_a, delta_b_u, c))[1]

    return Model(jax.vmap(sequence, (None, 0)), *mamba_arguments(size))


# Each has the size at which its own community runs it.
MODELS = {
    mingru: Size(512, 16, 256, 256),
    lru: Size(1024, 8, 128, 256),
    rg_lru: Size(512, 8, 512, 512),
    mamba_scan: Size(256, 2, 1536, 16),
}
