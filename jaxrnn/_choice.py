"""The implementations, and the choice among them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrnn import _cudnn, _miopen, _native, _stack
from jaxrnn._arguments import Call
from jaxrnn._errors import UnsupportedError
from jaxrnn._execute import Solver


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a network. Each of the two checks gives a reason, or None for no objection."""

    solver: Callable[[Call], Solver]  # a static argument of `jit`: equal ones share a compilation
    platform: str | None  # None runs anywhere
    fault: Callable[[], str | None]  # what is missing on this machine
    declines: Callable[[Call], str | None]
    only_when_named: bool = False  # for code that has never passed on real hardware


def _cpu_declines(call: Call) -> str | None:
    departures = call.formula.departures(call.layers)
    return f"the kernels do not have this network's {', '.join(departures)}" if departures else None


def _on_sweeps(name: str | None) -> Callable[[Call], Solver]:
    solve = functools.partial(_stack.solve, implementation=name)
    return lambda _: solve


def _absent(platform: str) -> Implementation:
    return Implementation(
        _on_sweeps(None), platform, lambda: "this version does not include it", lambda _: None
    )


# Fastest first.
IMPLEMENTATIONS = {
    "cuda": _absent("cuda"),
    "cudnn": Implementation(
        _cudnn.solver, "cuda", _cudnn.fault, _cudnn.declines, only_when_named=True
    ),
    "miopen": Implementation(
        _miopen.solver, "rocm", _miopen.fault, _miopen.declines, only_when_named=True
    ),
    "cpu": Implementation(_on_sweeps("cpu"), "cpu", _native.cpu_fault, _cpu_declines),
    "reference": Implementation(_on_sweeps("reference"), None, lambda: None, lambda _: None),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The implementation that a call would run on, and why each other one would not."""

    implementation: str
    platform: str
    passed_over: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"implementation={self.implementation!r} on platform {self.platform}"]
        return "\n".join(lines + [f"  not {k}: {why}" for k, why in self.passed_over.items()])


def solver(call: Call, name: Any) -> Solver:
    """The platform is unknown while tracing, so the lowerings decide what depends on it."""
    if name is None:
        return _stack.solve
    implementation = _look_up(name)
    if reason := implementation.declines(call) or implementation.fault():
        raise UnsupportedError.naming(name, reason)
    return implementation.solver(call)


def explain(call: Call, name: Any) -> Explanation:
    platform = _platform_of(call)
    reasons = {
        other: obstacle(implementation, platform) or implementation.declines(call)
        for other, implementation in IMPLEMENTATIONS.items()
    }
    if name is None:
        for other, implementation in IMPLEMENTATIONS.items():
            if implementation.only_when_named and not reasons[other]:
                reasons[other] = "it has not run on real hardware, so it runs only when named"
        name = next(other for other, reason in reasons.items() if not reason)
        otherwise = f"{name} is faster"
    else:
        _look_up(name)
        if reason := reasons[name]:
            raise UnsupportedError.naming(name, reason)
        otherwise = f"{name} was named"
    return Explanation(name, platform, {k: v or otherwise for k, v in reasons.items() if k != name})


def obstacle(implementation: Implementation, platform: str) -> str | None:
    """Why the implementation can serve no call at all on the platform, if so."""
    if implementation.platform not in (None, platform):
        return f"it needs platform {implementation.platform}, not {platform}"
    return implementation.fault()


def platform_name(device: Any) -> str:
    """The name that lowerings use, which tells the GPU vendors apart."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def _look_up(name: Any) -> Implementation:
    if not isinstance(name, str) or name not in IMPLEMENTATIONS:
        known = ", ".join(map(repr, IMPLEMENTATIONS))
        raise ValueError(f"implementation must be None or one of {known}, got {name!r}")
    return IMPLEMENTATIONS[name]


def _platform_of(call: Call) -> str:
    """Where `jit` would run the call: with its committed arrays, or else on the default device."""
    for leaf in jax.tree.leaves(call):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return platform_name(next(iter(leaf.devices())))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or isinstance(default, str):
        default = jax.devices(default)[0]
    return platform_name(default)
