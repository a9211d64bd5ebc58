"""The default initialiser of the Flax layers' recurrent weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """Flax's default for recurrent weights, also in the 16-bit types, which have no QR."""
    return jax.nn.initializers.orthogonal()(key, shape, jnp.float32).astype(dtype)
