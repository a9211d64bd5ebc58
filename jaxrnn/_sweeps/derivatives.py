"""Derivative rules, under which the three sweeps are closed.

The derivative of a forward sweep is a tangent sweep. Differentiating `s = A s + E u` gives
`ds = A ds + E du + (dA s + dE u)`: the same sweep again, with one more term injected. Transposing
swaps tangent and adjoint.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxrnn._algebra import Arrays
from jaxrnn._sweeps import stages
from jaxrnn._sweeps.ports import Config, Sweep, per_group
from jaxrnn._sweeps.primitives import bind, forward_p, linear_p

# The ports that a linear sweep combines with its values on their way in or out.
_WEIGHTED_PORTS = ("x", "w_ih", "w_hh", "h0", "c0")


def register() -> None:
    ad.primitive_jvps[forward_p] = _forward_jvp
    ad.primitive_jvps[linear_p] = _linear_jvp
    ad.primitive_transposes[linear_p] = _linear_transpose


def _nonzero(tangents: dict[str, Any]) -> Arrays:
    return {name: tangent for name, tangent in tangents.items() if type(tangent) is not ad.Zero}


def _in_order(sweep: Sweep, primals: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
    return [primals[name] for name in sweep.results], [tangents[name] for name in sweep.results]


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, sweep: Sweep
) -> tuple[list[Any], list[Any]]:
    cell = sweep.config.algebra
    operands, _ = sweep.named(primals)
    outputs = bind(sweep, operands, {}, {*sweep.results, *cell.saved, *cell.states})
    values = {name: array for name, array in operands.items() if not name.startswith("b_")}
    values |= stages.pick(outputs, cell.saved + cell.states)
    wants_saved = any(name in sweep.results for name in cell.saved)
    wanted = (set(sweep.results) - set(cell.saved)) | set(cell.sums if wants_saved else ())
    tangent_sweep = dataclasses.replace(sweep, kind="tangent")
    d = bind(tangent_sweep, values, _nonzero(sweep.named(tangents)[0]), wanted)
    return _in_order(sweep, outputs, d | cell.saved_tangent(values, d) if wants_saved else d)


def _linear_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, sweep: Sweep
) -> tuple[list[Any], list[Any]]:
    values, ports = sweep.named(primals)
    d_values, d_ports = map(_nonzero, sweep.named(tangents))
    if not d_values:
        outputs = bind(sweep, values, ports, sweep.results)
        return _in_order(sweep, outputs, bind(sweep, values, d_ports, sweep.results))

    config = sweep.config
    unknowns = config.algebra.sums + config.algebra.states
    outputs = bind(sweep, values, ports, sweep.results + unknowns)
    solution = stages.pick(outputs, unknowns)

    def terms(moving: Arrays) -> tuple[Arrays, Arrays]:
        """What depends on the values: terms inside the recurrence, and terms of the results."""
        if sweep.kind == "adjoint":
            weighted = [name for name in sweep.results if name in _WEIGHTED_PORTS]
            examples = solution, stages.zero_ports(values, weighted)
            right_hand_side = functools.partial(_right_hand_side, config, values | moving)
            return stages.transposed(right_hand_side, examples, solution)
        weighted_ports = stages.pick(ports, _WEIGHTED_PORTS)
        return _right_hand_side(config, values | moving, solution, weighted_ports), {}

    _, (injected, direct) = jax.jvp(terms, (stages.pick(values, d_values),), (d_values,))
    d = bind(sweep, values, stages.add(d_ports, injected), sweep.results)
    return _in_order(sweep, outputs, stages.add(d, direct))


def _right_hand_side(config: Config, values: Arrays, solution: Arrays, ports: Arrays) -> Arrays:
    def one_group(values: Arrays, both: Arrays) -> Arrays:
        solved, given = stages.pick(both, solution), stages.pick(both, ports)
        return stages.right_hand_side(config, values, solved, given)

    return per_group(one_group)(values, solution | ports)


def _linear_transpose(cotangents: Sequence[Any], *operands: Any, sweep: Sweep) -> list[Any]:
    values, ports = sweep.named(operands)
    wanted = [name for name, port in ports.items() if ad.is_undefined_primal(port)]
    given = _nonzero(dict(zip(sweep.results, cotangents, strict=True)))
    transpose = dataclasses.replace(sweep, kind="tangent" if sweep.kind == "adjoint" else "adjoint")
    results = bind(transpose, values, given, wanted) if given and wanted else {}
    return [None] * len(values) + [results.get(name) for name in ports]
