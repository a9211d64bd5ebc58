"""Runs a trial or a check during a user's call, the first time that one is needed.

A trial finds the fastest back end for a coarse case, which stands for all calls of similar size
(`trial.py`). A check tests one launch of our kernels (`checks.py`). A record holds the verdicts of
both. Nothing here may fail the user's call: whatever goes wrong, it runs on the reference.
"""

import dataclasses
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxrnn._backends import BACKENDS
from jaxrnn._choice import records, supervisor
from jaxrnn._choice.records import Record
from jaxrnn._choice.trial import Trial, coarse, named_vendor, winners
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.devices import platform_of

# A process starts no trial or check at first use once it has spent this long on them.
TOTAL_SECONDS = 300.0
_NO_TUNING = "JAXRNN_TUNE=0 forbids one"

_logger = logging.getLogger("jaxrnn")


@dataclasses.dataclass
class _Memory:
    """What this process has learnt. A coarse case and a device are the key of most of it."""

    # Each value is a record, the reason why a trial gave none, or None if none was found on disk.
    known: dict[Any, Record | str | None] = dataclasses.field(default_factory=dict)
    # The reason why a case's checks were inconclusive. No more of them are tried.
    unchecked: dict[Any, str] = dataclasses.field(default_factory=dict)
    # The answers of `TrialExaminer.vendor_for`.
    vendors: dict[Any, Backend | None] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)
    seconds: float = 0.0  # the time spent on trials and checks so far
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


memory = _Memory()


def record_for(case: Case, device: Any, may_trial: bool) -> tuple[Record | None, str]:
    """Returns the case's record, from a new trial if need be; or else why there is none."""
    # These are the devices of every process, so that a distributed job decides as one.
    if len({own.device_kind for own in jax.devices(platform_of(device))}) > 1:
        return None, "this program sees GPUs of several models, and a trial speaks for one"
    case = coarse(case)
    name = case, device
    if name not in memory.known:
        # All the processes of a job must compile one program, and their own folders may differ.
        folder = records.folder(chosen_only=jax.process_count() > 1)
        memory.known.setdefault(name, Trial.of(case, device).load(folder))
    if memory.known[name] is None:
        if reason := _forbidden():
            if may_trial and reason != _NO_TUNING:  # which the user asked for
                warn_once(f"running on the reference what has had no trial, since {reason}")
            return None, f"it has had no trial, and {reason}"
        if not may_trial:
            return None, "it has had no trial yet: the first call runs one, and may then take it"
        with memory.lock:
            if memory.known[name] is None:
                memory.known[name] = _in_turn(Trial.of(case, device), _run_unless_stored)

    found = memory.known[name]
    if not isinstance(found, Record):
        if may_trial:
            warn_once(f"running {records.describe(case)} on the reference, since {found}")
        return None, str(found)
    if may_trial:
        _warn_of_faults(case, found)
    return found, ""


