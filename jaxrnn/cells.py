"""One step after the matrix products, for a loop of your own.

Both cells are `jax.custom_vjp` functions whose gradient, and the derivative of that gradient,
are written out by hand. Like any `custom_vjp` they have no direct `jvp`, so check them with
`check_grads(..., modes=["rev"])`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrnn._algebra import CELLS, Arrays, join, sigmoid_slope, split, tanh_slope
from jaxrnn._arrays import as_float_array, check_shape, promoted_type, widened_type
from jaxrnn._manual_axes import vary_alike

__all__ = ["gru", "lstm"]


def lstm(
    gates: ArrayLike, c_prev: ArrayLike, *, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """One LSTM step: `c = σ(f)*c_prev + σ(i)*tanh(g)` and `h = σ(o)*tanh(c)`.

    Args:
        gates: `[..., 4*H]`, the pre-activations of i, f, g and o.
        c_prev: `[..., H]`.
        implementation: None or `"reference"`; both are pure JAX.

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
        implementation: None or `"reference"`; both are pure JAX.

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
    if implementation not in (None, "reference"):
        raise ValueError(f"implementation must be None or 'reference', got {implementation!r}")
    state = as_float_array(*previous)
    if state.ndim == 0:
        raise ValueError(f"{previous[0]} must have shape [..., H], got ()")
    inputs = {previous[0]: state}
    for port, (name, value) in sums.items():
        inputs[port] = as_float_array(name, value)
        shape = (*state.shape[:-1], gates * state.shape[-1])
        check_shape(name, inputs[port], shape, f"[..., {gates}*H], to match {previous[0]},")
    dtype = promoted_type(array.dtype for array in inputs.values())
    wide = {name: jnp.asarray(array, widened_type(dtype)) for name, array in inputs.items()}
    return {name: array.astype(dtype) for name, array in _step(cell, vary_alike(wide)).items()}


def _step_forward(cell: str, inputs: Arrays) -> tuple[Arrays, Arrays]:
    # Calling `_step` here would put a custom_vjp in the way of `jax.hessian`.
    outputs = CELLS[cell].forward(inputs)
    return {name: outputs[name] for name in CELLS[cell].states}, inputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(cell: str, inputs: Arrays) -> Arrays:
    return _step_forward(cell, inputs)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradient(cell: str, inputs: Arrays, cotangents: Arrays) -> Arrays:
    return CELLS[cell].adjoint(inputs | CELLS[cell].forward(inputs), cotangents)


_step.defvjp(_step_forward, lambda cell, inputs, cotangents: (_gradient(cell, inputs, cotangents),))


@_gradient.defjvp
def _gradient_jvp(
    cell: str, primals: tuple[Arrays, Arrays], tangents: tuple[Arrays, Arrays]
) -> tuple[Arrays, Arrays]:
    (inputs, cotangents), (d_inputs, d_cotangents) = primals, tangents
    algebra = CELLS[cell]
    v = inputs | algebra.forward(inputs)
    d = d_inputs | algebra.tangent(v, d_inputs) | algebra.saved_tangent(v, d_inputs)
    curvature = {"lstm": _lstm_curvature, "gru": _gru_curvature}[cell](v, d, cotangents)
    # The gradient is linear in the cotangents, so their tangents pass through it unchanged.
    total = jax.tree.map(jnp.add, algebra.adjoint(v, d_cotangents), curvature)
    return algebra.adjoint(v, cotangents), total


def _lstm_curvature(v: Arrays, d: Arrays, bar: Arrays) -> Arrays:
    """How the gradient moves when the step's values `v` move by `d`, at fixed cotangents."""
    (i, f, g, o), (di, df, dg, do) = split(v["gates"], 4), split(d["gates"], 4)
    c_prev, t = v["c_prev"], jnp.tanh(v["c"])
    dt = tanh_slope(t) * d["c"]
    bar_c = bar["c"] + o * tanh_slope(t) * bar["h"]
    dbar_c = (do * tanh_slope(t) - 2 * o * t * dt) * bar["h"]
    dz = join(
        sigmoid_slope(i) * (g * dbar_c + dg * bar_c) + (1 - 2 * i) * di * g * bar_c,
        sigmoid_slope(f) * (c_prev * dbar_c + d["c_prev"] * bar_c)
        + (1 - 2 * f) * df * c_prev * bar_c,
        tanh_slope(g) * (i * dbar_c + di * bar_c) - 2 * g * dg * i * bar_c,
        (sigmoid_slope(o) * dt + (1 - 2 * o) * do * t) * bar["h"],
    )
    return {"z": dz, "c_prev": f * dbar_c + df * bar_c}


def _gru_curvature(v: Arrays, d: Arrays, bar: Arrays) -> Arrays:
    """As `_lstm_curvature`."""
    (r, u, n, q_n), (dr, du, dn, dq_n) = split(v["gates"], 4), split(d["gates"], 4)
    bar_n = (1 - u) * tanh_slope(n) * bar["h"]
    dz_n = -(du * tanh_slope(n) + 2 * (1 - u) * n * dn) * bar["h"]
    dz_u = (sigmoid_slope(u) * (d["h_prev"] - dn) + (1 - 2 * u) * du * (v["h_prev"] - n)) * bar["h"]
    dz_r = sigmoid_slope(r) * (q_n * dz_n + dq_n * bar_n) + (1 - 2 * r) * dr * q_n * bar_n
    return {
        "z": join(dz_r, dz_u, dz_n),
        "q": join(dz_r, dz_u, r * dz_n + dr * bar_n),
        "h_prev": du * bar["h"],
    }
