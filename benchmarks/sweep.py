"""Looks for sizes at which `jaxrnn.fuse` makes a loop slower.

Each kind of loop and job gets its own sample of batch sizes B, widths H and lengths T: the corners
of the range, and then points that fill it evenly on a logarithmic scale.
"""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

from benchmarks import contenders, measure
from benchmarks.models.building import Size
from benchmarks.pairs import Disagreement, Program, check_agreement
from benchmarks.sweep_loops import KINDS
from benchmarks.tables import print_table

RANGES = (1, 4096), (2, 2048), (2, 10_000)  # of B, H and T
_JOBS = "infer", "train"
_MOST_INPUTS = 64
_SUSPECT_RATIO = 0.95
_WORST_SHOWN = 15
_COLUMNS = ["Kind", "B", "H", "T", "Job", "Runs on", "Plain ms", "Fused ms", "Ratio", "Note"]

# This rough model of a plain call only keeps a case affordable. A number that a step computes
# costs time whether it is stored or not, so the limit on time also keeps memory to a few 100 MB.
_MOST_SECONDS = 0.1
_SECONDS_PER_STEP = 1e-6
_SECONDS_PER_MULTIPLY_ADD = 3e-11
_SECONDS_PER_WEIGHT = 3e-10
_SECONDS_PER_NUMBER = 2e-9
_SECONDS_PER_DRAW = 2e-8
_TRAINING_FACTOR = 3


class Case(NamedTuple):
    kind: str
    batch: int
    hidden: int
    steps: int
    job: str


class Result(NamedTuple):
    runs_on: str
    plain_seconds: float
    fused_seconds: float
    note: str

    @property
    def ratio(self) -> float:
        return self.plain_seconds / self.fused_seconds


def is_affordable(case: Case) -> bool:
    kind, square = KINDS[case.kind], case.hidden**2
    weights = kind.matrices * (square + case.hidden * min(case.hidden, _MOST_INPUTS))
    row = (
        weights * _SECONDS_PER_MULTIPLY_ADD
        + (kind.vectors * case.hidden + kind.squares * square) * _SECONDS_PER_NUMBER
        + kind.draws * _SECONDS_PER_DRAW
    )
    step = _SECONDS_PER_STEP + weights * _SECONDS_PER_WEIGHT + case.batch * row
    return case.steps * step * (_TRAINING_FACTOR if case.job == "train" else 1) <= _MOST_SECONDS


def _corners(kind: str, job: str, rng: random.Random) -> Iterator[Case]:
    """A corner that costs too much is shrunk one axis at a time, so the others stay extreme."""
    for corner in itertools.product(*RANGES):
        sizes = list(corner)
        for axis in rng.sample(range(3), 3):
            least = RANGES[axis][0]
            while sizes[axis] > least and not is_affordable(_case(kind, sizes, job)):
                sizes[axis] = max(least, sizes[axis] // 2)
        yield _case(kind, sizes, job)


def _interior(kind: str, job: str, rng: random.Random) -> Iterator[Case]:
    """Steps by the powers of 1/g, where g⁴ = g + 1, fill a cube evenly from any start."""
    point = [rng.random() for _ in RANGES]
    while True:
        point = [(u + 1.2207440846 ** -(axis + 1)) % 1 for axis, u in enumerate(point)]
        sizes = [round(lo * (hi / lo) ** u) for u, (lo, hi) in zip(point, RANGES, strict=True)]
        yield _case(kind, sizes, job)


def _case(kind: str, sizes: list[int], job: str) -> Case:
    batch, hidden, steps = sizes
    return Case(kind, batch, hidden, steps, job)


def sample(kind: str, job: str, count: int, seed: int) -> list[Case]:
    """Returns `count` different cases, of which at most half are corners."""
    rng = random.Random(f"{kind} {job} {seed}")
    corners = list(dict.fromkeys(_corners(kind, job, rng)))
    cases = set(rng.sample(corners, min(len(corners), count // 2)))
    interior = filter(is_affordable, _interior(kind, job, rng))
    while len(cases) < count:
        cases.add(next(interior))
    return sorted(cases)


def compare(case: Case, rounds: int, seconds: float) -> Result | None:
    """Returns None if `fuse` leaves the program as it was."""
    size = Size(case.steps, case.batch, min(case.hidden, _MOST_INPUTS), case.hidden)
    model = KINDS[case.kind].build(size)
    ours, theirs = Program(model, case.job, fused=True), Program(model, case.job, fused=False)
    if ours.text == theirs.text:
        return None
    with ThreadPoolExecutor() as pool:
        fused, plain = pool.map(Program.compile, (ours, theirs))
    agreement = check_agreement(ours, theirs)
    notes = [str(agreement)] if agreement.diverged_rows else []

    def timed(rounds: int, seconds: float) -> Result:
        entries = {"fused": fused, "plain": plain}
        times = measure.median_seconds(entries, rounds, seconds, drops_slow_peers=False, settling=0)
        return Result(ours.runs_on, times["plain"], times["fused"], "; ".join(notes))

    result = timed(rounds, seconds)
    if result.ratio >= _SUSPECT_RATIO:
        return result
    notes.append(f"{result.ratio:.2f} at first")
    return timed(3 * rounds, 6 * seconds)


def _row(case: Case, result: Result) -> list[str]:
    times = (f"{1e3 * seconds:.3f}" for seconds in (result.plain_seconds, result.fused_seconds))
    return [*map(str, case), result.runs_on, *times, f"{result.ratio:.2f}", result.note]


def _sizes(text: str) -> list[int]:
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"must be B,H,T, got {text}")
    return list(map(measure.positive, text.split(",")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--jobs", nargs="+", choices=_JOBS, default=_JOBS)
    parser.add_argument(
        "--count", type=measure.positive, default=16, help="cases for each kind and job"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--sizes", nargs="+", type=_sizes, metavar="B,H,T", help="run these, whatever they cost"
    )
    measure.add_timing_options(parser, rounds=2, seconds=0.04)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    cases: list[Case] = []
    for kind, job in itertools.product(arguments.kinds, arguments.jobs):
        given = [_case(kind, sizes, job) for sizes in arguments.sizes or ()]
        cases += given or sample(kind, job, arguments.count, arguments.seed)
    results: dict[Case, Result] = {}
    wrong: list[Case] = []

    def rows() -> Iterator[list[str]]:
        for case in cases:
            try:
                result = compare(case, arguments.rounds, arguments.seconds)
            except Disagreement as reason:
                wrong.append(case)
                yield [*map(str, case), "", "", "", "", f"WRONG: {reason}"]
                continue
            if result is None:
                yield [*map(str, case), "left as it was", "", "", "", ""]
            else:
                results[case] = result
                yield _row(case, result)

    device = jax.devices()[0].device_kind
    print(f"{device}, {contenders.processors()} processors, float32, jax {jax.__version__}")
    print_table(
        "Ratio is the plain time over the fused time. "
        f"A case under {_SUSPECT_RATIO} is measured again, for longer, and that result stands.",
        _COLUMNS,
        rows(),
    )
    worst = sorted(results.items(), key=lambda item: item[1].ratio)[:_WORST_SHOWN]
    title = f"The worst of the {len(results)} cases that were timed, out of {len(cases)}"
    print_table(title, _COLUMNS, itertools.starmap(_row, worst))
    if wrong:
        sys.exit(f"not timed, since the results differ: {wrong}")


if __name__ == "__main__":
    main()
