"""Encodes a call's lengths, mask and resets as flags: one int8 for each step and row.

A step is real unless the lengths or the mask exclude it. Any other step has the flag SKIP, and
leaves the state as it was. A pass, which is one direction of one layer, reads only the flags.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.stack import Stack

# The kernels share these bits. RESET zeroes the state before the step, in the order in which
# the pass takes its steps, and is never set together with SKIP.
SKIP, RESET = 1, 2


def real_steps(stack: Stack) -> jax.Array | None:
    """Returns booleans `[T, B]` that mark the real steps, or None if every step is real."""
    if stack.lengths is None:
        return stack.mask
    within = jnp.arange(stack.x.shape[0], dtype=jnp.int32)[:, None] < stack.lengths[None]
    return within if stack.mask is None else within & stack.mask


def encode(real: jax.Array | None, resets: jax.Array | None, reverse: bool) -> jax.Array | None:
    """Returns the flags `[T, B]` for a pass in one direction, or None if it needs none."""
    if resets is None:
        return None if real is None else jnp.where(real, jnp.int8(0), jnp.int8(SKIP))
    if real is None:
        real = jnp.ones_like(resets)
    if reverse:
        resets = _flag_of_next_real_step(real, resets)
    return jnp.where(real, jnp.where(resets, jnp.int8(RESET), jnp.int8(0)), jnp.int8(SKIP))


def _flag_of_next_real_step(real: jax.Array, resets: jax.Array) -> jax.Array:
    """Returns for each step whether the next real step after it has a reset.

    Read backwards, an episode begins at the last real step before a reset.
    """
    steps = jnp.arange(real.shape[0], dtype=jnp.uint32)[:, None]
    never = jnp.uint32(2**32 - 2)
    # The step number orders the codes, and the low bit carries the flag along.
    codes = jnp.where(real, 2 * steps + resets.astype(jnp.uint32), never)
    later = lax.pad(codes, never, [(-1, 1, 0), (0, 0, 0)])
    return lax.cummin(later, axis=0, reverse=True) % 2 == 1


def where_flagged(
    flags: jax.Array | None, bits: int, flagged: jax.Array | int, otherwise: jax.Array
) -> jax.Array:
    """Returns `flagged` in the rows whose flags have any of `bits`, and `otherwise` elsewhere.

    It selects, because multiplying by a mask would let NaN through.
    """
    if flags is None:
        return otherwise
    return jnp.where((flags & bits != 0)[..., None], flagged, otherwise)
