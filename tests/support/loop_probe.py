"""Runs the general kernel in a process of its own: the instruction set is chosen once."""

import functools
import os
import pickle
import sys

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax import lax

import jaxrnn

# T, B, I, H and type. They reach several chunks, and each way of sharing the work among threads.
SIZES = [(150, 1, 9, 70, "float32"), (21, 19, 5, 33, "float64"), (5, 3, 7, 260, "float32")]
MODELS = [
    *((loops.model, loops.by_hand, loops.arguments(*sizes)) for sizes in SIZES),
    (loops.sampler, loops.sampler_by_hand, loops.sampler_arguments()),
    (loops.selective, loops.selective_by_hand, loops.selective_arguments(40, 2400)),
    (loops.selective, loops.selective_by_hand, loops.selective_arguments(5, 333, 17)),
]
FUNCTIONS = {
    **{
        f.__name__: f for f in (lax.exp, lax.expm1, lax.log, lax.log1p, lax.erf, lax.erfc, lax.tanh)
    },
    **{f.__name__: f for f in (lax.sqrt, lax.rsqrt, lax.sign, lax.floor, lax.ceil, jnp.round)},
    "sin": lax.sin,
    "cos": lax.cos,
    "power": lambda x: x ** x.dtype.type(np.float32(0.3)),
    "power of two and a half": lambda x: 2.5**x,
    "logistic": lax.logistic,
    "max": lambda x: jnp.maximum(x, 1) + jnp.minimum(1, x),
    "largest": lambda x: x.reshape(-1, 2, 37).max(-1).repeat(37, -1),
    "finite": lambda x: jnp.isfinite(x).astype(x.dtype),
    "bfloat16": lambda x: lax.reduce_precision(x.astype("float32"), 8, 7).astype(x.dtype),
    "float16": lambda x: x.astype("float32").astype("float16").astype(x.dtype),
}
_SIZES = [
    np.geomspace(1e-30, 1e30, 400),
    np.linspace(0, 9, 215),
    # Here a sine or a cosine cancels.
    np.pi / 2 * np.round([*np.arange(1, 38), *np.geomspace(500, 1e6, 37)]),
    np.linspace(60, 110, 45),
    [65519, 65520, 88.7, 0.99, np.inf],
]
POINTS = np.concatenate([*_SIZES, *(-np.array(part) for part in _SIZES), [np.nan, 3]]).reshape(
    2, -1, 74
)


def elementwise(x):
    """Each function of each step's input, in a loop that has a recurrence too."""

    def body(h, x):
        results = {name: f(x + h[:, :1] * 0) for name, f in FUNCTIONS.items()}
        return jnp.sin(h @ jnp.ones((2, 2), x.dtype)), results

    return lax.scan(body, jnp.ones((x.shape[1], 2), x.dtype), x)[1]


def on_the_kernel(function, *args):
    lowered = jax.jit(function).lower(*args)
    assert "stablehlo.while" not in lowered.as_text() and loops.KERNEL in lowered.as_text()
    return jax.tree.map(np.asarray, lowered.compile()(*args))


if __name__ == "__main__":
    if sys.argv[1:] == ["one processor"]:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    jax.config.update("jax_enable_x64", True)

    def training(model, *args):
        results, pull_back = jax.vjp(jaxrnn.fuse(model), *args)
        return results, pull_back(results)

    trained = [
        on_the_kernel(functools.partial(training, model), *args) for model, _, args in MODELS
    ]
    applied = {
        t: on_the_kernel(jaxrnn.fuse(elementwise), POINTS.astype(t)) for t in ("float32", "float64")
    }
    pickle.dump((trained, applied), sys.stdout.buffer)
