"""The ports that only second derivatives use, in terms of sweeps without them.

`gates` is one more result of the tangent sweep, and so one more port of the adjoint.

`moved_<value>` is a tangent of one of the adjoint's values. At those ports the adjoint is the
derivative of an earlier adjoint, whose solution it takes as the values `bar_h`, `bar_z` and so on.
The tangent sweep, being the transpose, has them as results.

All this is elementwise work and products around a plain sweep. It belongs to the primitive so that
a kernel can do it on the way, which halves a gradient penalty's memory traffic.
"""

import functools
from collections.abc import Iterable

import jax

from jaxrnn._algebra import Arrays, add, pick
from jaxrnn._sweeps import stages
from jaxrnn._sweeps.ports import BAR, MOVED, Config, Sweep, per_group
from jaxrnn._sweeps.primitives import bind

# The ports that a linear sweep combines with its values, and the values concerned.
_WEIGHTED = {"x": ("w_ih",), "w_ih": ("x",), "w_hh": ("h", "h0"), "h0": (), "c0": ()}


def is_extended(sweep: Sweep) -> bool:
    return sweep.kind != "forward" and any(map(_is_extra, sweep.ports + sweep.results))


def unknowns(sweep: Sweep) -> tuple[str, ...]:
    """What the derivative of a linear sweep needs of its solution.

    An adjoint's sums are large, and follow from its states unless something was added to them.
    """
    cell = sweep.config.algebra
    derivable = sweep.kind == "adjoint" and not set(cell.sums) & set(sweep.ports)
    return cell.states if derivable else cell.sums + cell.states


def values_read(config: Config, sources: Iterable[str]) -> set[str]:
    """The values that a linear sweep depends on, given the tangent's ports or adjoint's results."""
    weighted = (value for name in sources for value in _WEIGHTED.get(name, ()))
    return {"w_hh", *config.algebra.reads, *weighted}


def right_hand_side(config: Config, values: Arrays, solution: Arrays, ports: Arrays) -> Arrays:
    """`stages.right_hand_side` over groups."""
    ports = pick(ports, _WEIGHTED)

    def one_group(values: Arrays, both: Arrays) -> Arrays:
        return stages.right_hand_side(config, values, pick(both, solution), pick(both, ports))

    return per_group(one_group)(values, solution | ports)


def expand(sweep: Sweep, values: Arrays, ports: Arrays) -> Arrays:
    bars = _without_prefix(values, BAR)
    values = {name: array for name, array in values.items() if not name.startswith(BAR)}
    if bars and "z" not in bars:
        bars |= per_group(functools.partial(stages.adjoint_sums, sweep.config))(values, bars)
    return (_tangent if sweep.kind == "tangent" else _adjoint)(sweep, values, bars, ports)


def _tangent(sweep: Sweep, values: Arrays, bars: Arrays, ports: Arrays) -> Arrays:
    config, cell = sweep.config, sweep.config.algebra
    moved = [name.removeprefix(MOVED) for name in sweep.results if name.startswith(MOVED)]
    needed = cell.sums + (cell.states if moved else ())
    plain = [name for name in sweep.results if not _is_extra(name)]
    results = bind(sweep, values, ports, [*plain, *needed])
    if "gates" in sweep.results:
        results |= cell.saved_tangent(values, results)
    if moved:
        solution = pick(results, needed)
        (gradients,) = stages.pulled_back(
            lambda moving: right_hand_side(config, values | moving, solution, ports),
            (pick(values, moved),),
            bars,
        )
        results |= {MOVED + name: gradient for name, gradient in gradients.items()}
    return pick(results, sweep.results)


def _adjoint(sweep: Sweep, values: Arrays, bars: Arrays, ports: Arrays) -> Arrays:
    config, cell = sweep.config, sweep.config.algebra
    inputs = {name: port for name, port in ports.items() if not _is_extra(name)}
    direct: Arrays = {}
    if "gates" in ports:
        saved_tangent = functools.partial(cell.saved_tangent, values)
        examples = (stages.zero_ports(values, cell.sums),)
        inputs = add(inputs, *stages.pulled_back(saved_tangent, examples, ports))
    if moved := _without_prefix(ports, MOVED):
        examples_of_results = stages.zero_ports(values, _WEIGHTED.keys() & sweep.results)

        def transposed(moving: Arrays) -> tuple[Arrays, Arrays]:
            function = functools.partial(right_hand_side, config, values | moving)
            return stages.pulled_back(function, (bars, examples_of_results), bars)

        _, (injected, direct) = jax.jvp(transposed, (pick(values, moved),), (moved,))
        inputs = add(inputs, injected)
    return add(bind(sweep, values, inputs, sweep.results), direct)


def _is_extra(name: str) -> bool:
    return name == "gates" or name.startswith(MOVED)


def _without_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {k.removeprefix(prefix): array for k, array in arrays.items() if k.startswith(prefix)}
