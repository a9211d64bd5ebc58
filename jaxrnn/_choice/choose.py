"""Chooses the back end for a call, and keeps the reasons for `explain` to print.

A back end that the user named is taken if it supports the call. Otherwise the call gets the fastest
one for its device. On a GPU that is the winner of a trial (`trial.py`), or the reference.
"""

import dataclasses
from typing import Any

from jaxrnn._backends import BACKENDS
from jaxrnn._choice import first_use, settings, trial
from jaxrnn._choice.records import Record
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.devices import device_of, platform_of
from jaxrnn._core.errors import UnsupportedError

# A call with fewer steps than this has no trial. The timings of a long sequence say nothing of it,
# and there is little to gain. The value is an estimate.
_FEWEST_STEPS = 8
# The cache of choices is emptied when it holds this many.
_MOST_CACHED = 1024

cache: dict[Any, "Explanation"] = {}


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The implementation that a call would run on, and why each other one would not."""

    implementation: str = dataclasses.field(init=False)
    choice: Choice
    platform: str
    passed_over: dict[str, str]
    record: Record | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "implementation", self.choice.best.name)

    def __repr__(self) -> str:
        lines = [f"implementation={self.implementation!r} on platform {self.platform}"]
        lines += [f"  not {name}: {why}" for name, why in self.passed_over.items()]
        if self.record is not None:
            lines.append(str(self.record))
        return "\n".join(lines)


def choose(case: Case, arrays: Any, name: Any = None, may_trial: bool = True) -> Explanation:
    """Returns the choice of back end for a call, with the reasons for it.

    `arrays` tell which device the call is for, and `name` is its `implementation` argument. Without
    `may_trial`, only the trials that have already run count.
    """
    name, device = settings.requested_name(name, case.operation), device_of(arrays)
    key = case, device, name, settings.exporting.value
    if (explanation := cache.get(key)) is None:
        explanation = _choose(case, device, name, may_trial)
        # An eager call chooses every time. Only a record, or a vendor's lengths, can change that.
        here = (b for b in BACKENDS.values() if b.platform == explanation.platform)
        may_change = any(b.needs_trial for b in (*here, explanation.choice.best))
        if not may_change and not case.is_symbolic:
            if len(cache) >= _MOST_CACHED:
                cache.clear()
            cache[dataclasses.replace(case, lengths=None), *key[1:]] = explanation
    return explanation


def _choose(case: Case, device: Any, name: str | None, may_trial: bool) -> Explanation:
    """Chooses without the cache. Raises `UnsupportedError` if a named back end cannot serve."""
    offered = {n: b for n, b in BACKENDS.items() if case.operation in b.operations}
    if name is None:
        return _fastest(case, device, offered, may_trial)

    # Another platform is no objection yet: the program may be lowered for that one.
    backend, platform = offered[name], platform_of(device)
    if reason := backend.unsupported(case) or backend.unavailable():
        raise UnsupportedError.naming(name, reason)
    others = {n: misplaced(b, platform) or f"{name} was named" for n, b in offered.items()}
    del others[name]
    if not backend.is_vendor:
        return Explanation(Choice((backend.configured(case),), named=True), platform, others)
    fastest = _fastest(case, device, offered, may_trial=False)
    stand_ins = (other for other in fastest.choice.backends if not other.is_vendor)
    backends = trial.named_vendor(case, fastest.record, backend), *stand_ins
    choice = dataclasses.replace(fastest.choice, backends=backends, named=True)
    return Explanation(choice, platform, others, fastest.record)


def explain(case: Case, arrays: Any, name: Any = None) -> Explanation:
    """Returns the choice without running a trial. Raises if it could not run on this device."""
    explanation = choose(case, arrays, name, may_trial=False)
    if reason := misplaced(explanation.choice.best, explanation.platform):
        raise UnsupportedError.naming(explanation.implementation, reason)
    return explanation


def misplaced(backend: Backend, platform: str) -> str | None:
    """Returns why the back end cannot run on this platform, or None if it can."""
    if backend.platform in (None, platform):
        return None
    return f"it needs platform {backend.platform}, not {platform}"


def _fastest(case: Case, device: Any, offered: dict[str, Backend], may_trial: bool) -> Explanation:
    """Returns the choice for `implementation=None`, among the back ends that are `offered`.

    The winners of a trial come first, then the platform's other back ends, and then the reference.
    Those for other platforms follow, in case the program is lowered for one of them.
    """
    platform = platform_of(device)
    reasons: dict[str, str] = {}
    here, elsewhere, on_trial, broken = [], [], [], []
    for name, backend in offered.items():
        wrong_platform = misplaced(backend, platform)
        if backend.needs_trial and (reason := wrong_platform or _why_no_trial(case)):
            reasons[name] = reason
        elif reason := backend.unavailable():
            reasons[name] = wrong_platform or reason
            if backend.needs_trial:
                broken.append(f"{name} is unavailable: {reason}")
        elif reason := backend.unsupported(case) or backend.unsuited(case):
            reasons[name] = wrong_platform or reason
        elif backend.needs_trial:
            on_trial.append(backend)
        elif wrong_platform:  # it serves if the program is lowered for its platform after all
            reasons[name] = wrong_platform
            elsewhere.append(backend.configured(case))
        else:
            here.append(backend.configured(case))

    here.sort(key=lambda backend: backend.platform is None)  # the reference comes last
    record = examiner = None
    if on_trial:
        record, why_none = first_use.record_for(case, device, may_trial)
        reasons |= dict.fromkeys((backend.name for backend in on_trial), why_none)
        if record is not None:
            winners, why_not = trial.winners(case, record, on_trial)
            here = winners + here
            examiner = first_use.TrialExaminer(trial.coarse(case), device)
            reasons |= why_not
    elif broken and may_trial:
        first_use.warn_once(f"running on the reference, since {'; and '.join(broken)}")

    best, *rest = here
    for other in rest:
        reasons[other.name] = f"{best.name} is faster"
    backends = best, *(other for other in rest if not other.is_vendor), *elsewhere
    passed_over = {name: reasons[name] for name in offered if name != best.name}
    choice = Choice(backends, exportable=settings.exporting.value, examiner=examiner)
    return Explanation(choice, platform, passed_over, record)


def _why_no_trial(case: Case) -> str | None:
    """Returns why the case should have no trial, or None if it may have one."""
    if settings.exporting.value or case.is_symbolic:
        return "no trial speaks for the GPU that will run an exported program"
    if 0 in (case.batch, case.sizes.hidden):
        return "there is nothing to compute"
    # A cell is one step of a user's own loop. XLA fuses an activation with its neighbours.
    if case.operation != "cell" and case.steps < _FEWEST_STEPS:
        return f"fewer than {_FEWEST_STEPS} steps are not worth a trial"
    return None
