"""Keeps XLA from running a long custom call on the thread of its caller.

XLA's CPU client runs a program inline if its cost analysis finds under 1,000 operations in it
(`cheap_computation_` in `xla/pjrt/cpu/cpu_client.cc`), and counts a custom call as -1. A program
that is little but a kernel would so block its caller, who could not even press Ctrl-C.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._core.arrays import Dimension

# The multiply-adds from which a call counts as long: an estimated two milliseconds of work. Handing
# a shorter call to another thread would add more than 1% to its time.
_LONG_CALL = 1 << 26
# The side of a square matrix whose product with itself has well over 1,000 operations.
_DUMMY_SIZE = 16


def report_work(operand: jax.Array, multiply_adds: Dimension) -> jax.Array:
    """Returns `operand` unchanged, but for a long call makes it depend on work that XLA counts.

    Call it while lowering. It copies the operand, so give it a small one.
    """
    if not jax.export.is_symbolic_dim(multiply_adds) and multiply_adds < _LONG_CALL:
        return operand
    # A product compiles sooner than a sum. Without the barrier it would be folded away.
    ones = lax.optimization_barrier(np.ones((_DUMMY_SIZE, _DUMMY_SIZE), np.int32))
    count = (ones @ ones)[0, 0]
    return jnp.where(count > 0, operand, count.astype(operand.dtype))
