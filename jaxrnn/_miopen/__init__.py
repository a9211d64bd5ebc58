"""MIOpen as an implementation."""

import numpy as np

from jaxrnn import _native, _vendor
from jaxrnn._arguments import Call
from jaxrnn._miopen import plan

LIBRARY = _vendor.Library(
    name="miopen",
    title="MIOpen",
    platform="rocm",
    load=_native.miopen_fault,
    layout=plan.LAYOUT,
    max_steps=plan.max_steps,
    # MIOpen rounds its sums and state to the call's type, so 16-bit networks run in float32.
    compute_type=lambda problem, ragged: np.dtype("float32"),
    reserve_bytes=plan.reserve_bytes,
    attributes=lambda spec, x, training: {},
)


def solver(call: Call) -> _vendor.Solver:
    return _vendor.Solver(LIBRARY, _vendor.known_lengths(call))


def declines(call: Call) -> str | None:
    if call.dtype == np.float64:
        return "MIOpen has no float64"
    return _vendor.declines(LIBRARY, call, call.formula.departures(call.layers))


def fault() -> str | None:
    return _vendor.fault(LIBRARY)
