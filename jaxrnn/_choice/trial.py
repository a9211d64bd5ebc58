"""Sets up and runs a trial, and picks the winners from its record.

A trial times each candidate back end on the user's device, and compares its results with the CPU's.
It runs a coarse case, which stands for all calls of the same cell and type and of similar size.
None of the constants below has been tuned on a GPU: they are estimates.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from jaxrnn._backends import BACKENDS, REFERENCE
from jaxrnn._choice import checks, measure, records, supervisor
from jaxrnn._choice.records import Record, Verdict
from jaxrnn._core.backend import Backend, Case
from jaxrnn._core.devices import platform_of
from jaxrnn._core.weights import Sizes

# The batch sizes that trials run. Each but the first is one short of a power of two, so that it
# leaves a tile of rows partly empty, and stands for the batches up to that power.
_BATCHES = (1, 7, 31, 127, 511, 1023)
# A vendor's time can grow far faster with the batch than the reference's, so its verdict stops at
# twice the largest batch that is timed.
_MOST_ROWS_FOR_A_VENDOR = 2048
# A trial takes as many steps as give its sequence of states about `_STATES` elements, but within
# the bounds `_STEPS`.
_STATES, _STEPS = 2**22, (12, 96)
# A back end must take this much less time than the reference. That allows for noise, and for what
# the reference may gain in a user's program from Triton's products, which a trial leaves out.
_MARGIN = 0.2


def coarse(case: Case) -> Case:
    """Returns the case that a trial runs for this one: a single layer, in few sizes."""
    hidden, output, directions = case.sizes.hidden, case.sizes.output, case.sizes.directions
    large_enough = (rows for rows in _BATCHES if case.batch <= (rows + 1 if rows > 1 else 1))
    batch = next(large_enough, _BATCHES[-1])
    fewest_steps, most_steps = _STEPS
    return dataclasses.replace(
        case,
        sizes=Sizes(1, directions, min(hidden + 8, 256), hidden, output),
        steps=min(max(_STATES // (batch * hidden), fewest_steps), most_steps),
        batch=batch,
        flags=case.flags if case.flags in ((), ("lengths",)) else ("lengths", "mask", "resets"),
        extras=(),
        lengths=None,
    )


@dataclasses.dataclass(frozen=True)
class Trial:
    """All that is needed to run a trial and store its record, without opening the device."""

    case: Case  # a coarse one
    place: supervisor.DeviceAddress
    candidates: tuple[Backend, ...]  # the first is the reference
    key: records.Key

    @classmethod
    def of(cls, case: Case, device: Any, backends: Iterable[Backend] = ()) -> Self:
        """Returns the trial that speaks for a case on a device, among these back ends or all.

        The candidates depend on the coarse case alone, so one record serves every call of it.
        """
        case, platform = coarse(case), platform_of(device)
        candidates: list[Backend] = [REFERENCE]
        for backend in backends or BACKENDS.values():
            is_offered = backend.platform == platform and case.operation in backend.operations
            if is_offered and not (backend.unavailable() or backend.unsupported(case)):
                candidates += backend.candidates(case, strict=True)
        place = supervisor.DeviceAddress(platform, device.local_hardware_id)
        return cls(case, place, tuple(candidates), records.key_of(case, device, candidates))

    def load(self, folder: Path | None) -> Record | None:
        """Returns this trial's record from the folder or from those shipped, or None."""
        return records.load(self.key, [one.label for one in self.candidates], folder)

    def run(self) -> Record:
        """Checks and times every candidate. Raises `supervisor.Inconclusive`."""
        prepare = functools.partial(measure.prepare, self.case)
        verdicts: list[Verdict] = []
        while remaining := self.candidates[len(verdicts) :]:  # a new child goes on after a failure
            verdicts += supervisor.judge(prepare, remaining, self.place)
            if failure := verdicts[0].failure:
                raise supervisor.Inconclusive(f"had no time to beat: the reference {failure}")
        labels = (one.label for one in self.candidates)
        return Record(self.key, dict(zip(labels, verdicts, strict=True)))

    def check(self, record: Record, backend: Backend, launches: Sequence[Any]) -> Record:
        """Returns the record with these launches checked. Raises `supervisor.Inconclusive`.

        If one of them fails, the back end fails the whole trial.
        """
        verdicts, checked = dict(record.verdicts), dict(record.checked)
        outcomes = supervisor.judge(checks.prepare, launches, self.place)
        for launch, verdict in zip(launches, outcomes, strict=False):
            if verdict.failure:
                verdicts[backend.label] = verdict
            else:
                checked[str(launch)] = verdict.error
        return Record(record.key, verdicts, checked)


def winners(
    case: Case, record: Record, backends: Iterable[Backend]
) -> tuple[list[Backend], dict[str, str]]:
    """Returns the back ends that passed and beat the reference, and why each other one did not.

    The winners are set up with their fastest candidate, and the fastest of them comes first.
    """
    limit = (1 - _MARGIN) * record.verdicts[REFERENCE.label].seconds
    found, reasons = [], {}
    for backend in backends:
        suited = [one for one in backend.candidates(case) if not one.unsuited(case)]
        passed = record.ranked(suited)
        if _is_beyond_its_timing(case, backend):
            reasons[backend.name] = f"no trial speaks for over {_MOST_ROWS_FOR_A_VENDOR} rows of it"
        elif passed and record.verdicts[passed[0].label].seconds <= limit:
            found.append(passed[0])
        elif passed:
            reasons[backend.name] = "it did not beat the reference by a fifth in its trial"
        elif verdict := record.verdicts.get(suited[0].label):
            reasons[backend.name] = f"in its trial it {verdict.failure}"
        else:
            reasons[backend.name] = "it could not take part in its trial"
    return record.ranked(found), reasons


def named_vendor(case: Case, record: Record | None, vendor: Backend) -> Backend:
    """Returns a vendor that the user named, with its fastest algorithm if a record tells which."""
    is_timed = record is not None and not _is_beyond_its_timing(case, vendor)
    passed = record.ranked(vendor.candidates(case)) if record and is_timed else []
    return passed[0] if passed else vendor.configured(case)


def _is_beyond_its_timing(case: Case, backend: Backend) -> bool:
    return backend.is_vendor and case.batch > _MOST_ROWS_FOR_A_VENDOR
