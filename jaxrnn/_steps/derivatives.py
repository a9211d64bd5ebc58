"""Derivative rules. A gradient and its derivative are `linear`; the next order is pure JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxrnn._algebra import Arrays, pick
from jaxrnn._primitives import nonzero, zero_tangent
from jaxrnn._steps import reference
from jaxrnn._steps.ports import BAR, Step
from jaxrnn._steps.primitives import bind, forward_p, linear_p


def register() -> None:
    ad.primitive_jvps[forward_p] = _forward_jvp
    ad.primitive_jvps[linear_p] = _linear_jvp
    ad.primitive_transposes[linear_p] = _linear_transpose


def _in_order(step: Step, outputs: Sequence[jax.Array], tangents: Arrays) -> list[Any]:
    return [
        tangents.get(name, zero_tangent(output))
        for name, output in zip(step.results, outputs, strict=True)
    ]


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, step: Step
) -> tuple[list[Any], list[Any]]:
    outputs = forward_p.bind(*primals, step=dataclasses.replace(step, operands_live_on=True))
    linear = dataclasses.replace(step, kind="linear", operands_live_on=False)
    d = bind(linear, step.named(primals)[0], nonzero(step.named(tangents)[0]), step.results)
    return outputs, _in_order(step, outputs, d)


def _linear_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, step: Step
) -> tuple[list[Any], list[Any]]:
    values, ports = step.named(primals)
    d_values, d_ports = map(nonzero, step.named(tangents))
    primal = dataclasses.replace(step, operands_live_on=True) if d_values else step
    outputs = linear_p.bind(*primals, step=primal)
    if d_values and step.pushes:
        _, d = jax.jvp(
            lambda v, p: reference.run(step, values | v, ports | p),
            (pick(values, d_values), pick(ports, d_ports)),
            (d_values, d_ports),
        )
    else:
        # A gradient's ports are the bars of its derivative.
        bars = {BAR + name: port for name, port in ports.items()} if d_values else {}
        derivative = dataclasses.replace(step, operands_live_on=False)
        d = bind(derivative, values | bars, d_values | d_ports, step.results)
    return outputs, _in_order(step, outputs, d)


def _linear_transpose(cotangents: Sequence[Any], *operands: Any, step: Step) -> list[Any]:
    values, ports = step.named(operands)
    wanted = [name for name, port in ports.items() if ad.is_undefined_primal(port)]
    results = bind(step, values, nonzero(dict(zip(step.results, cotangents, strict=True))), wanted)
    return [None] * len(values) + [results.get(name) for name in ports]
