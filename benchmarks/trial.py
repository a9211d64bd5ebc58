"""Measures the CPU time that a trial adds to the first training step of an LSTM on a GPU.

It runs the step in two new processes: one with no records, and then one with those that the first
left. Each one's time includes that of all its children.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile

import jax
import numpy as np

import jaxrnn
from benchmarks.tables import print_table

_STEPS, _BATCH, _HIDDEN = 100, 32, 256


def training_step(dtype: str) -> None:
    """Takes the step, and prints the implementation that it ran on."""
    lstm = jaxrnn.LSTM.init(jax.random.key(0), _HIDDEN, _HIDDEN, dtype=dtype)
    x = np.ones((_BATCH, _STEPS, _HIDDEN), jax.numpy.dtype(dtype))
    jax.block_until_ready(jax.jit(jax.grad(lambda lstm, x: (lstm(x)[0] ** 2).sum()))(lstm, x))
    print(lstm.explain(x).implementation)


def cpu_seconds(dtype: str, records: str) -> tuple[float, int, str]:
    """Returns a new process's CPU time, its number of trials and checks, and its implementation."""

    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    # NVRTC keeps what it compiles in the driver's cache, which would make the first run warm.
    environment = os.environ | {"JAXRNN_CACHE_DIR": records, "CUDA_CACHE_DISABLE": "1"}
    program = f"from benchmarks.trial import training_step; training_step({dtype!r})"
    before = used()
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return used() - before, done.stderr.count("running a one-time"), done.stdout.strip()


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.trial", description=__doc__).parse_args()
    rows = []
    for dtype in ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as records:
            cold, cold_count, name = cpu_seconds(dtype, records)
            warm, warm_count, _ = cpu_seconds(dtype, records)
        times = (f"{seconds:.1f}" for seconds in (cold, warm, cold - warm))
        rows.append([dtype, name, *times, f"{cold_count} / {warm_count}"])
    header = ["Type", "Runs on", "Cold", "Warm", "Added", "Trials and checks: cold / warm"]
    print_table("CPU seconds of a process that takes one training step", header, rows)


if __name__ == "__main__":
    main()
