"""One step after the matrix products, for a loop of your own.

On a CPU the step, its gradient and the gradient of that gradient are one kernel each. With
`implementation="reference"` they are pure JAX: a `jax.custom_vjp` whose gradient, and the
derivative of that gradient, are written out by hand. Like any `custom_vjp` that has no direct
`jvp`, so check it with `check_grads(..., modes=["rev"])`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrnn import _steps
from jaxrnn._algebra import Arrays
from jaxrnn._arrays import as_float_array, check_shape, promoted_type

__all__ = ["gru", "lstm"]


def lstm(
    gates: ArrayLike, c_prev: ArrayLike, *, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """One LSTM step: `c = σ(f)*c_prev + σ(i)*tanh(g)` and `h = σ(o)*tanh(c)`.

    Args:
        gates: `[..., 4*H]`, the pre-activations of i, f, g and o.
        c_prev: `[..., H]`.
        implementation: `"cpu"` or `"cuda"` for the kernels, `"reference"` for pure JAX, or None
            for the fastest on the platform.

    Returns:
        `(h, c)` in the promoted type of the arguments.

    Example:
        `h, c = cells.lstm(x @ w_ih + h @ w_hh + b, c)`
    """
    state = _run("lstm", 4, {"z": ("gates", gates)}, ("c_prev", c_prev), implementation)
    return state["h"], state["c"]


def gru(
    x_gates: ArrayLike, h_gates: ArrayLike, h_prev: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """One GRU step: `h = (1-z)*n + z*h_prev`.

    Here `r = σ(x_r + h_r)`, `z = σ(x_z + h_z)` and `n = tanh(x_n + r*h_n)`.

    Args:
        x_gates: `[..., 3*H]`, the input's share of r, z and n.
        h_gates: `[..., 3*H]`, the state's share.
        h_prev: `[..., H]`.
        implementation: `"cpu"` or `"cuda"` for the kernels, `"reference"` for pure JAX, or None
            for the fastest on the platform.

    Returns:
        `h` in the promoted type of the arguments.

    Example:
        `h = cells.gru(x @ w_ih + b_ih, h @ w_hh + b_hh, h)`
    """
    sums = {"z": ("x_gates", x_gates), "q": ("h_gates", h_gates)}
    return _run("gru", 3, sums, ("h_prev", h_prev), implementation)["h"]


def _run(
    cell: str,
    gates: int,
    sums: dict[str, tuple[str, Any]],
    previous: tuple[str, Any],
    implementation: str | None,
) -> Arrays:
    _steps.check_implementation(implementation)
    state = as_float_array(*previous)
    if state.ndim == 0:
        raise ValueError(f"{previous[0]} must have shape [..., H], got ()")
    inputs = {previous[0]: state}
    for port, (name, value) in sums.items():
        inputs[port] = as_float_array(name, value)
        shape = (*state.shape[:-1], gates * state.shape[-1])
        check_shape(name, inputs[port], shape, f"[..., {gates}*H], to match {previous[0]},")
    dtype = promoted_type(array.dtype for array in inputs.values())
    inputs = {name: jnp.asarray(array, dtype) for name, array in inputs.items()}
    return _steps.run(cell, inputs, implementation)
