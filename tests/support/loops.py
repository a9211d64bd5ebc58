"""A cell that only the general kernel runs, and a check of any function against itself unfused."""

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
