"""Defines the activations of Keras and ONNX that `jax.nn` has no name for."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "elu": jax.nn.elu,
    "exact_gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "hardsigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "leakyrelu": jax.nn.leaky_relu,
    "scaledtanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "thresholdedrelu": lambda x, alpha: jnp.where(x <= alpha, 0, x),
}


@dataclasses.dataclass(frozen=True)
class Parametrised:
    """One of the activations above, with its parameters.

    Unlike a closure, it pickles, and two imports of one model get equal pytree structures.

    Pickles hold this class's module and name, and the names above.
    """

    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: jax.Array) -> jax.Array:
        return _FUNCTIONS[self.name](x, *self.parameters)
