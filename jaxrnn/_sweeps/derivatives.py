"""Derivative rules, under which the three sweeps are closed.

The derivative of a forward sweep is a tangent sweep. Differentiating `s = A s + E u` gives
`ds = A ds + E du + (dA s + dE u)`: the same sweep again, with one more term injected. Transposing
swaps tangent and adjoint.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxrnn._algebra import Arrays, add, pick
from jaxrnn._primitives import nonzero, zero_tangent
from jaxrnn._sweeps import second_order
from jaxrnn._sweeps.ports import BAR, MOVED, Sweep
from jaxrnn._sweeps.primitives import bind, forward_p, linear_p


def register() -> None:
    ad.primitive_jvps[forward_p] = _forward_jvp
    ad.primitive_jvps[linear_p] = _linear_jvp
    ad.primitive_transposes[linear_p] = _linear_transpose


def _in_order(sweep: Sweep, primals: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
    def tangent(name: str) -> Any:
        return tangents.get(name, zero_tangent(primals[name]))

    return [primals[name] for name in sweep.results], list(map(tangent, sweep.results))


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, sweep: Sweep
) -> tuple[list[Any], list[Any]]:
    saved = sweep.config.algebra.saved + sweep.config.algebra.states
    operands, _ = sweep.named(primals)
    outputs = bind(sweep, operands, {}, sweep.results + saved)
    values = {name: array for name, array in operands.items() if not name.startswith("b_")}
    ports = nonzero(sweep.named(tangents)[0])
    tangent_sweep = dataclasses.replace(sweep, kind="tangent")
    d = bind(tangent_sweep, values | pick(outputs, saved), ports, sweep.results)
    return _in_order(sweep, outputs, d)


def _linear_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, sweep: Sweep
) -> tuple[list[Any], list[Any]]:
    values, ports = sweep.named(primals)
    d_values, d_ports = map(nonzero, sweep.named(tangents))
    if d_values and second_order.is_extended(sweep):
        outputs, d = jax.jvp(
            lambda v, p: second_order.expand(sweep, values | v, ports | p),
            (pick(values, d_values), pick(ports, d_ports)),
            (d_values, d_ports),
        )
        return _in_order(sweep, outputs, d)

    config, is_adjoint = sweep.config, sweep.kind == "adjoint"
    read = second_order.values_read(config, sweep.results if is_adjoint else sweep.ports)
    d_values = pick(d_values, sorted(read))
    unknowns = second_order.unknowns(sweep) if d_values else ()
    outputs = bind(sweep, values, ports, sweep.results + unknowns)
    solution = pick(outputs, unknowns)
    if is_adjoint:
        values |= {BAR + name: array for name, array in solution.items()}
        d_ports |= {MOVED + name: tangent for name, tangent in d_values.items()}
    elif d_values:
        _, injected = jax.jvp(
            lambda moving: second_order.right_hand_side(config, values | moving, solution, ports),
            (pick(values, d_values),),
            (d_values,),
        )
        d_ports = add(d_ports, injected)
    return _in_order(sweep, outputs, bind(sweep, values, d_ports, sweep.results) if d_ports else {})


def _linear_transpose(cotangents: Sequence[Any], *operands: Any, sweep: Sweep) -> list[Any]:
    values, ports = sweep.named(operands)
    wanted = [name for name, port in ports.items() if ad.is_undefined_primal(port)]
    given = nonzero(dict(zip(sweep.results, cotangents, strict=True)))
    if sweep.kind == "adjoint":  # a zero cotangent of a result leaves some values unread
        read = {MOVED + name for name in second_order.values_read(sweep.config, given)}
        wanted = [name for name in wanted if name in read or not name.startswith(MOVED)]
    transpose = dataclasses.replace(sweep, kind="tangent" if sweep.kind == "adjoint" else "adjoint")
    results = bind(transpose, values, given, wanted) if given and wanted else {}
    return [None] * len(values) + [results.get(name) for name in ports]
