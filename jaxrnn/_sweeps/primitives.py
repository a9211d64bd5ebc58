"""The two primitives, `forward` and `linear`, and how they are called."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import partial_eval

from jaxrnn._algebra import Arrays
from jaxrnn._manual_axes import vary_alike
from jaxrnn._sweeps.ports import BAR, MOVED, Config, Sweep, result_shape, template

forward_p = Primitive("jaxrnn_forward")
linear_p = Primitive("jaxrnn_linear")
PRIMITIVES = (forward_p, linear_p)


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


@functools.partial(jax.jit, static_argnames="sweep")
def _compiled(*operands: jax.Array, sweep: Sweep) -> list[jax.Array]:
    return _primitive(sweep).bind(*operands, sweep=sweep)


def _run_eagerly(*operands: jax.Array, sweep: Sweep) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, sweep=sweep)


def _result_types(*operands: Any, sweep: Sweep) -> list[Any]:
    values, _ = sweep.named(operands)

    def result_type(name: str) -> Any:
        # Copying an operand's type carries its mesh axes over.
        like = values[template(name)]
        shape = result_shape(name, values)
        sharding = like.sharding.update(spec=like.sharding.spec[: len(shape)])
        return like.update(shape=shape, sharding=sharding, weak_type=False)

    return [result_type(name) for name in sweep.results]


def _drop_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Lets `checkpoint` skip the gates. What lies between `used` and the equation varies by JAX."""
    equation = rest[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    sweep = equation.params["sweep"]
    results = tuple(name for name, keep in zip(sweep.results, used, strict=True) if keep)
    return [True] * len(equation.invars), equation.replace(
        outvars=[var for var, keep in zip(equation.outvars, used, strict=True) if keep],
        params={"sweep": dataclasses.replace(sweep, results=results)},
    )


for primitive in PRIMITIVES:
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_result_types)
    partial_eval.dce_rules[primitive] = _drop_unused_results