@dataclasses.dataclass(frozen=True)
class TrialExaminer:
    """The `Examiner` for the calls whose back end was chosen by this coarse case's record."""

    case: Case
    device: Any

    def passes(self, backend: Backend, launches: Iterable[Any]) -> bool:
        """Returns whether all the launches have passed, after checking those that are new."""
        name, launches = (self.case, self.device), list(dict.fromkeys(launches))

        def lacking(record: Record) -> list[Any]:
            """Returns the launches that still need a check: none, if the back end has failed."""
            has_failed = record.verdicts[backend.label].failure
            return [one for one in launches if not has_failed and str(one) not in record.checked]

        def check(trial: Trial, stored: Record | None) -> Record:
            latest = record
            if stored is not None:  # another process may have checked some of them meanwhile
                latest = dataclasses.replace(stored, checked=record.checked | stored.checked)
            if new := lacking(latest):
                _logger.warning("jaxrnn: running a one-time check of the kernel %s", new[0])
                latest = trial.check(latest, backend, new)
            return latest

        with memory.lock:
            record: Any = memory.known[name]
            if lacking(record) and name not in memory.unchecked and not _forbidden():
                outcome = _in_turn(Trial.of(*name), check)
                if isinstance(outcome, Record):
                    record = memory.known[name] = outcome
                else:
                    memory.unchecked[name] = outcome

        _warn_of_faults(self.case, record)
        if new := lacking(record):
            reason = memory.unchecked.get(name) or _forbidden()
            if reason != _NO_TUNING:
                warn_once(
                    f"running on the reference in place of the kernel {new[0]}, which has had no "
                    f"check, since {reason}",
                    topic=f"checks of {records.describe(self.case)}",
                )
        return not new and not record.verdicts[backend.label].failure

    def vendor_for(self, choice: Choice, batch: int) -> Backend | None:
        """Returns the chosen vendor with the algorithm for this batch, or None to pass it over.

        The answer is remembered, since a forward call and its backward call must get the same.
        """
        name = choice, batch
        if name not in memory.vendors:
            memory.vendors.setdefault(name, self._choose_vendor(choice, batch))
        return memory.vendors[name]

    def _choose_vendor(self, choice: Choice, batch: int) -> Backend | None:
        """Decides for `vendor_for`, from the trial of the real batch."""
        case = dataclasses.replace(self.case, batch=batch)
        record, _ = record_for(case, self.device, may_trial=not choice.named)
        if choice.named:
            return named_vendor(case, record, BACKENDS[choice.best.name])
        if record is None:
            return None
        rivals = (BACKENDS[one.name] for one in choice.backends if one.needs_trial)
        ranked, _ = winners(case, record, rivals)
        return ranked[0] if ranked and ranked[0].name == choice.best.name else None


def warn_once(message: str, topic: str | None = None) -> None:
    """Warns, unless this process has warned of the topic, which is by default the message."""
    if (topic or message) not in memory.warned:
        memory.warned.add(topic or message)
        warnings.warn(f"jaxrnn: {message}", RuntimeWarning, stacklevel=2)


def _warn_of_faults(case: Case, record: Record) -> None:
    if faults := [f"{label} {v.failure}" for label, v in record.verdicts.items() if v.is_fault]:
        warn_once(
            f"in a trial of {records.describe(case)}, {'; and '.join(faults)}. What failed will "
            "not be used. Please report the output of `python -m jaxrnn tune`."
        )


def _run_unless_stored(trial: Trial, stored: Record | None) -> Record:
    """Returns the stored record, or runs the trial if there is none."""
    if stored is not None:  # another process has run this trial meanwhile
        return stored
    # At this level it shows by default, and tells the user what the wait is for.
    _logger.warning("jaxrnn: running a one-time trial of %s", records.describe(trial.case))
    return trial.run()


def _in_turn(trial: Trial, work: Callable[[Trial, Record | None], Record]) -> Record | str:
    """Waits for other processes' trials, and calls `work` with the record that is stored by then.

    Stores and returns the record that `work` makes, or else returns why it made none.
    """
    if memory.seconds >= TOTAL_SECONDS:
        return (
            f"this process has spent {TOTAL_SECONDS:.0f} s on trials; run `python -m jaxrnn tune`"
        )
    start, folder = time.monotonic(), records.folder()
    try:
        with records.taking_turns(folder, patience=TOTAL_SECONDS):
            stored = trial.load(folder)
            record = work(trial, stored)
            if record != stored:
                records.store(record, folder)
            return record
    except supervisor.Inconclusive as reason:
        return f"its trial {reason}. Run `python -m jaxrnn tune` while the GPU is free"
    finally:
        memory.seconds += time.monotonic() - start


def _forbidden() -> str | None:
    """Returns why this process may run no trial or check, or None if it may."""
    if os.environ.get("JAXRNN_TUNE") == "0":
        return _NO_TUNING
    if jax.process_count() > 1:
        return "a distributed job runs none: run `python -m jaxrnn tune` with JAXRNN_CACHE_DIR set"
    return None
