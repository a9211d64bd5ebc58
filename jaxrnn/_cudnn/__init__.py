"""cuDNN as an implementation."""

from jaxrnn import _native, _vendor
from jaxrnn._arguments import Call
from jaxrnn._cudnn import layout, plan

LIBRARY = _vendor.Library(
    name="cudnn",
    title="cuDNN",
    platform="cuda",
    load=_native.cudnn_fault,
    layout=layout.LAYOUT,
    max_steps=plan.max_steps,
    compute_type=plan.compute_type,
    reserve_bytes=plan.reserve_bytes,
    attributes=plan.attributes,
)


def solver(call: Call) -> _vendor.Solver:
    return _vendor.Solver(LIBRARY, _vendor.known_lengths(call))


def declines(call: Call) -> str | None:
    return _vendor.declines(LIBRARY, call, layout.lacking(call.formula, call.layers, call.sizes))


def fault() -> str | None:
    return _vendor.fault(LIBRARY)
