"""A model's job compiled twice, as it is and with `fuse` around it, and the check that they agree.

infer    the outputs
train    the gradient of their sum of squares, in the parameters and x
penalty  the parameters' gradient of the squared x-gradient of that loss
"""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from benchmarks import measure
from benchmarks.contenders import Entry
from benchmarks.models.building import Model, Sampled

_TOLERANCE = 1e-3
# A choice is within rounding of a tie about once in ten million, so few rows ever meet one.
_MOST_DIVERGED = 0.05


class Disagreement(Exception):
    """The fused model computes something else, so its time would mean nothing."""


class Agreement(NamedTuple):
    distance: float
    diverged_rows: int

    def __str__(self) -> str:
        rows = f", without {self.diverged_rows} row(s) that chose otherwise"
        return f"{self.distance:.0e}" + rows * bool(self.diverged_rows)


def _checksums(choices: Any) -> jax.Array:
    """Returns a number for each row that changes if a choice changes, or moves to another step."""
    total = jnp.uint32(0)
    for array in jax.tree.leaves(choices):
        rows = array.reshape(len(array), -1).astype("uint32")
        weights = np.random.default_rng(0).integers(2**32, size=(1, rows.shape[1]), dtype="uint32")
        total += (rows * (weights | 1)).sum(1, dtype="uint32")
    return total


def _as_job(apply: Callable[..., Any], job: str) -> Callable[..., Any]:
    """Returns a function from the arguments to the job's result and the model's choices, if any.

    `counted` says which rows of a sampled model enter the loss.
    """

    def infer(params: Any, x: Any, data: Any, counted: Any) -> Any:
        result = apply(params, x, *data)
        return tuple(result) if isinstance(result, Sampled) else (result, None)

    def loss(params: Any, x: Any, data: Any, counted: Any) -> Any:
        outputs, choices = infer(params, x, data, counted)
        squares = [y**2 for y in jax.tree.leaves(outputs)]
        if choices is None:
            return sum(map(jnp.sum, squares)), None
        rows = sum(square.reshape(len(square), -1).sum(1) for square in squares)
        return jnp.sum(rows, where=counted), _checksums(choices)

    def penalty(*arguments: Any) -> Any:
        slopes, choices = jax.grad(loss, 1, has_aux=True)(*arguments)
        return sum((jnp.sum(slope**2) for slope in jax.tree.leaves(slopes)), 0.0), choices

    train = jax.grad(loss, (0, 1), has_aux=True)
    return {"infer": infer, "train": train, "penalty": jax.grad(penalty, has_aux=True)}[job]


class Program:
    """One job of one model. It is lowered at once, and must be compiled before it is run."""

    def __init__(self, model: Model, job: str, *, fused: bool) -> None:
        self.job, self._arguments = job, (model.params, model.x, model.data)
        self._all_rows = None if model.rows is None else jnp.ones(model.rows, bool)
        function = _as_job(model.edited if fused and model.edited else model.apply, job)
        start = time.perf_counter()
        with jaxrnn.fusing(fused):  # which is `fuse` around the job
            self._lowered: Any = jax.jit(function).lower(*self._arguments, self._all_rows)
        self._lowering_seconds = time.perf_counter() - start
        self.text = self._lowered.as_text()

    @property
    def runs_on(self) -> str:
        """The names of the kernels of ours that the program calls."""
        kernels = set(re.findall(r"custom_call @jaxrnn_(\w+)_v\d", self.text))
        return ", ".join(sorted(kernels)) or "XLA"

    def compile(self) -> Entry:
        start = time.perf_counter()
        self._compiled = self._lowered.compile()
        seconds = self._lowering_seconds + time.perf_counter() - start
        return Entry(self.run, seconds, self._compiled.memory_analysis().temp_size_in_bytes)

    def run(self, counted: Any = None) -> Any:
        counted = self._all_rows if counted is None else counted
        return jax.block_until_ready(self._compiled(*self._arguments, counted))


def check_agreement(fused: Program, plain: Program) -> Agreement:
    """Raises `Disagreement` unless the two programs compute the same thing.

    Rounding may flip a choice at a near tie, and that row then goes its own way. A few such rows
    are left out of both results, and reported. All the other rows must agree as usual.
    """
    (got, our_choices), (want, their_choices) = fused.run(), plain.run()
    diverged = 0
    if their_choices is not None:
        pairs = zip(*map(jax.tree.leaves, (our_choices, their_choices)), strict=True)
        alike = np.all([np.equal(a, b).reshape(len(a), -1).all(1) for a, b in pairs], axis=0)
        diverged = int(np.sum(~alike))
        if diverged > max(1, _MOST_DIVERGED * len(alike)) or not alike.any():
            raise Disagreement(f"{diverged} of {len(alike)} rows chose otherwise")
        if diverged and plain.job == "infer":
            got, want = jax.tree.map(lambda y: y[alike], (got, want))
        elif diverged:
            got, want = fused.run(alike)[0], plain.run(alike)[0]
    distance = measure.worst_distance(got, want)
    if not distance < _TOLERANCE:
        raise Disagreement(f"differs by {distance:.0e}")
    return Agreement(distance, diverged)
