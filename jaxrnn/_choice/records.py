"""Stores and loads records, which say what trials and checks found on a model of GPU.

A trial times and tests the candidate back ends for one case, and a check tests one launch of our
kernels. Each case has one small JSON file, whose name is a hash of all that the verdicts depend on.
"""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jaxlib

from jaxrnn._core import native
from jaxrnn._core.backend import Backend, Case

_PACKAGE = Path(__file__).parents[1]
# These files decide what a GPU is given to run, and what counts as passing. A change to any of them
# voids the records.
_HASHED = (
    *(f"_backends/{name}.py" for name in ("cuda", "cuda_calls", "cudnn", "layout", "miopen")),
    *(f"_choice/{name}.py" for name in ("checks", "comparison", "measure")),
    "_backends/vendor.py",
    "_ops/vendor/call.py",
)
# The records that ship with the package are written by real runs of `.ci/gpu`, never by hand.
SHIPPED = Path(__file__).with_name("shipped")

Key = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How a candidate did in a trial, or a kernel in its check. Only a trial measures times."""

    failure: str = ""  # empty if it passed; otherwise it continues the words "it ..."
    refused: bool = False  # whether the failure is a library's clean refusal, and so no fault
    error: float | None = None  # the worst array's, relative to its largest element
    infer: float = 0.0  # in seconds, as is the next
    train: float = 0.0

    @property
    def is_fault(self) -> bool:
        return bool(self.failure) and not self.refused

    @property
    def seconds(self) -> float:
        """The geometric mean of the two times, by which candidates are ranked.

        Tracing cannot tell whether a call will be differentiated, so both count alike.
        """
        return math.sqrt(self.infer * self.train)


@dataclasses.dataclass(frozen=True)
class Record:
    """The verdicts of one case's trial, and the launches that have passed a check since."""

    key: Key
    verdicts: dict[str, Verdict]  # by the candidate's `Backend.label`
    # The error of each launch of our kernels that has passed its check, by its description.
    checked: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """Raises `ValueError` or `TypeError` on what only a damaged file could hold."""
        passed = [verdict for verdict in self.verdicts.values() if verdict.failure == ""]
        errors: list[Any] = [*self.checked.values(), *(verdict.error for verdict in passed)]
        if not (
            all(isinstance(verdict.failure, str) for verdict in self.verdicts.values())
            and all(0 < time < math.inf for v in passed for time in (v.infer, v.train))
            and all(0 <= error < math.inf for error in errors)
        ):
            raise ValueError("a verdict needs a failure, or an error and times")

    def ranked(self, candidates: Iterable[Backend]) -> list[Backend]:
        """Returns the candidates that passed, fastest first."""
        tried = (one for one in candidates if one.label in self.verdicts)
        passed = (one for one in tried if not self.verdicts[one.label].failure)
        return sorted(passed, key=lambda one: self.verdicts[one.label].seconds)

    def __str__(self) -> str:
        width = max(map(len, self.verdicts))
        lines = [f"  trial of {self.key['case']}, on {self.key['device']}:"]
        lines.append(f"    {'':{width}}    error  infer ms  train ms")
        for label, v in self.verdicts.items():
            if v.failure:
                lines.append(
                    f"    {label:{width}}  {'declined' if v.refused else 'FAILED'}: it {v.failure}"
                )
            else:
                times = f"{1e3 * v.infer:8.3f}  {1e3 * v.train:8.3f}"
                lines.append(f"    {label:{width}}  {v.error:7.1e}  {times}")
        lines += [f"    checked {text}: error {e:.1e}" for text, e in self.checked.items()]
        return "\n".join(lines)


def describe(case: Case) -> str:
    """Returns a trial's case in words. "B~32" stands for the batches of up to 32 rows."""
    sizes, precision = case.sizes, case.precision
    parts = [f"{case.cell.name} {case.operation}", f"H={sizes.hidden}"]
    if "w_proj" in case.variants:
        parts.append(f"P={sizes.output}")
    most_rows = case.batch + 1 if case.batch > 1 else case.batch  # a trial runs one row fewer
    parts += [f"B~{most_rows}", str(case.dtype)]
    if type(precision) is tuple:
        precision = "/".join(dict.fromkeys(side.name.lower() for side in precision))
    if precision is not None:
        parts.append(f"precision={precision}")
    if sizes.directions == 2:
        parts.append("bidirectional")
    return " ".join([*parts, *case.flags])


def key_of(case: Case, device: Any, candidates: Iterable[Backend]) -> Key:
    """Returns what must be the same for a record to hold.

    All the hosts of a distributed job must find the same record, so the driver is no part of it.
    """
    return {
        "case": describe(case),
        "steps": str(case.steps),
        "device": device.device_kind,
        "multiprocessors": str(getattr(device, "core_count", "")),
        "jaxlib": jaxlib.__version__,
        "build": _build(),
    } | {one.label: one.versions() for one in candidates}


def folder(chosen_only: bool = False) -> Path | None:
    """Returns the folder for the user's records, or None if there is none.

    With `chosen_only`, only a folder that `JAXRNN_CACHE_DIR` names counts.
    """
    if chosen := os.environ.get("JAXRNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "jaxrnn") if os.path.isabs(base) and not chosen_only else None


def load(key: Key, labels: Iterable[str], own: Path | None) -> Record | None:
    """Returns the record for `key` from the folder `own`, or else a shipped one, or else None.

    A record that is unreadable, or lacks a verdict for one of the `labels`, counts as none.
    """
    for place in filter(None, (own, SHIPPED)):
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            stored = json.loads(_path(place, key).read_bytes())
            if stored["key"] == key:
                verdicts = {name: Verdict(**stored["verdicts"][name]) for name in labels}
                return Record(key, verdicts, stored["checked"])
    return None


def store(record: Record, place: Path | None) -> bool:
    """Writes the record into a folder atomically, and returns whether that was possible."""
    if place is None:
        return False
    partial = place / f"{uuid.uuid4().hex}.partial"
    try:
        place.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(dataclasses.asdict(record), indent=1) + "\n")
        partial.replace(_path(place, record.key))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        return False
    return True


@contextlib.contextmanager
def taking_turns(place: Path | None, patience: float) -> Iterator[None]:
    """Holds the folder's lock, since trials that run at once spoil each other's times.

    It goes ahead without the lock after `patience` seconds, or if the folder cannot be locked.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if place is not None:
                place.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(place / ".lock", "a"))
                deadline = time.monotonic() + patience
                while not _try_to_lock(lock) and time.monotonic() < deadline:
                    time.sleep(0.1)
        yield


def _try_to_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _path(place: Path, key: Key) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return place / f"{digest[:32]}.json"


@functools.cache
def _build() -> str:
    """Returns a hash of the GPU code's sources, which is the same on every machine."""
    digest = hashlib.sha256(getattr(native.module, "GPU_SOURCE_DIGEST", "").encode())
    for name in _HASHED:
        digest.update((_PACKAGE / name).read_bytes())
    return digest.hexdigest()[:16]
