"""The custom calls to the handlers in `lib/cudnn`."""

from typing import Any

import jax
import numpy as np

from jaxrnn._cudnn import plan
from jaxrnn._vendor import Inputs, Outputs, Spec


def forward(spec: Spec, inputs: Inputs, training: bool) -> tuple[Outputs, jax.Array]:
    x, sizes = inputs.x, spec.sizes
    y = jax.ShapeDtypeStruct((*x.shape[:2], sizes.directions * sizes.output), x.dtype)
    saved = plan.reserve_bytes(spec.formula.cell, sizes, x) if training else 0
    types = y, _like(inputs.h0), _like(inputs.c0), jax.ShapeDtypeStruct((saved,), np.uint8)
    call = jax.ffi.ffi_call("jaxrnn_cudnn_forward_v1", types)
    *outputs, reserve = call(*inputs, **_attributes(spec, x, training))
    return Outputs(*outputs), reserve


def backward(
    spec: Spec,
    inputs: Inputs,
    y: jax.Array,
    reserve: jax.Array,
    cotangents: Outputs,
    wants_dw: bool,
) -> list[jax.Array]:
    dw = jax.ShapeDtypeStruct(inputs.w.shape if wants_dw else (0,), inputs.w.dtype)
    types = dw, *map(_like, (inputs.x, inputs.h0, inputs.c0, reserve))
    # cuDNN overwrites the reserve. The alias makes XLA copy it if anything needs it afterwards.
    aliases = {len(inputs) + 1: len(types) - 1}
    call = jax.ffi.ffi_call("jaxrnn_cudnn_backward_v1", types, input_output_aliases=aliases)
    *gradients, _ = call(*inputs, y, reserve, *cotangents, **_attributes(spec, inputs.x, True))
    return gradients


def _like(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _attributes(spec: Spec, x: jax.Array, training: bool) -> dict[str, Any]:
    cell = spec.formula.cell
    return {
        "cell": cell,
        "algorithms": " ".join(plan.algorithms(cell, spec.sizes, x.shape[1], x.dtype, training)),
        "allow_tf32": plan.allows_tf32(spec.precision),
        "known_lengths": np.array(spec.known_lengths, np.int32),
    }
