"""Helpers for defining this package's JAX primitives."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxrnn._core.arrays import Arrays
from jaxrnn._core.backend import Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.devices import GPU_PLATFORMS

Item = TypeVar("Item")
# Such a function maps named primals and named linear inputs to named results.
NamedFunction: TypeAlias = Callable[[Arrays, Arrays], Arrays]
# A second derivative names the cotangent of `h` as `bar_h`, and the tangent of a residual `h` as
# `moved_h`. Exported programs hold these prefixes, so they cannot change.
COTANGENT, TANGENT = "bar_", "moved_"


def new_primitive(name: str, result_types: Callable[..., list[Any]]) -> Primitive:
    """Returns a new primitive with a list of results, which also runs outside `jit`.

    Its parameters must be hashable.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(result_types)
    return primitive


def lower_by_platform(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(platform, context, *operands, **params)` as the lowering on every platform.

    `platform` is "cpu", "cuda", "rocm", or None for any other. So one trace runs on any device.
    """

    def lower(platform: str | None, context: Any, *operands: Any, **params: Any) -> Any:
        with with_types_of(context.avals_in):
            return rule(platform, context, *operands, **params)

    for platform in (None, "cpu", *GPU_PLATFORMS):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


def with_types_of(values: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that allows 64-bit types, if one of the values has such a type.

    A rule may run after the user's own `enable_x64` block has ended.
    """
    is_wide = any(value.dtype in (jnp.float64, jnp.int64, jnp.uint64) for value in values)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def nonzero(tangents: dict[str, Any]) -> Arrays:
    """Returns the tangents that are not symbolic zeros."""
    return {name: tangent for name, tangent in tangents.items() if type(tangent) is not ad.Zero}


def zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class NamedCall:
    """The parameter `call` of a primitive whose operands and results are named and optional.

    The operands are the primals and then the linear inputs. A forward call has only primals. A
    linear call's primals are the residuals of a forward one, and fix the map that it applies to
    its linear inputs. An absent linear input is zero, so no zeros are ever built.
    """

    kind: str
    cell: Cell
    choice: Choice
    primals: tuple[str, ...] = ()
    linear: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    def named(self, operands: Sequence[Item]) -> tuple[dict[str, Item], dict[str, Item]]:
        """Splits the operands into a dict of the primals and a dict of the linear inputs.

        It serves any list that has an item for each operand, such as their tangents or types.
        """
        count = len(self.primals)
        return (
            dict(zip(self.primals, operands[:count], strict=True)),
            dict(zip(self.linear, operands[count:], strict=True)),
        )

    def with_operands(
        self, primals: Arrays, linear: Arrays, results: Iterable[str]
    ) -> tuple[Self, list[jax.Array]]:
        """Returns a call like this one for other operands and results, and its list of operands."""
        call = dataclasses.replace(
            self,
            primals=tuple(sorted(primals)),
            linear=tuple(sorted(linear)),
            results=tuple(sorted(set(results))),
        )
        operands = [primals[name] for name in call.primals] + [linear[name] for name in call.linear]
        return call, operands

    def in_order(self, results: Arrays) -> list[jax.Array]:
        """Returns named results as the list that the primitive gives."""
        return [results[name] for name in self.results]

    def jvp_results(self, outputs: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        """Returns the two lists that a JVP rule gives.

        An absent tangent becomes a symbolic zero.
        """
        zeros: Any = {name: zero_tangent(outputs[name]) for name in self.results}
        return self.in_order(outputs), self.in_order(zeros | tangents)

    def lower_as(self, function: NamedFunction, context: Any, *operands: Any) -> Any:
        """Lowers the call by tracing `function(primals, linear)`, which computes its results."""
        rule = mlir.lower_fun(lambda *a: self.in_order(function(*self.named(a))), True)
        return rule(context, *operands)

    def __repr__(self) -> str:
        inputs = " ".join(self.linear or self.primals)
        return f"{self.cell.name}_{self.kind}({inputs} -> {' '.join(self.results)})"


def drop_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Removes the unused results from an equation, as the `dce_rules` entry of a `NamedCall`.

    The arguments before `equation` differ between JAX versions, so only the last is read.
    """
    equation = rest[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    results = tuple(name for name, keep in zip(call.results, used, strict=True) if keep)
    return [True] * len(equation.invars), equation.replace(
        outvars=[var for var, keep in zip(equation.outvars, used, strict=True) if keep],
        params={"call": dataclasses.replace(call, results=results)},
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: tuple[Any, ...], *operands: jax.Array) -> Any:
    return primitive.bind(*operands, **dict(params))


def _run_eagerly(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    """Runs a primitive outside `jit` by compiling it alone, and honours JAX's checks for NaN."""
    watched = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
    if not any(watched.values()):
        with jax.disable_jit(False):
            return _compiled(primitive, tuple(params.items()), *operands)
    # To locate a NaN, `jit` runs its function again eagerly, which would come back here for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(primitive, tuple(params.items()), *operands)
        for value, is_bad in (("nan", jnp.isnan), ("inf", jnp.isinf)):
            if watched[value] and any(is_bad(array).any() for array in results):
                raise FloatingPointError(f"invalid value ({value}) encountered in {primitive.name}")
    return results
