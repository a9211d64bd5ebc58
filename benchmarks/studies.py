"""Questions that the main table does not answer, each as a Markdown table."""

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders, measure
from benchmarks.contenders import Entry
from benchmarks.tables import print_table
from benchmarks.workloads import CORNERS, JOBS, WORKLOADS, Workload, default_platform

# A label, and the entries to compare with the first of them.
Cases = Iterator[tuple[str, dict[str, Entry]]]
_MEMBERS = 32
_PROCESSES, _STEPS_IN_A_TURN = 4, 10


def choice(arguments: argparse.Namespace) -> Cases:
    """The default beside every implementation that can serve."""
    for workload in WORKLOADS[default_platform()]:
        for job in JOBS:
            entries = {}
            for name in (None, "reference", "cpu", "cuda", "cudnn", "miopen"):
                try:
                    entries[str(name)] = contenders.ours(name, *workload.draw(arguments.dtype), job)
                except contenders.Unable:
                    continue
            yield f"{workload.name} {job}", entries


def flags(arguments: argparse.Namespace) -> Cases:
    """Ragged lengths, and resets, beside full rows."""
    for workload in WORKLOADS[default_platform()]:
        rng, steps, batch = np.random.default_rng(0), workload.steps, workload.batch
        variants: dict[str, dict[str, Any]] = {
            "full": {},
            "ragged": {"lengths": rng.integers(steps // 2, steps + 1, batch)},
            "resets": {"resets": rng.random((steps, batch)) < 0.02},
        }
        inputs = arguments.implementation, *workload.draw(arguments.dtype)
        for job in JOBS:
            try:
                entries = {k: contenders.ours(*inputs, job, **v) for k, v in variants.items()}
            except contenders.Unable as reason:
                print(f"skipped {workload.name}: {reason}", file=sys.stderr)
                break
            yield f"{workload.name} {job}", entries


def ensemble(arguments: argparse.Namespace) -> Cases:
    """The policy workload under a `vmap` over 32 sets of weights."""
    network, x = _workload("policy").draw(arguments.dtype)
    members = jax.tree.map(lambda w: jnp.stack([w] * _MEMBERS), network)
    applies = {
        "jaxrnn": functools.partial(contenders.apply_ours, arguments.implementation, {}),
        "scan": functools.partial(contenders.apply_scan, 1),
        "scan unroll=8": functools.partial(contenders.apply_scan, 8),
    }
    for job in JOBS:
        mapped = {name: jax.vmap(apply, (0, None)) for name, apply in applies.items()}
        yield job, {name: contenders.jax_entry(f, members, x, job) for name, f in mapped.items()}


def scaling(arguments: argparse.Namespace) -> Cases:
    """Ten times the steps, and ten times the batch."""
    for base in map(_workload, ("policy", "tagger")):
        sizes = {
            "as it is": base,
            "10 × T": dataclasses.replace(base, steps=10 * base.steps),
            "10 × B": dataclasses.replace(base, batch=10 * base.batch),
        }
        for job in JOBS:
            yield (
                f"{base.name} {job}",
                {
                    name: contenders.ours(arguments.implementation, *w.draw(arguments.dtype), job)
                    for name, w in sizes.items()
                },
            )


def vanishing(arguments: argparse.Namespace) -> Cases:
    """A gradient that vanishes over 10,000 steps, beside one that every step renews."""
    network, x = Workload("vanishing", "LSTM", 10_000, 8, 16, 32).draw(arguments.dtype)

    def entry(weights: np.ndarray) -> Entry:
        def apply(network: Any, x: jax.Array) -> jax.Array:
            y = contenders.apply_ours(arguments.implementation, {}, network, x)
            return y * jnp.asarray(weights, y.dtype)[:, None, None]

        return contenders.jax_entry(apply, network, x, "train")

    steps = np.arange(len(x))
    yield "train", {"renewed": entry(1 + steps % 2), "vanishing": entry(steps == steps[-1])}


def types(arguments: argparse.Namespace) -> Cases:
    """Inference of few rows on wide weights, which memory bounds, in bfloat16 and float32."""
    wide = _workload("wide")
    entries = {
        dtype: contenders.ours(arguments.implementation, *wide.draw(dtype), "infer")
        for dtype in ("bfloat16", "float32")
    }
    yield "wide infer", entries


def processes(arguments: argparse.Namespace) -> Cases:
    """Four processes that share the processors, until each has taken ten training steps."""
    if default_platform() != "cpu":
        sys.exit("this study is of the CPU: set JAX_PLATFORMS=cpu")
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(_PROCESSES)]

        def train_in_all(name: str, workload: Workload) -> None:
            task = name, workload, arguments.implementation, arguments.dtype
            for future in [worker.submit(_train, *task) for worker in workers]:
                future.result()

        for w in WORKLOADS["cpu"]:
            names = "jaxrnn", "scan"
            yield w.name, {name: Entry(functools.partial(train_in_all, name, w)) for name in names}


def _train(*task: Any) -> None:
    """Takes one turn in a worker process. The first one compiles, and is not timed."""
    for _ in range(_STEPS_IN_A_TURN):
        _training_step(*task).run()


@functools.cache
def _training_step(name: str, workload: Workload, implementation: str | None, dtype: str) -> Entry:
    ours = functools.partial(contenders.ours, implementation)
    contender = ours if name == "jaxrnn" else contenders.peers("cpu")[name]
    return contender(*workload.draw(dtype), "train")


def _workload(name: str) -> Workload:
    return next(w for w in WORKLOADS[default_platform()] + CORNERS if w.name == name)


def _rows(cases: Cases, rounds: int, seconds: float) -> Iterator[list[str]]:
    for label, entries in cases:
        times = measure.median_seconds(entries, rounds, seconds, drops_slow_peers=False)
        first = next(iter(entries))
        for name, entry in entries.items():
            memory = (entry.temporary_bytes or 0) / max(entries[first].temporary_bytes or 0, 1)
            numbers = times[name] * 1e3, times[name] / times[first], memory
            yield [label, name, *(f"{number:.2f}" for number in numbers)]


STUDIES: dict[str, Callable[[argparse.Namespace], Cases]] = {
    study.__name__: study
    for study in (choice, flags, ensemble, scaling, vanishing, types, processes)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    measure.add_options(parser)
    arguments = parser.parse_args()
    study = STUDIES[arguments.study]
    header = ["Case", "Variant", "ms", "Time over the first's", "Temporary memory over the first's"]
    rows = _rows(study(arguments), arguments.rounds, arguments.seconds)
    print_table(f"{study.__doc__} {jax.devices()[0].device_kind}, {arguments.dtype}", header, rows)


if __name__ == "__main__":
    main()
