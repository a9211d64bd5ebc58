"""Loops that only the general kernel runs, and a check of any function against itself unfused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from cases import assert_close, score
from checks import custom_calls

import jaxrnn

KERNEL = "jaxrnn_loop_v2"


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32") / 2


def arguments(steps=6, batch=3, inputs=4, hidden=5, dtype="float32"):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return (rng.normal(size=shape) / (shape[0] ** 0.5 if len(shape) == 2 else 2)).astype(dtype)

    shapes = {"w": (inputs + hidden, 2 * hidden), "gain": (1, 2 * hidden), "v": (hidden, hidden)}
    return (
        {k: draw(*shape) for k, shape in shapes.items()},
        draw(batch, hidden),
        draw(steps, batch, inputs),
    )


def step(p, h, x, xp=jnp):
    """A normed cell with two products in a row."""
    z = xp.concatenate([x, h], -1) @ p["w"]
    z = z * p["gain"] / xp.sqrt(xp.mean(z * z, -1, keepdims=True) + 1)
    keep, candidate = 1 / (1 + xp.exp(-z[..., : h.shape[-1]])), z[..., h.shape[-1] :]
    return keep * h + (1 - keep) * xp.tanh(candidate @ p["v"])


def model(p, first, x, scan=jax.lax.scan):
    return scan(lambda h, x: (step(p, h, x),) * 2, first, x)


def by_hand(p, h, x, xp=np):
    every = [h := step(p, h, now, xp) for now in x]
    return h, xp.stack(every)


def gradient(function):
    return lambda *args: jax.grad(lambda args: score(function(*args)))(args)


def with_gradient(function):
    return lambda *args: (function(*args), gradient(function)(*args))


def check(function, *args, transform=with_gradient, tolerance=2e-5):
    """Returns the number of calls of the general kernel, and whether XLA still has a loop."""
    lowered = jax.jit(transform(jaxrnn.fuse(function))).lower(*args)
    got, want = lowered.compile()(*args), jax.jit(transform(function))(*args)
    assert [a.dtype for a in jax.tree.leaves(got)] == [a.dtype for a in jax.tree.leaves(want)]
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, tolerance)
    text = lowered.as_text()
    return custom_calls(text).count(KERNEL), "stablehlo.while" in text


def sampler_arguments(steps=9, batch=6, hidden=11, tokens=7):
    weights = {
        "u": noise(hidden, hidden),
        "table": noise(tokens, hidden),
        "out": noise(hidden, tokens),
    }
    return weights, noise(batch, hidden), noise(steps, batch, hidden)


def sampler_step(p, carry, x, xp=jnp):
    """A greedy decoder, which takes integers, a lookup and an `argmax`."""
    h, token = carry
    h = xp.sin(h @ p["u"] + p["table"][token] + x)
    best = jnp.argmax(h @ p["out"], -1) if xp is jnp else np.argmax(plain_numbers(h @ p["out"]), -1)
    return (h, (3 * token + best.astype("int32")) % len(p["table"])), h


def sampler(p, h, x, scan=jax.lax.scan):
    p = jax.tree.map(jnp.asarray, p)
    return scan(functools.partial(sampler_step, p), (h, np.zeros(len(h), "int32")), x)[1]


def sampler_by_hand(p, h, x, xp=np):
    carry = h, np.zeros(len(h), "int32")
    return xp.stack([(carry := sampler_step(p, carry, now, xp)[0])[0] for now in x])


def plain_numbers(array):
    """Returns an array without the boxes in which autograd has wrapped it."""
    return plain_numbers(array._value) if hasattr(array, "_value") else array


def selective_arguments(steps=4, channels=1200, states=4):
    return (
        noise(channels, states),
        noise(steps, channels),
        noise(steps, states),
        noise(steps, states, seed=1),
    )


def selective_step(rates, h, now, xp=jnp):
    """A step like Mamba's, whose state is cut into tiles with its channels in the vector lanes."""
    u, b, c = now
    h = xp.exp(-((u[:, None] * rates) ** 2)) * h + u[:, None] * b[None]
    return h, h @ c


def selective(rates, *inputs, scan=jax.lax.scan):
    return scan(functools.partial(selective_step, rates), rates, inputs)[1]


def selective_by_hand(rates, *inputs, xp=np):
    h, outputs = rates, []
    for now in zip(*inputs, strict=True):
        h, y = selective_step(rates, h, now, xp)
        outputs.append(y)
    return xp.stack(outputs)
