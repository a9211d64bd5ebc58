"""cuDNN as an implementation."""

import math

import jax

from jaxrnn import _native, _vendor
from jaxrnn._arguments import Call
from jaxrnn._cudnn import calls, layout, plan
from jaxrnn._formula import GATES

LIBRARY = _vendor.Library(
    name="cudnn",
    platform="cuda",
    max_steps=65_535,
    compute_type=plan.compute_type,
    pack=layout.pack,
    unpack=lambda flat, spec: layout.unpack(flat, spec.sizes, GATES[spec.formula.kind]),
    reserve_bytes=lambda spec, x: plan.reserve_bytes(spec.formula.cell, spec.sizes, x),
    forward=calls.forward,
    backward=calls.backward,
)


def solver(call: Call) -> _vendor.Solver:
    return _vendor.Solver(LIBRARY, _vendor.known_lengths(call))


def declines(call: Call) -> str | None:
    if any(jax.export.is_symbolic_dim(n) for leaf in jax.tree.leaves(call) for n in leaf.shape):
        return "cuDNN needs concrete shapes, not symbolic ones"
    if given := [name for name in ("mask", "resets") if getattr(call, name) is not None]:
        return f"cuDNN takes lengths, but no {' or '.join(given)}"
    if lacking := layout.lacking(call.formula, call.layers, call.sizes):
        return f"cuDNN does not have this network's {', '.join(lacking)}"
    batch = 1 if call.x.ndim == 2 else call.x.shape[1 if call.time_major else 0]
    if math.prod((call.sizes.layers, call.sizes.directions, batch, call.sizes.hidden)) >= 2**31:
        return "cuDNN needs a state of under 2**31 elements"
    return None


def fault() -> str | None:
    """With no NVIDIA card a program can only be lowered for one, which needs no library."""
    try:
        jax.devices("cuda")  # also makes JAX load its own copy of cuDNN, which ours must be
    except RuntimeError:
        return None
    return _native.cudnn_fault()
