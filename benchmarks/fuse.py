"""Times other people's models against themselves, with `jaxrnn.fuse` around the whole job."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax

from benchmarks import contenders, measure
from benchmarks.models import KINDS, MODELS, OWN_SIZES
from benchmarks.models.building import Model, Size
from benchmarks.pairs import Disagreement, Program, check_agreement
from benchmarks.tables import print_table
from benchmarks.workloads import JOBS

SIZES = {
    "stream": Size(256, 1, 128, 128),
    "long": Size(512, 8, 32, 64),
    "policy": Size(64, 64, 64, 128),
}
# Both programs run on XLA's threads, so there is no other library's pool to wait for.
_SETTLING_SECONDS = 0.005


class Result(NamedTuple):
    plain_milliseconds: float
    fused_milliseconds: float
    speed_up: float
    memory_ratio: float
    compile_ratio: float


class Case(NamedTuple):
    model: str
    size: str
    job: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fuse", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*KINDS, *MODELS], default=list(MODELS))
    parser.add_argument(
        "--sizes",
        nargs="+",
        choices=SIZES,
        default=list(SIZES),
        help="of the standard and custom cells; each other model has a size of its own",
    )
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=JOBS,
        default=JOBS,
        help="only the standard and custom cells have a penalty",
    )
    measure.add_timing_options(parser, rounds=2, seconds=0.1)
    arguments = parser.parse_args()
    arguments.models = [name for word in arguments.models for name in KINDS.get(word, [word])]
    return arguments


def compare(model: Model, job: str, rounds: int, seconds: float) -> tuple[str, Result, str]:
    """Returns what the fused job runs on, the measurements, and how closely the results agree."""

    def lowered(fused: bool) -> Program:
        jax.clear_caches()  # or the second would find the first one's traces
        return Program(model, job, fused=fused)

    theirs, ours = lowered(False), lowered(True)
    plain, fused = theirs.compile(), contenders.with_heap_scratch(ours.compile())
    agreement = check_agreement(ours, theirs)
    entries = {"fused": fused, "plain": plain}
    times = measure.median_seconds(
        entries, rounds, seconds, drops_slow_peers=False, settling=_SETTLING_SECONDS
    )
    result = Result(
        times["plain"] * 1e3,
        times["fused"] * 1e3,
        times["plain"] / times["fused"],
        (fused.temporary_bytes or 1) / (plain.temporary_bytes or 1),
        (fused.compile_seconds or 0) / (plain.compile_seconds or 1),
    )
    return ours.runs_on, result, str(agreement)


def run(
    arguments: argparse.Namespace, results: dict[Case, Result], wrong: list[Case]
) -> Iterator[list[str]]:
    """Yields a row for each case, as it ends."""
    for name in arguments.models:
        sizes, jobs = {label: SIZES[label] for label in arguments.sizes}, arguments.jobs
        if name in OWN_SIZES:
            sizes, jobs = {"own": OWN_SIZES[name]}, [job for job in jobs if job != "penalty"]
        for label, size in sizes.items():
            try:
                model = MODELS[name](size)
            except (contenders.Unable, ImportError) as reason:
                print(f"skipped {name}: {reason}", file=sys.stderr)
                break
            for case in (Case(name, label, job) for job in jobs):
                try:
                    runs_on, results[case], agreement = compare(
                        model, case.job, arguments.rounds, arguments.seconds
                    )
                except Disagreement as reason:
                    wrong.append(case)
                    yield [*case, "", *[""] * len(Result._fields), str(reason)]
                    continue
                yield [*case, runs_on, *(f"{number:.2f}" for number in results[case]), agreement]


def summarise(results: dict[Case, Result]) -> Iterator[list[str]]:
    figures = [(f"speed-up, {job}", "speed_up", [job], min) for job in JOBS]
    figures += [("memory, train", "memory_ratio", ["train"], max)]
    figures += [("compile time", "compile_ratio", list(JOBS), max)]
    for kind, models in KINDS.items():
        for label, field, jobs, worst_of in figures:
            ratios = {
                case: getattr(result, field)
                for case, result in results.items()
                if case.model in models and case.job in jobs
            }
            if ratios:
                worst = worst_of(ratios, key=ratios.__getitem__)
                mean = statistics.geometric_mean(ratios.values())
                yield [kind, label, f"{mean:.2f}", f"{ratios[worst]:.2f}", " ".join(worst)]


def main() -> None:
    arguments = parse_arguments()
    results: dict[Case, Result] = {}
    wrong: list[Case] = []
    device = jax.devices()[0].device_kind
    print(f"{device}, {contenders.processors()} processors, float32, jax {jax.__version__}")
    columns = ["Model", "Size", "Job", "Runs on", "Plain ms", "Fused ms", "Speed-up"]
    print_table(
        "Speed-up is the job's own time over its time with `fuse` around it. Memory and compile "
        "time are fused over plain. Memory is XLA's temporary buffers and the kernels' scratch.",
        [*columns, "Memory", "Compile", "Differs by"],
        run(arguments, results, wrong),
    )
    header = ["Kind", "Ratio", "Geometric mean", "Worst", "Worst case"]
    print_table("Summary", header, summarise(results))
    if wrong:
        sys.exit(f"not timed, since the results differ: {', '.join(map(' '.join, wrong))}")


if __name__ == "__main__":
    main()
