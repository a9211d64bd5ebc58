"""Our own CUDA kernels as an implementation."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn import _native, _stack
from jaxrnn._arguments import Call

MAX_HIDDEN = 1024
_NO_FINER_THAN_TF32 = (
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
)


def solver(call: Call) -> _stack.Solver:
    return _stack.Solver("cuda", _format_of(call))


def declines(call: Call) -> str | None:
    hidden = call.sizes.hidden
    if reason := _stack.lacks_kernels(call):
        return reason
    if call.dtype == jnp.float64:
        return "the kernels do not have float64"
    if jax.export.is_symbolic_dim(hidden) or hidden > MAX_HIDDEN:
        return f"the kernels take a fixed H of up to {MAX_HIDDEN}, not {hidden}"
    if _native.cuda_fault():
        return None
    return _native.cuda_obstacle(call.formula.cell, _format_of(call), hidden)


def _format_of(call: Call) -> str:
    if not isinstance(call.precision, tuple) or isinstance(call.precision, lax.DotAlgorithm):
        return "tf32" if call.precision in _NO_FINER_THAN_TF32 else "f32"
    if lax.Precision.HIGHEST in call.precision:
        return "f32"
    if call.dtype == jnp.float32 or call.sizes.hidden % 2:  # 16-bit numbers move in pairs
        return "tf32"
    return "bf16" if call.dtype == jnp.bfloat16 else "f16"
