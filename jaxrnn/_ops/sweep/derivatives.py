"""The derivative rules of the sweep primitive, each of which gives only further sweeps.

Write s for the tangents of the sums and the states at all steps, u for a tangent sweep's linear
inputs, and r for its residuals: the weights, `x`, and the gates and states of a forward sweep. A
step's entries of s depend only on earlier ones, so

    s = A(r) s + E(r) u,    that is,    s = (I - A)⁻¹ E u                              (1)

with A strictly triangular in time. The tangent sweep solves (1) by substitution. The right-hand
side for a known s needs no loop: it is `linearised.right_hand_side`, R(r, s, u) = A s + E u.

**Forward sweep.** Its JVP is (1), with the tangents of its operands as u.

**Transposes.** For cotangents w of s, the transpose of (1) is

    λ = Aᵀ λ + w,    v = Eᵀ λ                                                          (2)

which is solved backwards in time. That is the adjoint sweep, with linear inputs w and results v.

**JVP of a tangent sweep.** Let r and u move by dr and du. The product rule on (1) gives

    ds = A ds + E du + (dA s + dE u)                                                   (3)

The bracket is the JVP of R in r at fixed s and u. It is known once s is, and has the shape of s.
Every entry of s has a linear input that is simply added to it. So (3) is one more tangent sweep,
with the bracket added to du.

**JVP of an adjoint sweep.** Likewise, from (2),

    dλ = Aᵀ dλ + dw + dAᵀ λ,    dv = Eᵀ dλ + dEᵀ λ                                     (4)

One more adjoint sweep. Here the new terms stay inside the primitive, which takes λ as further
residuals and dr as further linear inputs; `second_order.py` says why, and how they are expanded.

A sweep that already has such names is differentiated through that expansion, which holds only
plain sweeps. By induction every derivative of every order, in either mode, is sweeps.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxrnn._core.arrays import Arrays, add, pick
from jaxrnn._core.flags import SKIP, where_flagged
from jaxrnn._ops.primitive import COTANGENT, TANGENT, nonzero
from jaxrnn._ops.sweep import linearised, second_order
from jaxrnn._ops.sweep.primitive import MATRICES, PARAMETERS, Sweep, group_rank, sweep_p


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Sweep) -> Any:
    rule = _forward_jvp if call.kind == "forward" else _linear_jvp
    primals, linear = call.named(operands)
    d_primals, d_linear = map(nonzero, call.named(tangents))
    return call.jvp_results(*rule(call, primals, linear, d_primals, d_linear))


def _forward_jvp(
    sweep: Sweep, primals: Arrays, _: Arrays, d_primals: Arrays, __: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns a forward sweep's results, and their tangents from a tangent sweep (1)."""
    if sweep.has_padding:  # NaN does no harm to the values, but would reach the gradient of w_ih
        rank = group_rank(primals)
        flags = sweep.as_given("x", primals["flags"], rank)

        def unpadded(x: jax.Array) -> jax.Array:
            given = where_flagged(flags, SKIP, 0, sweep.as_given("x", x, rank))
            return sweep.time_major("x", given, rank)

        primals = primals | {"x": unpadded(primals["x"])}
        if "x" in d_primals:
            d_primals = d_primals | {"x": unpadded(d_primals["x"])}
        sweep = dataclasses.replace(sweep, has_padding=False)
    saved = ("gates", *sweep.cell.states) if sweep.cell.saved else sweep.cell.states
    outputs = sweep.bind(primals, {}, sweep.results + saved)
    residuals = {name: a for name, a in primals.items() if name not in ("z", "b_z", "b_q")}
    tangent = dataclasses.replace(sweep, kind="tangent")
    residuals |= pick(outputs, saved)
    if all(primals[name].shape == sweep.shape_of(name, primals) for name in MATRICES):
        return outputs, tangent.bind(residuals, d_primals, sweep.results)
    # An adjoint would give each group a gradient of its own. JAX's products sum over them at once.
    return outputs, linearised.project_outside(
        tangent, PARAMETERS, tangent.bind, residuals, d_primals
    )


def _linear_jvp(
    sweep: Sweep, residuals: Arrays, linear: Arrays, d_residuals: Arrays, d_linear: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns a tangent or adjoint sweep's results, and their tangents by (3) or (4)."""
    if d_residuals and second_order.is_extended(sweep):
        return jax.jvp(
            lambda r, u: second_order.expand(sweep, residuals | r, linear | u),
            (pick(residuals, d_residuals), pick(linear, d_linear)),
            (d_residuals, d_linear),
        )

    is_adjoint = sweep.kind == "adjoint"
    read = second_order.residuals_read(sweep, sweep.results if is_adjoint else sweep.linear)
    d_residuals = pick(d_residuals, sorted(read))
    unknowns = second_order.unknowns(sweep) if d_residuals else ()
    outputs = sweep.bind(residuals, linear, sweep.results + unknowns)
    solution = pick(outputs, unknowns)  # s or λ
    if is_adjoint:  # (4)
        residuals |= {COTANGENT + name: array for name, array in solution.items()}
        d_linear |= {TANGENT + name: tangent for name, tangent in d_residuals.items()}
    elif d_residuals:  # (3)
        _, bracket = jax.jvp(
            lambda r: second_order.right_hand_side(sweep, residuals | r, solution, linear),
            (pick(residuals, d_residuals),),
            (d_residuals,),
        )
        d_linear = add(d_linear, bracket)
    return outputs, sweep.bind(residuals, d_linear, sweep.results) if d_linear else {}


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Sweep) -> list[Any]:
    """Transposes a tangent sweep into an adjoint sweep, or an adjoint into a tangent, by (2)."""
    residuals, linear = call.named(operands)
    wanted = [name for name, operand in linear.items() if ad.is_undefined_primal(operand)]
    given = nonzero(dict(zip(call.results, cotangents, strict=True)))
    if call.kind == "adjoint":  # a zero cotangent of a result leaves some residuals unread
        read = {TANGENT + name for name in second_order.residuals_read(call, given)}
        wanted = [name for name in wanted if name in read or not name.startswith(TANGENT)]
    transpose = dataclasses.replace(call, kind="tangent" if call.kind == "adjoint" else "adjoint")
    results = transpose.bind(residuals, given, wanted) if given and wanted else {}
    summed = {name: _sum_to(array, linear[name].aval.shape) for name, array in results.items()}
    return [None] * len(residuals) + [summed.get(name) for name in linear]


def _sum_to(cotangent: jax.Array, shape: tuple[Any, ...]) -> jax.Array:
    """Returns the cotangent summed over the groups that share an operand of this shape."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != cotangent.shape[axis])
    return cotangent.sum(axes, keepdims=True) if axes else cotangent


ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
