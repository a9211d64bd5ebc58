"""The default initialiser of the Flax layers' recurrent weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """Returns Flax's default recurrent weights.

    It works in float32, since QR has no 16-bit form.
    """
    return jax.nn.initializers.orthogonal()(key, shape, jnp.float32).astype(dtype)
