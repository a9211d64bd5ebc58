"""The activations as custom calls to cuDNN, and the rules that let JAX transform them.

The Jacobian is diagonal, so it is its own transpose: the backward call serves both modes. Only
the curvature, which cuDNN lacks, comes from the reference.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxrnn import _cudnn
from jaxrnn._activation import reference
from jaxrnn._activation.reference import Function
from jaxrnn._mesh_axes import device_count, placed_alike, sharding_attributes
from jaxrnn._primitives import new_primitive
from jaxrnn._vendor import lowering

PIECE = 2**30  # elements in one call of cuDNN, whose tensors must have under 2**31


def forward(function: Function, x: jax.Array) -> jax.Array:
    return forward_p.bind(x, function=function)[0]


def backward(function: Function, *operands: jax.Array) -> jax.Array:
    """Of `x`, `y`, `dy` and any `accumulate`."""
    return backward_p.bind(*placed_alike(operands), function=function)[0]


def _result_types(x: Any, *operands: Any, **params: Any) -> list[Any]:
    return [x.update(weak_type=False)]  # which carries its mesh axes over


def _forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Function) -> Any:
    y = forward(function, *primals)
    return [y], [backward(function, *primals, y, *map(ad.instantiate_zeros, tangents))]


def _backward_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Function) -> Any:
    x, y, dy, *_ = primals
    moves = [type(tangent) is not ad.Zero for tangent in tangents]
    total = [tangents[3]] if any(moves[3:]) else []  # empty while it is zero
    if any(moves[:2]):
        along = tuple(map(ad.instantiate_zeros, tangents[:2]))
        _, curvature = jax.jvp(lambda x, y: reference.backward(function, x, y, dy), (x, y), along)
        total = [sum(total, curvature)]
    if moves[2] or not total:
        total = [backward(function, x, y, ad.instantiate_zeros(tangents[2]), *total)]
    return [backward(function, *primals)], total


def _backward_transpose(cotangents: Sequence[Any], *operands: Any, function: Function) -> list[Any]:
    x, y, dy, *accumulate = operands
    given = ad.instantiate_zeros(cotangents[0])
    to_dy = backward(function, x, y, given) if ad.is_undefined_primal(dy) else None
    return [None, None, to_dy, *(given if ad.is_undefined_primal(a) else None for a in accumulate)]


def _batch(
    run: Callable[..., jax.Array],
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    function: Function,
) -> tuple[list[jax.Array], list[int | None]]:
    if len(set(dims)) == 1:
        return [run(function, *operands)], [dims[0]]
    fronted = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    return [run(function, *fronted)], [0]


def _lower(
    primitive: Primitive, context: Any, *operands: Any, function: Function, shardable: bool = False
) -> Any:
    """XLA can keep any axis of a custom call sharded but the last, so a mesh gets one more."""

    def with_one_more_axis(*arrays: jax.Array) -> list[jax.Array]:
        longer = (array[..., None] for array in arrays)
        return [primitive.bind(*longer, function=function, shardable=True)[0][..., 0]]

    shape = context.avals_in[0].shape
    # The parser of sharding rules takes no larger axis.
    if not shardable and device_count(context) > 1 and 0 < max(shape, default=0) < 2**31:
        return mlir.lower_fun(with_one_more_axis, multiple_results=True)(context, *operands)
    rule = jax.ffi.ffi_lowering(
        f"{primitive.name}_v1",
        operand_output_aliases={3: 0} if len(operands) == 4 else None,
        extra_attributes=sharding_attributes(context, len(shape) - 1) if shardable else None,
    )
    coefficient, piece = np.float64(function.coefficient), np.int64(PIECE)
    return rule(context, *operands, name=function.name, coefficient=coefficient, piece=piece)


forward_p = new_primitive("jaxrnn_cudnn_activation_forward", _result_types)
backward_p = new_primitive("jaxrnn_cudnn_activation_backward", _result_types)

ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[backward_p] = _backward_jvp
ad.primitive_transposes[backward_p] = _backward_transpose
batching.fancy_primitive_batchers[forward_p] = functools.partial(_batch, forward)
batching.fancy_primitive_batchers[backward_p] = functools.partial(_batch, backward)
for _primitive in (forward_p, backward_p):
    lowering.define(_primitive, functools.partial(_lower, _primitive), lambda _: _cudnn.LIBRARY)
    jax.ffi.register_ffi_target_as_batch_partitionable(f"{_primitive.name}_v1")
