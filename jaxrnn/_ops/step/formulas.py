"""Computes a single step and its derivatives in pure JAX.

`step` defines what the primitive in `primitive.py` means. `with_custom_vjp` is what `jaxrnn.cells`
runs for `implementation="reference"`. `_core/cell.py` explains the arrays' names.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import Arrays, add, cast, pick, widened_type
from jaxrnn._core.cell import Cell
from jaxrnn._ops.primitive import COTANGENT


def step(cell: Cell, primals: Arrays, linear: Arrays, results: Iterable[str]) -> Arrays:
    """Returns the results of a forward call, or of a linear one if there are linear inputs."""
    dtype = primals["z"].dtype
    v, linear = cast((primals, linear), widened_type(dtype))
    v |= cell.forward(v)
    return cast(pick(_linear(cell, v, linear) if linear else v, results), dtype)


def _linear(cell: Cell, v: Arrays, linear: Arrays) -> Arrays:
    """Returns a linear call's results at `v`: the terms J, Jᵀ and C of `primitive.py`."""

    def or_zeros(arrays: Arrays, names: Iterable[str], prefix: str = "") -> Arrays:
        return {name: arrays.get(prefix + name, jnp.zeros_like(v[name])) for name in names}

    d = or_zeros(linear, (*cell.sums, cell.previous))
    d |= cell.tangent(v, d)
    terms = [pick(d, cell.states)]
    if pick(linear, cell.states):
        terms.append(cell.adjoint(v, or_zeros(linear, cell.states)))
    if any(name.startswith(COTANGENT) for name in v):
        terms.append(cell.curvature(v, d, or_zeros(v, cell.states, COTANGENT)))
    return add(*terms)


def with_custom_vjp(cell: Cell, inputs: Arrays) -> Arrays:
    """Returns a step's new states, with its first two derivatives written out by hand."""
    dtype = inputs["z"].dtype
    return cast(_step(cell, cast(inputs, widened_type(dtype))), dtype)


def _step_forward(cell: Cell, inputs: Arrays) -> tuple[Arrays, Arrays]:
    # Calling `_step` here would put a custom_vjp in the way of `jax.hessian`.
    return pick(cell.forward(inputs), cell.states), inputs


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _step(cell: Cell, inputs: Arrays) -> Arrays:
    return _step_forward(cell, inputs)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradient(cell: Cell, inputs: Arrays, cotangents: Arrays) -> Arrays:
    """Returns the cotangents of a step's inputs, from those of its new states."""
    return cell.adjoint(inputs | cell.forward(inputs), cotangents)


_step.defvjp(_step_forward, lambda cell, inputs, cotangents: (_gradient(cell, inputs, cotangents),))


@_gradient.defjvp
def _gradient_jvp(
    cell: Cell, primals: tuple[Arrays, Arrays], tangents: tuple[Arrays, Arrays]
) -> tuple[Arrays, Arrays]:
    (inputs, cotangents), (d_inputs, d_cotangents) = primals, tangents
    v = inputs | cell.forward(inputs)
    curvature = cell.curvature(v, d_inputs | cell.tangent(v, d_inputs), cotangents)
    # The gradient is linear in the cotangents, so their tangents pass through it unchanged.
    return cell.adjoint(v, cotangents), add(cell.adjoint(v, d_cotangents), curvature)
