"""Times jaxrnn and its peers on JAX's default device, and prints Markdown tables."""

import argparse
import functools
import importlib.metadata
import os
import statistics
import sys
from typing import Any, NamedTuple

import _jaxrnn
import jax

from benchmarks import contenders, measure
from benchmarks.contenders import Contender, Entry
from benchmarks.tables import print_table
from benchmarks.workloads import CORNERS, JOBS, WORKLOADS, Workload, default_platform

OURS = "jaxrnn"


class Result(NamedTuple):
    seconds: float
    compile_seconds: float | None
    temporary_bytes: int | None
    disagreement: float


# By workload and job, then by contender.
Results = dict[tuple[str, str], dict[str, Result]]


def parse_arguments(platform: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for option, choices in [("--jobs", list(JOBS)), ("--peers", list(contenders.peers(platform)))]:
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    usual, corners = ([w.name for w in group] for group in (WORKLOADS[platform], CORNERS))
    parser.add_argument("--workloads", nargs="+", choices=usual + corners, default=usual)
    parser.add_argument(
        "--corners", action="store_const", const=corners, dest="workloads", help="the odd shapes"
    )
    parser.add_argument("--drop-in", action="store_true", help="time jaxrnn.linen.RNN as jaxrnn")
    parser.add_argument("--batch-major", action="store_true", help="input and y as [B, T, ...]")
    parser.add_argument("--ragged", action="store_true", help="half of the steps are padding")
    parser.add_argument("--peak", type=float, help="the hardware's GFLOP/s, to show our share")
    parser.add_argument("--chart", metavar="FILE", help="also draw the speed-ups there")
    measure.add_options(parser)
    return parser.parse_args()


def prepare(
    contender: Contender, workload: Workload, job: str, arguments: argparse.Namespace, ragged: bool
) -> Entry:
    network, x = workload.draw(arguments.dtype)
    options: dict[str, Any] = {"time_major": not arguments.batch_major}
    options |= {"lengths": workload.ragged_lengths()} if ragged else {}
    return contender(network, x.swapaxes(0, 1) if arguments.batch_major else x, job, **options)


def compare(
    workload: Workload, job: str, field: dict[str, Contender], arguments: argparse.Namespace
) -> dict[str, Result]:
    entries: dict[str, Entry] = {}
    for name, contender in field.items():
        try:
            entries[name] = prepare(contender, workload, job, arguments, arguments.ragged)
        except (contenders.Unable, ImportError) as reason:
            if name == OURS:
                raise
            print(f"{workload.name} {job}: without {name}: {reason}", file=sys.stderr)
    seconds = measure.median_seconds(entries, arguments.rounds, arguments.seconds)
    # A run that is cut short then still leaves its times.
    times = ", ".join(f"{name} {1e3 * time:.3g} ms" for name, time in seconds.items())
    print(f"{workload.name} {job}: {times}", file=sys.stderr)
    return {
        name: Result(
            seconds[name],
            entry.compile_seconds,
            entry.temporary_bytes,
            measure.disagreement(entry, entries[OURS], job),
        )
        for name, entry in entries.items()
    }


def print_details(results: Results) -> None:
    def number(value: float | None, unit: float) -> str:
        return "" if value is None else f"{value / unit:.2f}"

    header = ["Workload", "Job", "Implementation", "ms", "Compile s", "Temporary MB", "Differs by"]
    rows = (
        [
            *key,
            name,
            number(result.seconds, 1e-3),
            number(result.compile_seconds, 1),
            number(result.temporary_bytes, 1e6),
            f"{result.disagreement:.0e}",
        ]
        for key, field in results.items()
        for name, result in field.items()
    )
    print_table("Every implementation", header, rows)


def print_summary(
    results: Results, workloads: list[str], jobs: list[str]
) -> dict[tuple[str, str], float]:
    """Returns the speed-ups."""
    speed, ratios, memory = {}, {}, {}
    for key, field in results.items():
        peers = {name: result.seconds for name, result in field.items() if name != OURS}
        if not peers:
            speed[key] = memory[key] = ""
            continue
        fastest = min(peers, key=peers.__getitem__)
        ratios[key] = peers[fastest] / field[OURS].seconds
        speed[key] = f"{ratios[key]:.2f} ({field[OURS].seconds * 1e3:.3g} ms; {fastest})"
        scans = [r.temporary_bytes or 0 for name, r in field.items() if name.startswith("scan")]
        memory[key] = f"{(field[OURS].temporary_bytes or 0) / min(scans):.2f}" if scans else ""

    def mean(job: str) -> str:
        known = [ratio for key, ratio in ratios.items() if key[1] == job]
        return f"{statistics.geometric_mean(known):.2f}" if known else ""

    def grid(cells: dict[tuple[str, str], str]) -> list[list[str]]:
        return [[name, *(cells[name, job] for job in jobs)] for name in workloads]

    header = ["Workload", *jobs]
    print_table("jaxrnn's temporary memory over the leaner scan's", header, grid(memory))
    print_table(
        "The fastest peer's time over jaxrnn's (jaxrnn's time; that peer)",
        header,
        [*grid(speed), ["geometric mean", *map(mean, jobs)]],
    )
    return ratios


def print_share_of_peak(
    results: Results, workloads: list[Workload], jobs: list[str], peak: float, ragged: bool
) -> None:
    def share(workload: Workload, job: str) -> str:
        flops = workload.flops(job) * (workload.real_share() if ragged else 1)
        return f"{flops / results[workload.name, job][OURS].seconds / peak / 1e9:.0%}"

    rows = ([w.name, *(share(w, job) for job in jobs)] for w in workloads)
    print_table(
        f"jaxrnn's matrix products as a share of {peak:g} GFLOP/s", ["Workload", *jobs], rows
    )


def print_cost_of_padding(
    ours: Contender, workloads: list[Workload], arguments: argparse.Namespace
) -> None:
    """Times jaxrnn on each ragged batch in turns with the same batch without `lengths`."""

    def ratio(workload: Workload, job: str) -> str:
        entries = {
            name: prepare(ours, workload, job, arguments, ragged=name == "ragged")
            for name in ("ragged", "full")
        }
        seconds = measure.median_seconds(entries, arguments.rounds, arguments.seconds)
        return f"{seconds['ragged'] / seconds['full']:.2f}"

    jobs = arguments.jobs
    rows = ([w.name, f"{w.real_share():.2f}", *(ratio(w, job) for job in jobs)] for w in workloads)
    header = ["Workload", "Share of real steps", *jobs]
    print_table("jaxrnn's time on a ragged batch over its time on a full one", header, rows)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too
    platform = default_platform()
    arguments = parse_arguments(platform)
    network = functools.partial(contenders.ours, arguments.implementation)
    field: dict[str, Contender] = {OURS: contenders.our_drop_in if arguments.drop_in else network}
    field |= {name: contenders.peers(platform)[name] for name in arguments.peers}
    workloads = [w for w in WORKLOADS[platform] + CORNERS if w.name in arguments.workloads]
    results: Results = {}
    for workload in list(workloads):
        try:
            results |= {
                (workload.name, job): compare(workload, job, field, arguments)
                for job in arguments.jobs
            }
        except contenders.Unable as reason:
            print(f"skipped {workload.name}: {reason}")
            workloads.remove(workload)
    if not workloads:
        sys.exit("no workload could run")
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{n} {installed[n]}" for n in ("jax", "flax", "torch", "onnxruntime") if n in installed
    ]
    print(
        f"{jax.devices()[0].device_kind}, {contenders.processors()} processors, {arguments.dtype}"
    )
    layout = "batch-major" if arguments.batch_major else "time-major"
    print(", ".join([*versions, layout, "ragged" if arguments.ragged else "full lengths"]))
    print_details(results)
    if arguments.peak:
        print_share_of_peak(results, workloads, arguments.jobs, arguments.peak, arguments.ragged)
    ratios = print_summary(results, [workload.name for workload in workloads], arguments.jobs)
    if arguments.ragged:
        print_cost_of_padding(field[OURS], workloads, arguments)
    if reductions := _jaxrnn.cpu_threads()["reductions"]:
        print(f"\nThe machine was not quiet: jaxrnn gave up threads {reductions} times.")
    if arguments.chart and ratios:
        from benchmarks import chart  # only this needs matplotlib

        chart.save(arguments.chart, ratios)


if __name__ == "__main__":
    main()
