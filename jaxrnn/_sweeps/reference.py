"""The sweeps as `lax.scan`s over the cells' algebra: the reference, and right on any platform."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._algebra import Arrays, add, pick
from jaxrnn._flags import RESET, SKIP, where_flagged
from jaxrnn._sweeps import stages
from jaxrnn._sweeps.ports import PARAMETERS, SEQUENCES, Config, Sweep, group_rank, per_group

# `lax.scan`, with its options fixed.
Scan = Callable[..., tuple[Arrays, Arrays]]


def run(sweep: Sweep, unroll: int, values: Arrays, ports: Arrays) -> Arrays:
    steps = values["x"].shape[group_rank(values)]
    loop = functools.partial(
        lax.scan,
        reverse=sweep.config.reverse != (sweep.kind == "adjoint"),
        unroll=1 if jax.export.is_symbolic_dim(steps) else unroll,
    )

    def scan(values: Arrays, ports: Arrays, results: tuple[str, ...]) -> Arrays:
        one_group = {"forward": _forward, "tangent": _tangent, "adjoint": _adjoint}[sweep.kind]
        return per_group(functools.partial(one_group, sweep.config, loop, results))(values, ports)

    if sweep.kind == "forward":
        return scan(values, ports, sweep.results)
    return stages.project_outside(sweep, PARAMETERS | {"x"}, scan, values, ports)


def _forward(
    config: Config, loop: Scan, results: tuple[str, ...], values: Arrays, _: Arrays
) -> Arrays:
    cell = config.algebra
    # The sums are affine in x, so the map that projects tangents projects the values too.
    sums = stages.projections(config, values, pick(values, ("x", "b_z")))

    def step(state: Arrays, now: Arrays) -> Arrays:
        flags = now.get("flags")
        previous = {f"{s}_prev": where_flagged(flags, RESET, 0, state[s]) for s in cell.states}
        recurrent = _dot(config, previous["h_prev"], values["w_hh"])
        if "b_q" in values:
            recurrent += lax.broadcast_to_rank(values["b_q"], recurrent.ndim)
        new = cell.forward(add(pick(now, cell.sums), {cell.sums[-1]: recurrent}) | previous)
        return {name: where_flagged(flags, SKIP, state.get(name, 0), new[name]) for name in new}

    first = {s: values[f"{s}0"] for s in cell.states}
    return _scan_onward(loop, results, step, first, sums | pick(values, ("flags",)))


def _tangent(
    config: Config, loop: Scan, results: tuple[str, ...], values: Arrays, ports: Arrays
) -> Arrays:
    cell = config.algebra

    def step(state: Arrays, now: tuple[Arrays, Arrays]) -> Arrays:
        v, injected = now
        flags = v.get("flags")
        previous = {f"{s}_prev": where_flagged(flags, RESET, 0, state[s]) for s in cell.states}
        recurrent = _dot(config, previous["h_prev"], values["w_hh"])
        sums = add(pick(injected, cell.sums), {cell.sums[-1]: recurrent})
        sums = {
            name: where_flagged(flags, SKIP, 0, sums.get(name, jnp.zeros_like(recurrent)))
            for name in cell.sums
        }
        new = cell.tangent(v, sums | previous)
        new = {s: where_flagged(flags, SKIP, state[s], new[s]) for s in cell.states}
        return sums | add(new, pick(injected, cell.states))

    first = {s: ports.get(f"{s}0", jnp.zeros_like(values["h0"])) for s in cell.states}
    return _scan_onward(loop, results, step, first, _per_step(config, values, ports))


def _adjoint(
    config: Config, loop: Scan, results: tuple[str, ...], values: Arrays, ports: Arrays
) -> Arrays:
    cell = config.algebra

    def step(later: Arrays, now: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        v, injected = now
        flags = v.get("flags")
        state = add(later, pick(injected, cell.states))
        d = add(cell.adjoint(v, state), pick(injected, cell.sums))
        sums = {name: where_flagged(flags, SKIP, 0, d[name]) for name in cell.sums}
        d = add(d, {"h_prev": _dot(config, sums[cell.sums[-1]], values["w_hh"].T)})
        earlier = {
            s: where_flagged(flags, SKIP, state[s], where_flagged(flags, RESET, 0, d[f"{s}_prev"]))
            for s in cell.states
        }
        return earlier, pick(sums | state, results)

    last = {s: ports.get(f"{s}_last", jnp.zeros_like(values["h0"])) for s in cell.states}
    steps = _per_step(config, values, ports)
    first, sequences = loop(step, last, steps)
    return pick(sequences | {f"{s}0": first[s] for s in cell.states}, results)


def _dot(config: Config, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=config.precision)


def _per_step(config: Config, values: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
    """The values that a linearised step reads, and the terms injected at it."""
    previous = stages.previous_states(config, values, values.get("flags"), RESET)
    return pick(values, ("gates", "h", "c", "flags")) | previous, pick(ports, sorted(SEQUENCES))


def _scan_onward(
    loop: Scan,
    results: tuple[str, ...],
    step: Callable[..., Arrays],
    first: Arrays,
    steps: object,
) -> Arrays:
    def body(state: Arrays, now: object) -> tuple[Arrays, Arrays]:
        new = step(state, now)
        return pick(new, state), pick(new, results)

    last, sequences = loop(body, first, steps)
    return pick(sequences | {f"{s}_last": part for s, part in last.items()}, results)
