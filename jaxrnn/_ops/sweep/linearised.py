"""The parts of the linearised recurrence that need no loop, computed for all steps at once.

`derivatives.py` explains its equation s = A s + E u, and `primitive.py` the arrays' names. The sums
are the pre-activations `z` and `q`. All but `project_outside` take a single set of weights, with no
group axes.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Arrays, add, pick
from jaxrnn._core.flags import RESET, SKIP, where_flagged
from jaxrnn._ops.sweep.primitive import MATRICES, Sweep, per_group, template

# Such a function runs a sweep on primals and linear inputs, and returns the named results.
Runner = Callable[[Arrays, Arrays, tuple[str, ...]], Arrays]


def shifted(sweep: Sweep, sequence: jax.Array, first: jax.Array | None) -> jax.Array:
    """Returns for each step the entry of the step before it, in the sweep's direction.

    The first step gets `first`, or zeros if that is None.
    """
    edge = jnp.zeros_like(sequence[:1]) if first is None else first[None]
    return jnp.concatenate([sequence[1:], edge] if sweep.reverse else [edge, sequence[:-1]])


def previous_states(sweep: Sweep, arrays: Arrays, flags: jax.Array | None, bits: int) -> Arrays:
    """Returns `h_prev` and any `c_prev` for all steps, zeroed where a flag has any of `bits`."""
    return {
        f"{s}_prev": where_flagged(flags, bits, 0, shifted(sweep, arrays[s], arrays.get(f"{s}0")))
        for s in sweep.cell.states
    }


def projections(sweep: Sweep, primals: Arrays, linear: Arrays) -> Arrays:
    """Returns what the tangents of `x` and of the parameters add to the tangents of the sums."""
    dot, sums, terms = sweep.dot, sweep.cell.sums, []
    if "x" in linear:
        terms.append({sums[0]: dot(linear["x"], primals["w_ih"])})
    if "w_ih" in linear:
        terms.append({sums[0]: dot(primals["x"], linear["w_ih"])})
    if "w_hh" in linear:
        h_prev = previous_states(sweep, primals, primals.get("flags"), RESET | SKIP)["h_prev"]
        terms.append({sums[-1]: dot(h_prev, linear["w_hh"])})
    for name in sums:
        if f"b_{name}" in linear:
            zeros = jnp.zeros_like(primals["x"], shape=sweep.shape_of(name, primals))
            terms.append({name: zeros + lax.broadcast_to_rank(linear[f"b_{name}"], zeros.ndim)})
    return add(*terms)


def _matrix_gradients(sweep: Sweep, names: list[str], primals: Arrays, sums: Arrays) -> Arrays:
    """Returns the gradients of the named matrices, from the cotangents of the sums.

    On a CPU, XLA transposes the left factor of such a product. Here that is `x` or `h`, whereas
    JAX's own gradient would put the larger cotangents on the left.
    """
    h_prev = previous_states(sweep, primals, primals.get("flags"), RESET | SKIP)["h_prev"]
    z, q = sums[sweep.cell.sums[0]], sums[sweep.cell.sums[-1]]
    factors, rows = {"w_ih": (primals["x"], z), "w_hh": (h_prev, q)}, tuple(range(z.ndim - 1))
    return {name: sweep.dot(*factors[name], (rows, rows)) for name in names}


def right_hand_side(sweep: Sweep, primals: Arrays, solution: Arrays, linear: Arrays) -> Arrays:
    """Returns `A s + E u`, less the terms that `u` adds directly, which depend on no residual."""
    cell, flags = sweep.cell, primals.get("flags")
    v = primals | previous_states(sweep, primals, flags, RESET | SKIP)
    d = solution | previous_states(sweep, solution | pick(linear, ("h0", "c0")), flags, RESET)
    states = {
        name: where_flagged(flags, SKIP, d[f"{name}_prev"], tangent)
        for name, tangent in cell.tangent(v, d).items()
    }
    h_prev = where_flagged(flags, SKIP, 0, d["h_prev"])
    recurrent = {cell.sums[-1]: sweep.dot(h_prev, primals["w_hh"])}
    return add(states, recurrent, projections(sweep, primals, pick(linear, ("x", "w_ih", "w_hh"))))


def adjoint_sums(sweep: Sweep, primals: Arrays, states: Arrays) -> Arrays:
    """Returns the cotangents of the sums, from those of the states."""
    cell, flags = sweep.cell, primals.get("flags")
    d = cell.adjoint(primals | previous_states(sweep, primals, flags, RESET | SKIP), states)
    return {name: where_flagged(flags, SKIP, 0, d[name]) for name in cell.sums}


def zeros_for(sweep: Sweep, primals: Arrays, names: Iterable[str]) -> Arrays:
    """Returns zeros shaped like the named arrays, as the inputs of a linear function's `vjp`."""
    return {
        name: jnp.zeros_like(primals[template(name)], shape=sweep.shape_of(name, primals))
        for name in names
    }


def vjp_at(function: Callable[..., Arrays], inputs: tuple[Any, ...], at: Arrays) -> Any:
    """Returns the VJP of a function with named results, whose cotangents it takes from `at`."""
    outputs, pull_back = jax.vjp(function, *inputs)
    return pull_back(pick(at, outputs))


def project_outside(
    sweep: Sweep, outside: frozenset[str], run: Runner, primals: Arrays, linear: Arrays
) -> Arrays:
    """Runs a tangent or adjoint sweep with `run`, but leaves some of its products to JAX.

    `outside` names `x` or parameters, which `run` never sees. Before a tangent sweep, their
    tangents are turned into terms of the sums. After an adjoint sweep, their cotangents are
    computed from those of the sums.
    """
    project = functools.partial(per_group(functools.partial(projections, sweep)), primals)
    if sweep.kind == "tangent":
        inside = {name: array for name, array in linear.items() if name not in outside}
        projected = project(pick(linear, sorted(outside))) if len(inside) < len(linear) else {}
        return run(primals, add(inside, projected), sweep.results)
    wanted = [name for name in sweep.results if name in outside]
    if not wanted:
        return run(primals, linear, sweep.results)
    needed = {*sweep.results, *sweep.cell.sums} - outside
    solved = run(primals, linear, tuple(sorted(needed)))
    # Only the CUDA kernels have a `factor_type`, and there JAX's order spares a copy.
    own = [name for name in wanted if name in MATRICES and sweep.factor_type is None]
    if own:
        solved |= per_group(functools.partial(_matrix_gradients, sweep, own))(primals, solved)
    rest = [name for name in wanted if name not in own]
    (projected,) = vjp_at(project, (zeros_for(sweep, primals, rest),), solved)
    return pick(solved | projected, sweep.results)
