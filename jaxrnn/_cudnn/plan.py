"""The decisions about a cuDNN call: its type, its algorithm and the size of its reserve.

docs/cudnn.md has the measurements behind them.
"""

from typing import Any

import numpy as np
from jax import lax

from jaxrnn._arrays import widened_type
from jaxrnn._formula import GATES, Formula
from jaxrnn._problem import Problem
from jaxrnn._vendor import Spec
from jaxrnn._weights import Sizes, check_layers

# The widest H that SMALL_H takes, in inference and in training.
_SMALL_H = {"lstm": (192, 128), "gru": (192, 128), "tanh": (384, 256), "relu": (384, 256)}
# The values that training saves for each unit and step.
_SAVED = {"lstm": 5, "gru": 6, "tanh": 1, "relu": 1}


def max_steps(formula: Formula, sizes: Sizes, batch: int) -> int:
    return 65_535 if sizes.layers * sizes.directions * batch * sizes.hidden < 2**31 else 0


def attributes(spec: Spec, x: Any, training: bool) -> dict[str, Any]:
    preferred = algorithms(spec.formula.cell, spec.sizes, x.shape[1], x.dtype, training)
    return {"algorithms": " ".join(preferred), "allow_tf32": allows_tf32(spec.precision)}


def allows_tf32(precision: Any) -> bool:
    """A named dot algorithm gets true float32, the nearest that cuDNN has to any of them."""
    return isinstance(precision, tuple) and lax.Precision.HIGHEST not in precision


def compute_type(problem: Problem, ragged: bool) -> np.dtype:
    """cuDNN rounds the state to the call's type, so 16-bit networks run in float32.

    The exception is a float16 call that would lose its only fast algorithm that way, and whose
    caller asked for neither a wider state nor more precision.
    """
    _, sizes = check_layers(problem.layers, GATES[problem.formula.kind])
    keeps_float16 = (
        problem.dtype == np.float16
        and all(part.dtype == np.float16 for part in problem.state)
        and allows_tf32(problem.precision)
        and not ragged
        and sizes.output == sizes.hidden
        and _SMALL_H[problem.formula.cell][1] < sizes.hidden <= 1024
    )
    return problem.dtype if keeps_float16 else widened_type(problem.dtype)


def algorithms(cell: str, sizes: Sizes, batch: int, dtype: np.dtype, training: bool) -> list[str]:
    """The persistent algorithms that beat STANDARD on full rows, fastest first.

    The handler takes the first that the card runs, and STANDARD if none does or rows are ragged.
    """
    if dtype not in (np.float32, np.float16) or sizes.output != sizes.hidden:
        return []
    small_h = ["small_h"] if sizes.hidden <= _SMALL_H[cell][training] else []
    if dtype == np.float16:
        return [*small_h, "persist_static"]
    # In float32, PERSIST_STATIC takes about 1 µs a row for each step; STANDARD, 20 µs a step.
    if batch > 8 or not 128 <= sizes.hidden <= 512:
        return small_h
    return ["persist_static", *small_h] if batch == 1 else [*small_h, "persist_static"]


def reserve_bytes(cell: str, sizes: Sizes, x: Any) -> int:
    """A bound on what cuDNN 9.19 asks for, from shapes alone, so that lowering needs no card.

    Should a release ask for more, the backward handler runs the forward call again.
    """
    steps, batch, _ = x.shape
    passes, itemsize = sizes.layers * sizes.directions, np.dtype(x.dtype).itemsize
    values = passes * _SAVED[cell] * sizes.hidden
    values += (sizes.layers - 1) * sizes.directions * sizes.hidden  # between the layers
    if sizes.output != sizes.hidden:
        values += passes * (sizes.hidden + sizes.output)
    return steps * batch * values * itemsize + 4096  # for a header and alignment
