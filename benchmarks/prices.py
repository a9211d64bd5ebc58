"""Fits the prices in `jaxrnn/_ops/loop/costs.py` to the loops of the sweep.

Each loop is timed as it is and on the general kernel, in each layout, whatever the planner thinks
of it. The prices are those that explain the times with the least relative error.
"""

import argparse
import collections
import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from scipy.optimize import nnls

from benchmarks import measure, sweep
from benchmarks.models.building import Size
from benchmarks.pairs import Program
from benchmarks.sweep_loops import KINDS
from jaxrnn._backends import cpu
from jaxrnn._fuse import fusion, routes
from jaxrnn._ops.loop import costs, planning, recomputation

# Most of a sampling loop's time goes to random bits, which XLA draws for both.
_KINDS = [kind for kind in KINDS if kind != "sampling"]
_CALL_SECONDS = 13e-6  # the time of a program that does nothing


@contextlib.contextmanager
def _forced(in_lanes: bool) -> Iterator[list[planning.Plan]]:
    """Puts every loop on the general kernel in one layout, and collects the lowered plans."""
    plans: list[planning.Plan] = []

    def plan(loop: Any, *_: Any) -> planning.Plan:
        plans.append(planning.plan(loop, float("inf")))
        return plans[-1]

    def layouts(loop: Any, usual: Any = planning._layouts) -> list[bool]:
        return [in_lanes] if in_lanes in usual(loop) else [False]

    with (
        mock.patch.object(
            routes, "fastest", lambda loop, m: routes._on_general_kernel(loop, "", m)
        ),
        mock.patch.object(costs, "HOPELESS_RATIO", float("inf")),
        mock.patch.object(planning, "_layouts", layouts),
        mock.patch.object(recomputation, "pays", lambda loop: False),
        mock.patch.object(fusion, "_routes", {}),
        mock.patch.object(cpu, "plan", plan),
    ):
        jax.clear_caches()
        yield plans


def _observations(case: sweep.Case, times: dict[str, list[float]]) -> Iterator[dict[str, Any]]:
    """Yields the counts of work and the times for each layout. New times are added to `times`."""
    size = Size(case.steps, case.batch, min(case.hidden, 64), case.hidden)
    model = KINDS[case.kind].build(size)
    for in_lanes in (False, True):
        with _forced(in_lanes) as plans:
            ours = Program(model, case.job, fused=True)
        is_in_lanes = any(plan.translation.axes.lanes is not None for plan in plans)
        if "stablehlo.while" in ours.text or not plans or in_lanes != is_in_lanes:
            continue
        if (name := f"{tuple(case)} {in_lanes}") not in times:
            entries = {
                "fused": ours.compile(),
                "plain": Program(model, case.job, fused=False).compile(),
            }
            times[name] = list(measure.median_seconds(entries, 2, 0.04, False, 0).values())
        kernel: collections.Counter[str] = collections.Counter()
        xla: collections.Counter[str] = collections.Counter()
        for plan in plans:
            kernel.update(costs.work_in_kernel(plan.translation))
            xla.update(costs.work_in_xla(plan.totals.loop, plan.totals.loop.varying_ops))
        yield {"name": name, "kernel": kernel, "xla": xla, "seconds": times[name]}


def _fit(
    counts: list[dict[str, float]], seconds: np.ndarray
) -> tuple[dict[str, float], np.ndarray]:
    """Returns the prices, in nanoseconds, and the times that they predict."""
    names = sorted({name for each in counts for name in each})
    table = np.array([[each.get(name, 0) for name in names] for each in counts])
    weights = 1 / seconds
    for _ in range(
        20
    ):  # weighting by the mean of both makes a factor cost alike in both directions
        scaled = table * weights[:, None]
        norms = np.linalg.norm(scaled, axis=0) + 1e-30
        prices = nnls(scaled / norms, (seconds - _CALL_SECONDS) * weights)[0] / norms
        predicted = table @ prices + _CALL_SECONDS
        weights = 1 / np.sqrt(seconds * predicted)
    return {
        name: float(f"{1e9 * price:.2g}") for name, price in zip(names, prices, strict=True)
    }, predicted


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.prices", description=__doc__)
    parser.add_argument("times", type=Path, help="a file that keeps the times for another fit")
    parser.add_argument("--count", type=measure.positive, default=24, help="for each kind and job")
    arguments = parser.parse_args()
    times = json.loads(arguments.times.read_text()) if arguments.times.exists() else {}
    found: list[dict[str, Any]] = []
    for kind, job in itertools.product(_KINDS, ("infer", "train")):
        for case in sweep.sample(kind, job, arguments.count, seed=1):
            found += _observations(case, times)
        arguments.times.write_text(json.dumps(times))
    fused, plain = np.array([each["seconds"] for each in found]).T
    kernel_prices, kernel = _fit([each["kernel"] for each in found], fused)
    xla_prices, xla = _fit([each["xla"] for each in found], plain)
    print(f"XLA_PRICES = {xla_prices}\nKERNEL_PRICES = {kernel_prices}")
    for each, predicted, measured in zip(found, xla / kernel, plain / fused, strict=True):
        if (predicted > 1 and measured < 0.9) or (predicted < 1 and measured > 1.3):
            print(
                f"{each['name']}: a speed-up of {predicted:.2f} predicted, {measured:.2f} measured"
            )


if __name__ == "__main__":
    main()
