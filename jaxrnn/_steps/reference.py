"""The steps in pure JAX: what the primitives mean, and the `custom_vjp` cells."""

import functools

import jax
import jax.numpy as jnp

from jaxrnn._algebra import CELLS, Arrays, add, join, sigmoid_slope, split, tanh_slope
from jaxrnn._arrays import widened_type
from jaxrnn._steps.ports import BAR, Step


def run(step: Step, values: Arrays, ports: Arrays) -> Arrays:
    """Either primitive, in operations that JAX can differentiate."""
    dtype, values = values["z"].dtype, _widened(values)
    values |= CELLS[step.cell].forward(values)
    results = _linear(step, values, _widened(ports)) if step.kind == "linear" else values
    return {name: results[name].astype(dtype) for name in step.results}


def _linear(step: Step, v: Arrays, ports: Arrays) -> Arrays:
    def or_zeros(arrays: Arrays, names: tuple[str, ...], prefix: str = "") -> Arrays:
        return {name: arrays.get(prefix + name, jnp.zeros_like(v[name])) for name in names}

    d = _tangents(step.cell, v, or_zeros(ports, step.inputs))
    pulled = CELLS[step.cell].adjoint(v, or_zeros(ports, step.outputs)) if step.pulls else {}
    curved = _CURVATURE[step.cell](v, d, or_zeros(v, step.outputs, BAR)) if step.curves else {}
    return {name: d[name] for name in step.outputs} | add(pulled, curved)


def cell_with_custom_vjp(cell: str, inputs: Arrays) -> Arrays:
    dtype = inputs["z"].dtype
    return {name: array.astype(dtype) for name, array in _step(cell, _widened(inputs)).items()}


def _widened(arrays: Arrays) -> Arrays:
    return {name: array.astype(widened_type(array.dtype)) for name, array in arrays.items()}


def _tangents(cell: str, v: Arrays, d_inputs: Arrays) -> Arrays:
    return d_inputs | CELLS[cell].tangent(v, d_inputs) | CELLS[cell].saved_tangent(v, d_inputs)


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
    curvature = _CURVATURE[cell](v, _tangents(cell, v, d_inputs), cotangents)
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


_CURVATURE = {"lstm": _lstm_curvature, "gru": _gru_curvature}
