"""The sweep primitive, and the names of its operands and results.

A sweep runs one direction of one layer over all T steps. A forward sweep computes the values, a
tangent sweep their JVP, and an adjoint sweep their VJP. One call can run several groups, each with
its own weights, as `vmap` over weights needs. `flags` marks the steps that are skipped or reset
(`_core/flags.py`).

With `*G` the group axes (one set of weights each), `*B` the batch axes and N = gates*H:

    w_ih [*G, I, N]   w_hh [*G, H, N]   b_z, b_q [*G, N]           parameters
    x [*G, T, *B, I]   z, q [*G, T, *B, N]   gates [*G, T, *B, saved*H]
    h, c [*G, T, *B, H]   flags [*G, T, *B]                        sequences
    h0, c0, h_last, c_last [*G, *B, H]                             boundary states

`h` and `c` are the carried state, so a skipped step repeats them; `z`, `q` and `gates` are zero
there. `_core/cell.py` explains those three. The forward sweep may take a `z` to add to `b_z`.

Any operand but the primal `h0` may have size 1 along a group axis, and those groups then share it.
Results always have every group.

The tangent sweep maps tangents of the forward sweep's operands, and terms added to z, q, h and c at
each step, to the tangents of z, q, h, c, h_last and c_last. The adjoint sweep is its transpose.
`second_order.py` adds a few more names.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from jaxrnn._core.arrays import Arrays, cast
from jaxrnn._core.backend import Backend
from jaxrnn._core.mesh import vary_alike
from jaxrnn._ops.primitive import (
    COTANGENT,
    TANGENT,
    NamedCall,
    NamedFunction,
    drop_unused_results,
    lower_by_platform,
    new_primitive,
)

PARAMETERS = frozenset({"w_ih", "w_hh", "b_z", "b_q"})
SEQUENCES = frozenset({"x", "z", "q", "gates", "h", "c", "flags"})
MATRICES = ("w_ih", "w_hh")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Sweep(NamedCall):
    """The parameters of one call of the primitive. `kind` is "forward", "tangent" or "adjoint"."""

    reverse: bool
    precision: Any
    factor_type: Any  # `Backend.factor_type` of the back end that traces or lowers it
    partitioned: bool = False  # set while lowering, once the batch has been cut into groups
    has_padding: bool = False  # whether a forward sweep's x may hold NaN at skipped steps
    # Two hints, which change no result. They let a lowering undo a transposition or a conversion
    # of its operands, so that XLA cancels the pair.
    batch_major: int = 0  # how many batch axes came before T in the user's x
    narrow: tuple[str, ...] = ()  # the matrices that were bfloat16

    def time_axis(self, name: str, rank: int) -> int:
        """Returns where T lies in the user's order of axes, after `rank` group axes."""
        follows_users_layout = stem(name) in ("x", "z", "h")
        return rank + self.batch_major if follows_users_layout else rank

    def as_given(self, name: str, array: jax.Array, rank: int) -> jax.Array:
        """Returns the array with its axes in the order in which the user's arrays have them."""
        axis = self.time_axis(name, rank)
        return array if axis == rank else jnp.moveaxis(array, rank, axis)

    def time_major(self, name: str, array: jax.Array, rank: int) -> jax.Array:
        """Undoes `as_given`, and so returns the array with T before the batch axes."""
        axis = self.time_axis(name, rank)
        return array if axis == rank else jnp.moveaxis(array, axis, rank)

    def dot(self, left: jax.Array, right: jax.Array, axes: Any = 1) -> jax.Array:
        """Returns a product at the sweep's precision, with its factors rounded to `factor_type`.

        The result passes through that type too, so that the transposed products are as narrow.
        """
        a, b = cast((left, right), self.factor_type or left.dtype)
        return jnp.tensordot(a, b, axes, precision=self.precision).astype(left.dtype)

    def bind(self, primals: Arrays, linear: Arrays, results: Iterable[str]) -> Arrays:
        """Runs a sweep like this one, on other operands and for other results."""
        results = set(results)
        if not any(name.startswith(TANGENT) for name in (*linear, *results)):
            primals = {name: a for name, a in primals.items() if not name.startswith(COTANGENT)}
        sweep, operands = self.with_operands(primals, linear, results)
        outputs = sweep_p.bind(*vary_alike(operands), call=sweep)
        return dict(zip(sweep.results, outputs, strict=True))

    def shape_of(self, name: str, primals: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the shape of the named array when every group has its own."""
        name, rank = stem(name), group_rank(primals)
        hidden, columns = primals["w_hh"].shape[-2:]
        groups = primals["h0"].shape[:rank]
        if name in (*MATRICES, "x", "flags"):
            return (*groups, *primals[name].shape[rank:])
        if name in PARAMETERS:
            return (*groups, columns)
        if name in SEQUENCES:
            widths = {"z": columns, "q": columns, "gates": self.cell.saved * hidden}
            return (*groups, *primals["x"].shape[rank:-1], widths.get(name, hidden))
        return tuple(primals["h0"].shape)

    def type_of(self, name: str, primals: dict[str, Any]) -> Any:
        """Returns the type of a result, from those of the primals, which carry the mesh axes."""
        like, shape = primals[template(name)], self.shape_of(name, primals)
        rank = group_rank(primals)
        spec = (*primals["h0"].sharding.spec[:rank], *like.sharding.spec[rank : len(shape)])
        return like.update(shape=shape, sharding=like.sharding.update(spec=spec), weak_type=False)

    def spread(self, arrays: Arrays, primals: Arrays) -> Arrays:
        """Returns the arrays broadcast, so that each group has a copy of what the groups share."""
        return {n: jnp.broadcast_to(a, self.shape_of(n, primals)) for n, a in arrays.items()}


def stem(name: str) -> str:
    """Returns a name without the prefix that a second derivative gives it: "h" for "bar_h"."""
    return name.removeprefix(COTANGENT).removeprefix(TANGENT)


def template(name: str) -> str:
    """Returns the primal whose leading axes, and so whose sharding, the named array has."""
    if stem(name) in PARAMETERS:
        return "w_hh"
    return "x" if stem(name) in SEQUENCES else "h0"


def group_rank(primals: dict[str, Any]) -> int:
    """Returns the number of group axes."""
    return len(primals["w_hh"].shape) - 2


def per_group(function: NamedFunction, rank: int | None = None) -> NamedFunction:
    """Extends a function written for one set of weights over the group axes, copying nothing.

    `rank` is the number of group axes that are left to map, and by default all of them.
    """

    def grouped(primals: Arrays, linear: Arrays) -> Arrays:
        axes_left = group_rank(primals) if rank is None else rank
        if not axes_left:
            return function(primals, linear)
        # An array of size 1 along this axis is shared. If all are, `vmap` must still map some.
        arrays = primals, linear
        has_several = any(array.shape[0] != 1 for array in jax.tree.leaves(arrays))
        in_axes = jax.tree.map(lambda a: None if has_several and a.shape[0] == 1 else 0, arrays)
        squeezed = jax.tree.map(lambda a, axis: a if axis == 0 else a.squeeze(0), arrays, in_axes)
        return jax.vmap(per_group(function, axes_left - 1), in_axes)(*squeezed)

    return grouped


def _result_types(*operands: Any, call: Sweep) -> list[Any]:
    return [call.type_of(name, call.named(operands)[0]) for name in call.results]


def _lower(platform: str | None, context: Any, *operands: Any, call: Sweep) -> Any:
    def lower_on(backend: Backend) -> Any:
        sweep = dataclasses.replace(call, factor_type=backend.factor_type)
        return backend.lower_sweep(sweep, platform, context, *operands)

    return call.choice.lower(platform, context, lower_on)


sweep_p = new_primitive("jaxrnn_sweep", _result_types)
lower_by_platform(sweep_p, _lower)
partial_eval.dce_rules[sweep_p] = drop_unused_results  # lets `checkpoint` skip the gates
