"""The activations in plain JAX, which XLA fuses with their neighbours."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import widened_type
from jaxrnn._core.cell import sigmoid_slope, tanh_slope


class ActivationSpec(NamedTuple):
    """Names an activation, with its parameter if it has one."""

    name: str
    coefficient: float = 0.0  # an ELU's alpha, or a clipped ReLU's ceiling


# Each of these maps `(x, coefficient)` to `y`.
VALUES: dict[str, Callable[..., jax.Array]] = {
    "relu": lambda x, _: jnp.maximum(x, 0),
    "sigmoid": lambda x, _: jax.nn.sigmoid(x),
    "tanh": lambda x, _: jnp.tanh(x),
    "elu": lambda x, alpha: jnp.where(x > 0, x, alpha * jnp.expm1(x)),
    "clipped_relu": lambda x, ceiling: jnp.clip(x, 0, ceiling),
}
# Each of these maps `(x, y, dy, coefficient)` to `dx`.
_GRADIENTS: dict[str, Callable[..., jax.Array]] = {
    "relu": lambda x, y, dy, _: jnp.where(x > 0, dy, 0),
    "sigmoid": lambda x, y, dy, _: dy * sigmoid_slope(y),
    "tanh": lambda x, y, dy, _: dy * tanh_slope(y),
    "elu": lambda x, y, dy, alpha: dy * jnp.where(x > 0, 1, y + alpha),
    "clipped_relu": lambda x, y, dy, ceiling: jnp.where((x > 0) & (x < ceiling), dy, 0),
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def forward(function: ActivationSpec, x: jax.Array) -> jax.Array:
    """Returns the activation of `x`. A 16-bit type is computed in float32."""
    wide = x.astype(widened_type(x.dtype))
    return VALUES[function.name](wide, function.coefficient).astype(x.dtype)


@forward.defjvp
def _forward_jvp(
    function: ActivationSpec, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y = forward(function, *primals)
    return y, backward(function, *primals, y, *tangents)


def backward(
    function: ActivationSpec,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    accumulate: jax.Array | None = None,
) -> jax.Array:
    """Returns `dy * f'(x)`, plus `accumulate` if there is one. `y` must be `f(x)`."""
    wide = widened_type(x.dtype)
    dx = _GRADIENTS[function.name](*(a.astype(wide) for a in (x, y, dy)), function.coefficient)
    return (dx if accumulate is None else accumulate.astype(wide) + dx).astype(x.dtype)
