"""The two primitives, `forward` and `linear`, and how they are called."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import partial_eval

from jaxrnn._algebra import Arrays
from jaxrnn._mesh_axes import vary_alike
from jaxrnn._primitives import drop_unused_results, new_primitive
from jaxrnn._sweeps.ports import BAR, MOVED, Config, Sweep, result_shape, template


def bind(sweep: Sweep, values: Arrays, ports: Arrays, results: Iterable[str]) -> Arrays:
    """Calls a sweep of the kind and config of `sweep`, on other operands and for other results."""
    results = set(results)
    if not any(name.startswith(MOVED) for name in (*ports, *results)):
        values = {name: array for name, array in values.items() if not name.startswith(BAR)}
    sweep = dataclasses.replace(
        sweep,
        values=tuple(sorted(values)),
        ports=tuple(sorted(ports)),
        results=tuple(sorted(results)),
    )
    operands = [values[name] for name in sweep.values] + [ports[name] for name in sweep.ports]
    outputs = _primitive(sweep).bind(*vary_alike(operands), sweep=sweep)
    return dict(zip(sweep.results, outputs, strict=True))


def forward(config: Config, values: Arrays, results: Iterable[str]) -> Arrays:
    return bind(Sweep("forward", config, (), (), ()), values, {}, results)


def _primitive(sweep: Sweep) -> Primitive:
    return forward_p if sweep.kind == "forward" else linear_p


def _result_types(*operands: Any, sweep: Sweep) -> list[Any]:
    values, _ = sweep.named(operands)

    def result_type(name: str) -> Any:
        # Copying an operand's type carries its mesh axes over.
        like = values[template(name)]
        shape = result_shape(name, values)
        sharding = like.sharding.update(spec=like.sharding.spec[: len(shape)])
        return like.update(shape=shape, sharding=sharding, weak_type=False)

    return [result_type(name) for name in sweep.results]


forward_p = new_primitive("jaxrnn_forward", _result_types)
linear_p = new_primitive("jaxrnn_linear", _result_types)
PRIMITIVES = (forward_p, linear_p)

for primitive in PRIMITIVES:  # lets `checkpoint` skip the gates
    partial_eval.dce_rules[primitive] = functools.partial(drop_unused_results, "sweep")
