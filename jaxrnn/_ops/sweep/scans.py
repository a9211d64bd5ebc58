"""Computes the three sweeps as `lax.scan`s over a cell's formulas.

This is the reference back end's lowering, and it defines what the primitive means. `primitive.py`
explains the sweeps and the arrays' names.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Arrays, add, pick
from jaxrnn._core.cell import affine
from jaxrnn._core.flags import RESET, SKIP, where_flagged
from jaxrnn._ops.sweep import linearised
from jaxrnn._ops.sweep.primitive import PARAMETERS, SEQUENCES, Sweep, group_rank, per_group

# This is `lax.scan` with its options fixed, or `_once`.
Scan = Callable[..., tuple[Arrays, Arrays]]


def run(sweep: Sweep, primals: Arrays, linear: Arrays, *, unroll: int, hoists: bool) -> Arrays:
    """Returns a sweep's results. With `hoists`, all of `x @ w_ih` is computed before the loop."""
    steps = primals["x"].shape[group_rank(primals)]
    loop: Scan = _once
    if steps != 1:
        reverse = not sweep.reverse if sweep.kind == "adjoint" else sweep.reverse
        unroll = 1 if jax.export.is_symbolic_dim(steps) else unroll
        loop = functools.partial(lax.scan, reverse=reverse, unroll=unroll)

    def scan(primals: Arrays, linear: Arrays, results: tuple[str, ...]) -> Arrays:
        one_group: Callable[..., Arrays] = _tangent if sweep.kind == "tangent" else _adjoint
        if sweep.kind == "forward":
            one_group = functools.partial(_forward, hoists)
        return per_group(functools.partial(one_group, sweep, loop, results))(primals, linear)

    if sweep.kind == "forward":
        return scan(primals, linear, sweep.results)
    return linearised.project_outside(sweep, PARAMETERS | {"x"}, scan, primals, linear)


def _once(body: Scan, first: Arrays, steps: object) -> tuple[Arrays, Arrays]:
    """Stands in for `lax.scan` when there is only one step.

    The body gets arrays that keep their time axis of size 1. That matches the axis of layers in a
    network's state, and so spares reshapes that would hinder XLA's fusion.
    """
    last, sequences = body({name: part[None] for name, part in first.items()}, steps)
    return {name: part[0] for name, part in last.items()}, sequences


def _forward(
    hoists: bool, sweep: Sweep, loop: Scan, results: tuple[str, ...], primals: Arrays, _: Arrays
) -> Arrays:
    """Returns the results of a forward sweep, for one set of weights."""
    cell = sweep.cell

    def projected(given: Arrays) -> Arrays:
        if "x" not in given:
            return given
        z = affine(sweep.dot, given["x"], primals["w_ih"], primals.get("b_z"))
        return add({"z": z}, pick(given, ("z", "flags")))

    def step(state: Arrays, now: Arrays) -> Arrays:
        now = projected(now)
        flags = now.get("flags")
        previous = {f"{s}_prev": where_flagged(flags, RESET, 0, state[s]) for s in cell.states}
        recurrent = sweep.dot(previous["h_prev"], primals["w_hh"])
        if "b_q" in primals:
            recurrent += lax.broadcast_to_rank(primals["b_q"], recurrent.ndim)
        new = cell.forward(add(pick(now, cell.sums), {cell.sums[-1]: recurrent}) | previous)
        return {name: where_flagged(flags, SKIP, state.get(name, 0), new[name]) for name in new}

    first = {s: primals[f"{s}0"] for s in cell.states}
    given = pick(primals, ("x", "z", "flags"))
    return _scan_onward(loop, results, step, first, projected(given) if hoists else given)


def _tangent(
    sweep: Sweep, loop: Scan, results: tuple[str, ...], primals: Arrays, linear: Arrays
) -> Arrays:
    """Returns the results of a tangent sweep, for one set of weights."""
    cell = sweep.cell

    def step(state: Arrays, now: tuple[Arrays, Arrays]) -> Arrays:
        v, injected = now
        flags = v.get("flags")
        previous = {f"{s}_prev": where_flagged(flags, RESET, 0, state[s]) for s in cell.states}
        recurrent = sweep.dot(previous["h_prev"], primals["w_hh"])
        if loop is _once and "h0" not in linear:  # XLA would multiply the zeros
            recurrent = jnp.zeros_like(recurrent)
        sums = add(pick(injected, cell.sums), {cell.sums[-1]: recurrent})
        sums = {
            name: where_flagged(flags, SKIP, 0, sums.get(name, jnp.zeros_like(recurrent)))
            for name in cell.sums
        }
        new = cell.tangent(v, sums | previous)
        new = {s: where_flagged(flags, SKIP, state[s], new[s]) for s in cell.states}
        return sums | add(new, pick(injected, cell.states))

    first = {s: linear.get(f"{s}0", jnp.zeros_like(primals["h0"])) for s in cell.states}
    return _scan_onward(loop, results, step, first, _per_step(sweep, primals, linear))


def _adjoint(
    sweep: Sweep, loop: Scan, results: tuple[str, ...], primals: Arrays, linear: Arrays
) -> Arrays:
    """Returns the results of an adjoint sweep, for one set of weights.

    It takes the steps in the opposite order, and carries the cotangents of the states.
    """
    cell = sweep.cell

    def step(later: Arrays, now: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        v, injected = now
        flags = v.get("flags")
        state = add(later, pick(injected, cell.states))
        d = add(cell.adjoint(v, state), pick(injected, cell.sums))
        sums = {name: where_flagged(flags, SKIP, 0, d[name]) for name in cell.sums}
        d = add(d, {"h_prev": sweep.dot(sums[cell.sums[-1]], primals["w_hh"].T)})
        earlier = {
            s: where_flagged(flags, SKIP, state[s], where_flagged(flags, RESET, 0, d[f"{s}_prev"]))
            for s in cell.states
        }
        return earlier, pick(sums | state, results)

    last = {s: linear.get(f"{s}_last", jnp.zeros_like(primals["h0"])) for s in cell.states}
    steps = _per_step(sweep, primals, linear)
    first, sequences = loop(step, last, steps)
    return pick(sequences | {f"{s}0": first[s] for s in cell.states}, results)


def _per_step(sweep: Sweep, primals: Arrays, linear: Arrays) -> tuple[Arrays, Arrays]:
    """Returns the residuals that each linearised step reads, and the terms to add at it."""
    previous = linearised.previous_states(sweep, primals, primals.get("flags"), RESET)
    return pick(primals, ("gates", "h", "c", "flags")) | previous, pick(linear, sorted(SEQUENCES))


def _scan_onward(
    loop: Scan,
    results: tuple[str, ...],
    step: Callable[..., Arrays],
    first: Arrays,
    steps: object,
) -> Arrays:
    """Scans the step of a forward or tangent sweep, and returns the named results."""

    def body(state: Arrays, now: object) -> tuple[Arrays, Arrays]:
        new = step(state, now)
        return pick(new, state), pick(new, results)

    last, sequences = loop(body, first, steps)
    return pick(sequences | {f"{s}_last": part for s, part in last.items()}, results)
