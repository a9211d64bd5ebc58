"""When a trial runs, and what becomes of its result. Nothing here may fail the user's call."""

import dataclasses
import inspect
import logging
import os
import threading
import time
import warnings
from typing import Any

import jax

from jaxrnn._backends import BACKENDS, REFERENCE
from jaxrnn._choice import records, supervisor
from jaxrnn._choice.records import Record
from jaxrnn._core.backend import Backend, Case
from jaxrnn._core.devices import local_devices, platform_of
from jaxrnn._core.weights import Sizes

# A process starts no trial at first use once it has spent this long on them.
TOTAL_SECONDS = 300.0
# A batch takes the first of these that holds it, or the last. Each leaves a tile of rows unfilled.
_BATCHES = (1, 7, 31, 127, 511, 1023)
# The steps are as many as keep a sequence of states near this size, within limits.
_STATES, _STEPS = 2**22, (12, 96)
_DISTRIBUTED = "a distributed job runs none: run `python -m jaxrnn tune` with JAXRNN_CACHE_DIR set"

_logger = logging.getLogger("jaxrnn")


@dataclasses.dataclass
class _Memory:
    """What this process has learnt."""

    # A record; why a trial gave none; or None after a look on disk.
    known: dict[Any, Record | str | None] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)
    seconds: float = 0.0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


memory = _Memory()


def coarse(case: Case) -> Case:
    """The case that a trial runs for this one: a single layer, in few sizes."""
    hidden, output, directions = case.sizes.hidden, case.sizes.output, case.sizes.directions
    batch = next((rows for rows in _BATCHES if case.batch <= rows + (rows > 1)), _BATCHES[-1])
    return dataclasses.replace(
        case,
        sizes=Sizes(1, directions, min(hidden + 8, 256), hidden, output),
        steps=min(max(_STATES // (batch * hidden), _STEPS[0]), _STEPS[1]),
        batch=batch,
        flags=case.flags if case.flags in ((), ("lengths",)) else ("lengths", "mask", "resets"),
        extras=(),
        lengths=None,
    )


def record_for(case: Case, device: Any, may_trial: bool) -> tuple[Record | None, str]:
    """The case's record, from a new trial if need be; or else why there is none."""
    if len({own.device_kind for own in local_devices(platform_of(device))}) > 1:
        return None, "this process sees GPUs of several models, and a trial speaks for one"
    case = coarse(case)
    name = case, device
    if name not in memory.known:
        memory.known.setdefault(name, _load(case, device))
    if memory.known[name] is None:
        if reason := _forbidden():
            if may_trial and reason == _DISTRIBUTED:  # which, unlike the others, nobody asked for
                warn_once(f"running on the reference what has had no trial, since {reason}")
            return None, f"it has had no trial, and {reason}"
        if not may_trial:
            return None, "it has had no trial yet: the first call runs one, and may then take it"
        with memory.lock:
            if memory.known[name] is None:
                memory.known[name] = _first_use(case, device)

    found = memory.known[name]
    if not isinstance(found, Record):
        if may_trial:
            warn_once(f"running {records.describe(case)} on the reference, since {found}")
        return None, str(found)
    verdicts = found.verdicts.items()
    faults = [f"{label} {v.failure}" for label, v in verdicts if v.failure and not v.refused]
    if faults and may_trial:
        warn_once(
            f"in a trial of {records.describe(case)}, {'; and '.join(faults)}. What failed will "
            "not be used. Please report the output of `python -m jaxrnn tune`."
        )
    return found, ""


def run(case: Case, device: Any) -> Record:
    """A trial of a coarse case. Raises `supervisor.Inconclusive`."""
    candidates = _candidates(case, device)
    verdicts = supervisor.judge(case, device, candidates)
    record = memory.known[case, device] = Record(records.key_of(case, device, candidates), verdicts)
    return record


def warn_once(message: str) -> None:
    if message not in memory.warned:
        memory.warned.add(message)
        warnings.warn(f"jaxrnn: {message}", RuntimeWarning, stacklevel=2)


def _first_use(case: Case, device: Any) -> Record | str:
    if memory.seconds >= TOTAL_SECONDS:
        return (
            f"this process has spent {TOTAL_SECONDS:.0f} s on trials; run `python -m jaxrnn tune`"
        )
    start, folder = time.monotonic(), records.folder()
    try:
        with records.taking_turns(folder, patience=TOTAL_SECONDS):
            # Another process may have run this trial meanwhile.
            if (record := _load(case, device)) is None:
                # At this level it shows by default, and tells the user what the wait is for.
                _logger.warning("jaxrnn: running a one-time trial of %s", records.describe(case))
                record = run(case, device)
                records.store(record, folder)
            return record
    except supervisor.Inconclusive as reason:
        return f"its trial {reason}"
    finally:
        memory.seconds += time.monotonic() - start


def _forbidden() -> str | None:
    if os.environ.get("JAXRNN_TUNE") == "0":
        return "JAXRNN_TUNE=0 forbids one"
    if jax.process_count() > 1:
        return _DISTRIBUTED
    # JAX tells only a lowering that it is for export, by when the trial would be over.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == jax.export.export.__module__:
            return "an export needs none"
        frame = frame.f_back
    return None


def _load(case: Case, device: Any) -> Record | None:
    candidates = _candidates(case, device)
    # All the processes of a job must compile one program, and their own folders may differ.
    folder = records.folder(chosen_only=jax.process_count() > 1)
    labels = [one.label for one in candidates]
    return records.load(records.key_of(case, device, candidates), labels, folder)


def _candidates(case: Case, device: Any) -> list[Backend]:
    """They depend on the coarse case alone, so that one record serves every call of it."""
    found: list[Backend] = [REFERENCE]
    for backend in BACKENDS.values():
        is_offered = (
            backend.platform == platform_of(device) and case.operation in backend.operations
        )
        if is_offered and not (backend.unavailable() or backend.unsupported(case)):
            found += backend.candidates(case, strict=True)
    return found
