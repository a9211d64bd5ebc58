"""Times other libraries' models against themselves under `jaxrnn.fuse`.

Each is fused in two ways: inside the job, on the model alone, and around the whole job.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax

import jaxrnn
from benchmarks import contenders, measure
from benchmarks.models import CUSTOM, MODELS, STANDARD, Model, Size
from benchmarks.tables import print_table
from benchmarks.workloads import JOBS

SIZES = {
    "stream": Size(256, 1, 128, 128),
    "long": Size(512, 8, 32, 64),
    "policy": Size(64, 64, 64, 128),
}
_KINDS = {"standard": STANDARD, "custom": CUSTOM}
_TOLERANCE = 1e-3
# All contenders run on XLA's threads, so there is no other library's pool to wait for.
_SETTLING_SECONDS = 0.005


class Result(NamedTuple):
    milliseconds: float
    speed_up: float
    speed_up_around: float
    memory_ratio: float
    compile_ratio: float
    disagreement: float


class Case(NamedTuple):
    model: str
    size: str
    job: str


class Disagreement(Exception):
    """The fused model computes something else, so its time would mean nothing."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fuse", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*_KINDS, *MODELS], default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    measure.add_timing_options(parser, rounds=2, seconds=0.1)
    arguments = parser.parse_args()
    arguments.models = [name for word in arguments.models for name in _KINDS.get(word, [word])]
    return arguments


def compare(model: Model, job: str, rounds: int, seconds: float) -> Result:
    def entry(apply: contenders.Apply) -> contenders.Entry:
        jax.clear_caches()  # or the second would find the first one's traces
        return contenders.jax_entry(apply, model.params, model.x, job)

    plain, fused = entry(model.apply), contenders.with_heap_scratch(entry(jaxrnn.fuse(model.apply)))
    with jaxrnn.fusing():  # which is `fuse` around the job, since `entry` traces that
        around = entry(model.apply)
    error = measure.worst_distance([fused.run(), around.run()], [plain.run()] * 2)
    if not error < _TOLERANCE:
        raise Disagreement(f"differs by {error:.0e}")
    entries = {"fused": fused, "around": around, "plain": plain}
    times = measure.median_seconds(
        entries, rounds, seconds, drops_slow_peers=False, settling=_SETTLING_SECONDS
    )
    return Result(
        times["fused"] * 1e3,
        times["plain"] / times["fused"],
        times["plain"] / times["around"],
        (fused.temporary_bytes or 0) / (plain.temporary_bytes or 1),
        (fused.compile_seconds or 0) / (plain.compile_seconds or 1),
        error,
    )


def run(
    arguments: argparse.Namespace, results: dict[Case, Result], wrong: list[Case]
) -> Iterator[list[str]]:
    """A row for each case, as it ends."""
    for name in arguments.models:
        for size in arguments.sizes:
            try:
                model = MODELS[name](SIZES[size])
            except (contenders.Unable, ImportError) as reason:
                print(f"skipped {name}: {reason}", file=sys.stderr)
                break
            loops = jaxrnn.explain(jaxrnn.fuse(model.apply), model.params, model.x)
            runs_on = ", ".join(loop.implementation for loop in loops)
            for case in (Case(name, size, job) for job in arguments.jobs):
                try:
                    results[case] = compare(model, case.job, arguments.rounds, arguments.seconds)
                except Disagreement as reason:
                    wrong.append(case)
                    yield [*case, runs_on, "", "", "", "", "", str(reason)]
                    continue
                *numbers, error = results[case]
                yield [*case, runs_on, *(f"{number:.2f}" for number in numbers), f"{error:.0e}"]


def summarise(results: dict[Case, Result]) -> Iterator[list[str]]:
    figures = [(f"speed-up, {job}", "speed_up", [job], min) for job in JOBS]
    figures += [(f"around, {job}", "speed_up_around", [job], min) for job in JOBS]
    figures += [("memory, train", "memory_ratio", ["train"], max)]
    figures += [("compile time", "compile_ratio", list(JOBS), max)]
    for kind, models in _KINDS.items():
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
    columns = ["Model", "Size", "Job", "Runs on", "ms", "Speed-up", "Around"]
    print_table(
        "Speed-up is the model's own time over its time with `fuse` inside the job, and Around "
        "the same with `fuse` around it. Memory and compile time are fused over unfused.",
        [*columns, "Memory", "Compile", "Differs by"],
        run(arguments, results, wrong),
    )
    header = ["Cells", "Ratio", "Geometric mean", "Worst", "Worst case"]
    print_table("Summary", header, summarise(results))
    if wrong:
        sys.exit(f"not timed, since the results differ: {', '.join(map(' '.join, wrong))}")


if __name__ == "__main__":
    main()
