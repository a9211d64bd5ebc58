"""What this package's primitives have in common."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad


def new_primitive(name: str, result_types: Callable[..., list[Any]]) -> Primitive:
    """A primitive with a list of results and hashable parameters, which also runs outside `jit`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(result_types)
    return primitive


def nonzero(tangents: dict[str, Any]) -> dict[str, jax.Array]:
    return {name: tangent for name, tangent in tangents.items() if type(tangent) is not ad.Zero}


def zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def drop_unused_results(parameter: str, used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A `dce_rules` entry for a primitive whose one parameter is a dataclass naming its `results`.

    What lies between `used` and the equation varies by JAX.
    """
    equation = rest[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params[parameter]
    results = tuple(name for name, keep in zip(call.results, used, strict=True) if keep)
    return [True] * len(equation.invars), equation.replace(
        outvars=[var for var, keep in zip(equation.outvars, used, strict=True) if keep],
        params={parameter: dataclasses.replace(call, results=results)},
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: tuple[Any, ...], *operands: jax.Array) -> Any:
    return primitive.bind(*operands, **dict(params))


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, tuple(params.items()), *operands)
