"""The linearised recurrence on all steps at once, for one set of weights.

A tangent sweep solves `s = A s + E u` for the tangents `s` of the sums and the states, given the
ports `u`. Evaluating the right-hand side for a known `s` needs no loop.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._algebra import Arrays, add, pick
from jaxrnn._flags import RESET, SKIP, where_flagged
from jaxrnn._sweeps.ports import Config, Sweep, per_group, result_shape, template

# Runs a sweep on values and ports, for the named results.
Runner = Callable[[Arrays, Arrays, tuple[str, ...]], Arrays]


def shifted(config: Config, sequence: jax.Array, first: jax.Array | None) -> jax.Array:
    """For each step, the entry of the step that the pass takes before it."""
    edge = jnp.zeros_like(sequence[:1]) if first is None else first[None]
    return jnp.concatenate([sequence[1:], edge] if config.reverse else [edge, sequence[:-1]])


def previous_states(config: Config, arrays: Arrays, flags: jax.Array | None, bits: int) -> Arrays:
    """`h_prev` and `c_prev`, zero at steps that have any of the flag `bits`."""
    return {
        f"{s}_prev": where_flagged(flags, bits, 0, shifted(config, arrays[s], arrays.get(f"{s}0")))
        for s in config.algebra.states
    }


def projections(config: Config, values: Arrays, ports: Arrays) -> Arrays:
    """What the tangents of `x` and of the parameters add to the sums."""
    dot = functools.partial(jnp.matmul, precision=config.precision)
    sums, terms = config.algebra.sums, []
    if "x" in ports:
        terms.append({sums[0]: dot(ports["x"], values["w_ih"])})
    if "w_ih" in ports:
        terms.append({sums[0]: dot(values["x"], ports["w_ih"])})
    if "w_hh" in ports:
        h_prev = previous_states(config, values, values.get("flags"), RESET | SKIP)["h_prev"]
        terms.append({sums[-1]: dot(h_prev, ports["w_hh"])})
    for name in sums:
        if f"b_{name}" in ports:
            zeros = jnp.zeros_like(values["x"], shape=result_shape(name, values))
            terms.append({name: zeros + lax.broadcast_to_rank(ports[f"b_{name}"], zeros.ndim)})
    return add(*terms)


def right_hand_side(config: Config, values: Arrays, solution: Arrays, ports: Arrays) -> Arrays:
    """`A s + E u`, less the terms that `u` adds directly, which depend on no value."""
    cell, flags = config.algebra, values.get("flags")
    v = values | previous_states(config, values, flags, RESET | SKIP)
    d = solution | previous_states(config, solution | pick(ports, ("h0", "c0")), flags, RESET)
    states = {
        name: where_flagged(flags, SKIP, d[f"{name}_prev"], tangent)
        for name, tangent in cell.tangent(v, d).items()
    }
    h_prev = where_flagged(flags, SKIP, 0, d["h_prev"])
    recurrent = {cell.sums[-1]: jnp.matmul(h_prev, values["w_hh"], precision=config.precision)}
    return add(states, recurrent, projections(config, values, pick(ports, ("x", "w_ih", "w_hh"))))


def adjoint_sums(config: Config, values: Arrays, states: Arrays) -> Arrays:
    """The cotangents of the sums, from those of the states."""
    cell, flags = config.algebra, values.get("flags")
    d = cell.adjoint(values | previous_states(config, values, flags, RESET | SKIP), states)
    return {name: where_flagged(flags, SKIP, 0, d[name]) for name in cell.sums}


def zero_ports(values: Arrays, names: Iterable[str]) -> Arrays:
    """Stand-ins that give `pulled_back` the types of a linear function's inputs."""
    return {n: jnp.zeros_like(values[template(n)], shape=result_shape(n, values)) for n in names}


def pulled_back(function: Callable[..., Arrays], inputs: tuple[Any, ...], at: Arrays) -> Any:
    """The `vjp` of a function with named results, at the entries of `at` that it needs."""
    outputs, pull_back = jax.vjp(function, *inputs)
    return pull_back(pick(at, outputs))


def project_outside(
    sweep: Sweep, outside: frozenset[str], run: Runner, values: Arrays, ports: Arrays
) -> Arrays:
    """Runs a linear sweep, over groups, that leaves the products of the `outside` ports to JAX."""
    project = functools.partial(per_group(functools.partial(projections, sweep.config)), values)
    if sweep.kind == "tangent":
        inside = {name: port for name, port in ports.items() if name not in outside}
        projected = project(pick(ports, sorted(outside))) if len(inside) < len(ports) else {}
        return run(values, add(inside, projected), sweep.results)
    wanted = [name for name in sweep.results if name in outside]
    if not wanted:
        return run(values, ports, sweep.results)
    needed = {*sweep.results, *sweep.config.algebra.sums} - outside
    solved = run(values, ports, tuple(sorted(needed)))
    (projected,) = pulled_back(project, (zero_ports(values, wanted),), solved)
    return pick(solved | projected, sweep.results)
