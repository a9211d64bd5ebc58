"""The implementations, and the choice among them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxrnn import _cuda, _cudnn, _miopen, _native, _stack
from jaxrnn._arguments import Call
from jaxrnn._arrays import widened_type
from jaxrnn._errors import UnsupportedError
from jaxrnn._execute import Solver
from jaxrnn._problem import Problem, State

_FEW_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to run a network. Each of the two checks gives a reason, or None for no objection."""

    solver: Callable[[Call], Solver]  # a static argument of `jit`: equal ones share a compilation
    platform: str | None  # None runs anywhere
    fault: Callable[[], str | None]  # what is missing on this machine
    declines: Callable[[Call], str | None]
    only_when_named: bool = False  # for code that has never passed on real hardware


# Fastest first.
IMPLEMENTATIONS = {
    "cuda": Implementation(
        _cuda.solver, "cuda", _native.cuda_fault, _cuda.declines, only_when_named=True
    ),
    "cudnn": Implementation(
        _cudnn.solver, "cuda", _cudnn.fault, _cudnn.declines, only_when_named=True
    ),
    "miopen": Implementation(
        _miopen.solver, "rocm", _miopen.fault, _miopen.declines, only_when_named=True
    ),
    "cpu": Implementation(
        lambda _: _stack.Solver("cpu"), "cpu", _native.cpu_fault, _stack.lacks_kernels
    ),
    "reference": Implementation(
        lambda _: _stack.Solver("reference"), None, lambda: None, lambda _: None
    ),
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
        return _fastest(call)
    implementation = _look_up(name)
    if reason := implementation.declines(call) or implementation.fault():
        raise UnsupportedError.naming(name, reason)
    return implementation.solver(call)


def _fastest(call: Call) -> Solver:
    """The sweeps' own lowerings choose on a CPU. A card gets a branch, if this machine has one."""
    if _is_one_small_step(call):
        return _stack.Solver(plain=True)
    for implementation in IMPLEMENTATIONS.values():
        if implementation.platform != "cuda" or implementation.only_when_named:
            continue
        if _native.cards() and not (implementation.declines(call) or implementation.fault()):
            return _OnCards(implementation.solver(call))
    return _stack.solve


def _is_one_small_step(call: Call) -> bool:
    """With no loop to save, a kernel's fixed costs outweigh its gain, and XLA fuses more."""
    if jax.export.is_symbolic_dim(call.steps) or jax.export.is_symbolic_dim(call.batch):
        return False
    return call.steps == 1 and call.batch <= _FEW_ROWS


@dataclasses.dataclass(frozen=True)
class _OnCards:
    solve: Solver

    def __call__(self, problem: Problem) -> tuple[jax.Array, State]:
        def widened(solve: Solver) -> Callable[[], Any]:
            dtype = widened_type(problem.dtype)
            return lambda: jax.tree.map(lambda array: array.astype(dtype), solve(problem))

        return lax.platform_dependent(cuda=widened(self.solve), default=widened(_stack.solve))


def explain(call: Call, name: Any) -> Explanation:
    platform = _platform_of(call)
    reasons = {
        other: obstacle(implementation, platform) or implementation.declines(call)
        for other, implementation in IMPLEMENTATIONS.items()
    }
    if name is None:
        for other, implementation in IMPLEMENTATIONS.items():
            if reasons[other] or other == "reference":
                continue
            if implementation.only_when_named:
                reasons[other] = "it has not run on real hardware, so it runs only when named"
            elif _is_one_small_step(call):
                reasons[other] = "one step of so few rows is faster as plain JAX"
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
