"""The elementwise part of an LSTM's or a GRU's step, for a loop of your own.

On a CPU the step, its gradient and the gradient of that gradient are one kernel each. With
`implementation="reference"` they are pure JAX: a `jax.custom_vjp` whose gradient, and the
derivative of that gradient, are written out by hand. Like any `custom_vjp` that has no direct
`jvp`, so check it with `check_grads(..., modes=["rev"])`.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxrnn._choice.choose import choose
from jaxrnn._core.arrays import Arrays, as_float_array, check_shape, promoted_type
from jaxrnn._core.backend import Case
from jaxrnn._core.cell import Cell, GRUCell, LSTMCell
from jaxrnn._core.weights import Sizes

__all__ = ["gru", "lstm"]


def lstm(
    gates: ArrayLike, c_prev: ArrayLike, *, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Runs one LSTM step: `c = σ(f)*c_prev + σ(i)*tanh(g)` and `h = σ(o)*tanh(c)`.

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
    state = _run(LSTMCell(), {"gates": gates}, c_prev, implementation)
    return state["h"], state["c"]


def gru(
    x_gates: ArrayLike, h_gates: ArrayLike, h_prev: ArrayLike, *, implementation: str | None = None
) -> jax.Array:
    """Runs one GRU step: `h = (1-z)*n + z*h_prev`.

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
    return _run(GRUCell(), {"x_gates": x_gates, "h_gates": h_gates}, h_prev, implementation)["h"]


def _run(cell: Cell, sums: dict[str, Any], previous: Any, implementation: str | None) -> Arrays:
    """Checks a step's arguments, and returns its new states by name.

    `sums` holds the cell's pre-activations in order, under the names of the public arguments.
    """
    state = as_float_array(cell.previous, previous)
    if state.ndim == 0:
        raise ValueError(f"{cell.previous} must have shape [..., H], got ()")
    *batch, hidden = state.shape
    inputs = {cell.previous: state}
    for name, (argument, value) in zip(cell.sums, sums.items(), strict=True):
        inputs[name] = as_float_array(argument, value)
        meaning = f"[..., {cell.gates}*H], to match {cell.previous},"
        check_shape(argument, inputs[name], (*batch, cell.gates * hidden), meaning)
    dtype = promoted_type(array.dtype for array in inputs.values())
    case = Case("cell", dtype, cell, Sizes(1, 1, hidden, hidden, hidden), batch=math.prod(batch))
    choice = choose(case, inputs.values(), implementation).choice
    inputs = {name: lax.convert_element_type(array, dtype) for name, array in inputs.items()}
    return choice.best.run_cell(choice, cell, inputs)
