"""The activations as custom calls to a vendor, and the rules that let JAX transform them.

The Jacobian is diagonal, so it is its own transpose: the backward call serves both modes. Only
the curvature, which the vendor lacks, is plain JAX.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad, batching, mlir

from jaxrnn._core.backend import Choice
from jaxrnn._core.mesh import device_count, placed_alike, sharding_attributes
from jaxrnn._ops.activation import formulas
from jaxrnn._ops.activation.formulas import ActivationSpec
from jaxrnn._ops.primitive import lower_by_platform, new_primitive

PIECE = 2**30  # elements in one call of the library, whose tensors must have under 2**31


def run(choice: Choice, function: ActivationSpec, *operands: jax.Array) -> jax.Array:
    """Returns the activation of `x`, or its gradient if given `x, y, dy[, accumulate]`."""
    return activation_p.bind(*placed_alike(operands), choice=choice, function=function)[0]


def _result_types(x: Any, *operands: Any, **params: Any) -> list[Any]:
    return [x.update(weak_type=False)]  # which carries its mesh axes over


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """Returns the result and its tangent, for a forward or a backward call.

    A backward call computes `accumulate + dy * f'(x)`. Its tangent has a term for `accumulate`, one
    for `x` and `y` (the curvature), and one for `dy`, which is another backward call.
    """
    function = params["function"]
    call = functools.partial(run, params["choice"], function)
    result = call(*primals)
    if len(primals) == 1:
        return [result], [call(*primals, result, *map(ad.instantiate_zeros, tangents))]
    x, y, dy, *_ = primals
    moves = [type(tangent) is not ad.Zero for tangent in tangents]
    total = [tangents[3]] if any(moves[3:]) else []  # empty while it is zero
    if any(moves[:2]):
        along = tuple(map(ad.instantiate_zeros, tangents[:2]))
        _, curvature = jax.jvp(lambda x, y: formulas.backward(function, x, y, dy), (x, y), along)
        total = [sum(total, curvature)]
    if moves[2] or not total:
        total = [call(x, y, ad.instantiate_zeros(tangents[2]), *total)]
    return [result], total


def _transpose(
    cotangents: Sequence[Any], *operands: Any, choice: Choice, function: ActivationSpec
) -> list[Any]:
    """Transposes a backward call, which is linear in `dy` and `accumulate`."""
    x, y, dy, *accumulate = operands
    given = ad.instantiate_zeros(cotangents[0])
    to_dy = run(choice, function, x, y, given) if ad.is_undefined_primal(dy) else None
    return [None, None, to_dy, *(given if ad.is_undefined_primal(a) else None for a in accumulate)]


def _batch(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[Any],
    *,
    choice: Choice,
    function: ActivationSpec,
) -> tuple[list[jax.Array], list[int | None]]:
    if len(set(dims)) == 1:
        return [run(choice, function, *operands)], [dims[0]]
    fronted = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    return [run(choice, function, *fronted)], [0]


def _lower(
    platform: str | None,
    context: Any,
    *operands: Any,
    choice: Choice,
    function: ActivationSpec,
    shardable: bool = False,
) -> Any:
    """Lowers the primitive as the vendor's custom call.

    XLA can keep any axis of a custom call sharded but the last. On a mesh the arrays therefore get
    a last axis of size 1, and the primitive is bound again with `shardable` set.
    """

    def with_one_more_axis(*arrays: jax.Array) -> list[jax.Array]:
        longer = (array[..., None] for array in arrays)
        (result,) = activation_p.bind(*longer, choice=choice, function=function, shardable=True)
        return [result[..., 0]]

    vendor, shape = choice.backend_for(platform, context).name, context.avals_in[0].shape
    # The parser of sharding rules takes no larger axis.
    if not shardable and device_count(context) > 1 and 0 < max(shape, default=0) < 2**31:
        return mlir.lower_fun(with_one_more_axis, multiple_results=True)(context, *operands)
    rule = jax.ffi.ffi_lowering(
        f"jaxrnn_{vendor}_activation_{'forward' if len(operands) == 1 else 'backward'}_v1",
        operand_output_aliases={3: 0} if len(operands) == 4 else None,
        extra_attributes=sharding_attributes(context, len(shape) - 1) if shardable else None,
    )
    coefficient, piece = np.float64(function.coefficient), np.int64(PIECE)
    return rule(context, *operands, name=function.name, coefficient=coefficient, piece=piece)


activation_p = new_primitive("jaxrnn_activation", _result_types)
ad.primitive_jvps[activation_p] = _jvp
ad.primitive_transposes[activation_p] = _transpose
batching.fancy_primitive_batchers[activation_p] = _batch
lower_by_platform(activation_p, _lower)
