"""Expands the sweeps that only second derivatives use into plain ones.

Such an extended sweep has further names among its operands or results, which this page defines.

They are elementwise work and products around a plain sweep. They belong to the primitive so that a
kernel can do that work on its way, which halves a gradient penalty's memory traffic. A back end
whose kernels do not calls `expand`. The symbols and numbered equations are those of
`derivatives.py`.

**Tangents of the residuals.** The adjoint sweep (4) takes the solution λ of an earlier adjoint as
the residuals `bar_h`, `bar_z` and so on, and dr as the linear inputs `moved_w_hh`, `moved_gates`
and so on. R is linear in (s, u), so its VJP there at λ is (Aᵀ λ, Eᵀ λ), whatever s and u are. The
JVP of that in r, along dr, is both of the new terms:

    (dAᵀ λ, dEᵀ λ)

The first is added to the linear inputs of a plain adjoint sweep, and the second to its results.

**The transpose** is a tangent sweep with `moved_` results. Take cotangents u of dv, and let s solve
(1) for them. Then ⟨u, Eᵀ dλ⟩ = ⟨E u, (I - Aᵀ)⁻¹ (dw + dAᵀ λ)⟩ = ⟨s, dw + dAᵀ λ⟩, and so

    ⟨u, dv⟩ = ⟨s, dw⟩ + ⟨λ, dA s + dE u⟩

The cotangent of dw is s, and that of dr is the gradient of ⟨λ, R(r, s, u)⟩ in r.

**Gates.** They are a residual, so a second derivative needs their tangents. Those follow from the
sums' tangents, step by step. `gates` is thus one more result of the tangent sweep, and one more
linear input of the adjoint.
"""

import functools
from collections.abc import Iterable

import jax

from jaxrnn._core.arrays import Arrays, add, pick
from jaxrnn._core.cell import join
from jaxrnn._ops.primitive import COTANGENT, TANGENT
from jaxrnn._ops.sweep import linearised
from jaxrnn._ops.sweep.primitive import Sweep, per_group

# The linear inputs that E combines with residuals, and the residuals concerned.
_WEIGHTED = {"x": ("w_ih",), "w_ih": ("x",), "w_hh": ("h", "h0"), "h0": (), "c0": ()}


def is_extended(sweep: Sweep) -> bool:
    """Returns whether a linear sweep has `gates` or a `moved_` name as an input or a result."""
    return sweep.kind != "forward" and any(map(_is_extra, sweep.linear + sweep.results))


def unknowns(sweep: Sweep) -> tuple[str, ...]:
    """Returns the names in a linear sweep's solution, s or λ, that its derivative needs.

    An adjoint's sums (the cotangents of `z` and `q`) are large, and follow from its states unless
    something was added to them. So they are left out, except on a back end that writes them anyway.
    """
    cell = sweep.cell
    derivable = sweep.kind == "adjoint" and not set(cell.sums) & set(sweep.linear)
    derived = derivable and not sweep.choice.best.keeps_adjoint_sums
    return cell.states if derived else cell.sums + cell.states


def residuals_read(sweep: Sweep, names: Iterable[str]) -> set[str]:
    """Returns the names of the residuals that A and E depend on.

    `names` are the linear inputs of a tangent sweep, or the results of an adjoint sweep.
    """
    weighted = (residual for name in names for residual in _WEIGHTED.get(name, ()))
    return {"w_hh", *sweep.cell.reads, *weighted}


def right_hand_side(sweep: Sweep, residuals: Arrays, solution: Arrays, linear: Arrays) -> Arrays:
    """Returns R(r, s, u) = A s + E u for every group."""
    linear = pick(linear, _WEIGHTED)

    def one_group(r: Arrays, both: Arrays) -> Arrays:
        return linearised.right_hand_side(sweep, r, pick(both, solution), pick(both, linear))

    return per_group(one_group)(residuals, solution | linear)


def expand(sweep: Sweep, residuals: Arrays, linear: Arrays) -> Arrays:
    """Returns the results of an extended sweep, from one plain sweep and JAX operations."""
    earlier = _without_prefix(residuals, COTANGENT)  # λ
    residuals = {name: a for name, a in residuals.items() if not name.startswith(COTANGENT)}
    if earlier and "z" not in earlier:
        earlier |= per_group(functools.partial(linearised.adjoint_sums, sweep))(residuals, earlier)
    return (_tangent if sweep.kind == "tangent" else _adjoint)(sweep, residuals, earlier, linear)


def _tangent(sweep: Sweep, residuals: Arrays, earlier: Arrays, linear: Arrays) -> Arrays:
    """Expands a tangent sweep that has `gates` or `moved_` results. `earlier` is λ."""
    moving = [name.removeprefix(TANGENT) for name in sweep.results if name.startswith(TANGENT)]
    needed = sweep.cell.sums + (sweep.cell.states if moving else ())
    plain = [name for name in sweep.results if not _is_extra(name)]
    results = sweep.bind(residuals, linear, [*plain, *needed])
    if "gates" in sweep.results:
        results |= _gate_tangents(sweep, residuals, results)
    if moving:
        solution = pick(results, needed)
        (gradients,) = linearised.vjp_at(
            lambda r: right_hand_side(sweep, residuals | r, solution, linear),
            (sweep.spread(pick(residuals, moving), residuals),),
            earlier,
        )
        results |= {TANGENT + name: gradient for name, gradient in gradients.items()}
    return pick(results, sweep.results)


def _adjoint(sweep: Sweep, residuals: Arrays, earlier: Arrays, linear: Arrays) -> Arrays:
    """Expands an adjoint sweep that has `gates` or `moved_` inputs. `earlier` is λ."""
    plain = {name: array for name, array in linear.items() if not _is_extra(name)}
    through_e: Arrays = {}
    if "gates" in linear:
        gate_tangents = functools.partial(_gate_tangents, sweep, residuals)
        sums = linearised.zeros_for(sweep, residuals, sweep.cell.sums)
        plain = add(plain, *linearised.vjp_at(gate_tangents, (sums,), linear))
    if d_residuals := _without_prefix(linear, TANGENT):
        u = linearised.zeros_for(sweep, residuals, _WEIGHTED.keys() & sweep.results)

        def transposed(r: Arrays) -> tuple[Arrays, Arrays]:
            function = functools.partial(right_hand_side, sweep, residuals | r)
            return linearised.vjp_at(function, (earlier, u), earlier)

        at = sweep.spread(pick(residuals, d_residuals), residuals)
        along = sweep.spread(d_residuals, residuals)
        _, (through_a, through_e) = jax.jvp(transposed, (at,), (along,))
        plain = add(plain, through_a)
    return add(sweep.bind(residuals, plain, sweep.results), through_e)


def _gate_tangents(sweep: Sweep, residuals: Arrays, sums: Arrays) -> Arrays:
    """Returns the tangent of `gates`, from the tangents of the sums."""
    gates = sweep.spread(pick(residuals, ("gates",)), residuals)
    return {"gates": join(*sweep.cell.gate_tangents(gates, sums))}


def _is_extra(name: str) -> bool:
    return name == "gates" or name.startswith(TANGENT)


def _without_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Returns the arrays whose names have the prefix, under their names without it."""
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}
