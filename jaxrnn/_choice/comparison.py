"""Computes the right answers for trials and checks on the CPU, and compares a GPU's with them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrnn._backends import REFERENCE, Cpu
from jaxrnn._choice.records import Verdict
from jaxrnn._core.backend import Case, Choice

# For each kind of rounding, a few times the error of right code, as `judge` measures it.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}


def cpu_choice(case: Case) -> Choice:
    """Returns our CPU kernels, which need little compiling, or the reference if they decline."""
    cpu = Cpu()
    declines = cpu.unavailable() or cpu.unsupported(case)
    return Choice((REFERENCE,) if declines else (cpu, REFERENCE))


def on_cpu(function: Callable[..., Any], *arrays: Any) -> Any:
    """Calls a compiled function of NumPy arrays on the CPU, and returns NumPy arrays."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_get(function(*arrays))


def judge(
    what: str,
    first: Any,
    repeat: Any,
    answer: Any,
    tolerance: float,
    must_repeat: bool,
    least_scale: float = 1e-30,
) -> Verdict:
    """Returns the verdict on two runs of one program, each of which gave a tree of arrays.

    An array's error is relative to the largest element of the right answer, or to `least_scale` if
    that is larger. With `must_repeat`, the two runs must also agree to the bit.
    """
    runs = [jax.tree.leaves(jax.device_get(results)) for results in (first, repeat)]
    worst = 0.0
    for *arrays, want in zip(*runs, jax.tree.leaves(answer), strict=True):
        scale = max(float(np.abs(want).max()), least_scale)
        for got in arrays:
            error = float(np.abs(got.astype(want.dtype) - want).max()) / scale
            if not np.isfinite(error):
                return Verdict(f"gave NaN or infinity in {what}")
            worst = max(worst, error)
    if worst > tolerance:
        return Verdict(f"was off by {worst:.1e} in {what}", error=worst)
    if must_repeat and not all(map(np.array_equal, *runs)):
        return Verdict(f"gave different bits on a repeat of {what}", error=worst)
    return Verdict(error=worst)
