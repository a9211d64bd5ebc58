"""The one choice of back end. A call runs its answer, and `explain` prints it."""

import dataclasses
from typing import Any

from jaxrnn._backends import BACKENDS
from jaxrnn._choice import settings
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.devices import device_of, platform_of
from jaxrnn._core.errors import UnsupportedError


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The implementation that a call would run on, and why each other one would not."""

    choice: Choice
    platform: str
    passed_over: dict[str, str]

    @property
    def implementation(self) -> str:
        return self.choice.best.name

    def __repr__(self) -> str:
        lines = [f"implementation={self.implementation!r} on platform {self.platform}"]
        lines += [f"  not {name}: {why}" for name, why in self.passed_over.items()]
        return "\n".join(lines)


def choose(case: Case, arrays: Any, name: Any = None) -> Explanation:
    """`name` is the call's `implementation`. The arrays tell which device the call is for."""
    offered = {
        n: backend for n, backend in BACKENDS.items() if case.operation in backend.operations
    }
    name, device = settings.meant(name, list(offered)), device_of(arrays)
    if name is None:
        return _fastest(case, device, offered)

    # Another platform is no objection yet: the program may be lowered for that one.
    backend, platform = offered[name], platform_of(device)
    if reason := backend.unsupported(case) or backend.unavailable():
        raise UnsupportedError.naming(name, reason)
    others = {n: misplaced(b, platform) or f"{name} was named" for n, b in offered.items()}
    del others[name]
    if not backend.is_vendor:
        return Explanation(Choice((backend.configured(case),), named=True), platform, others)
    fastest = _fastest(case, device, offered)
    stand_ins = (other for other in fastest.choice.backends if not other.is_vendor)
    backends = backend.configured(case), *stand_ins
    choice = dataclasses.replace(fastest.choice, backends=backends, named=True)
    return Explanation(choice, platform, others)


def explain(case: Case, arrays: Any, name: Any = None) -> Explanation:
    explanation = choose(case, arrays, name)
    if reason := misplaced(explanation.choice.best, explanation.platform):
        raise UnsupportedError.naming(explanation.implementation, reason)
    return explanation


def misplaced(backend: Backend, platform: str) -> str | None:
    if backend.platform in (None, platform):
        return None
    return f"it needs platform {backend.platform}, not {platform}"


def _fastest(case: Case, device: Any, offered: dict[str, Backend]) -> Explanation:
    platform = platform_of(device)
    reasons: dict[str, str] = {}
    here, elsewhere = [], []
    for name, backend in offered.items():
        wrong_platform = misplaced(backend, platform)
        if backend.needs_trial:
            reasons[name] = wrong_platform or "it has had no trial"
        elif (reason := backend.unavailable()) or (
            reason := backend.unsupported(case) or backend.unsuited(case)
        ):
            reasons[name] = wrong_platform or reason
        elif wrong_platform:  # it serves if the program is lowered for its platform after all
            reasons[name] = wrong_platform
            elsewhere.append(backend.configured(case))
        else:
            here.append(backend.configured(case))

    best, *rest = here
    for other in rest:
        reasons[other.name] = f"{best.name} is faster"
    backends = best, *(other for other in rest if not other.is_vendor), *elsewhere
    passed_over = {name: reasons[name] for name in offered if name != best.name}
    choice = Choice(backends, exportable=settings.exporting.value)
    return Explanation(choice, platform, passed_over)
