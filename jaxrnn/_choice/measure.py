"""A trial's child process: holds each candidate against the reference, and times it."""

import dataclasses
import functools
import math
import re
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._backends import REFERENCE
from jaxrnn._choice.records import Verdict
from jaxrnn._core.arguments import check_precision
from jaxrnn._core.arrays import add, cast, widened_type
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.devices import GPU_PLATFORMS
from jaxrnn._core.stack import Stack
from jaxrnn._core.weights import Weights

_JOBS = "values", "gradient", "second derivative"
_REPEATS = 3  # of each job, at the least
_TIMING_SECONDS = 0.15
_REFUSAL = re.compile("UNIMPLEMENTED|refuses")


def main(channel: int) -> None:
    """Sends None once it is ready, and then each candidate's verdict."""
    connection = Connection(channel)
    case, candidates, platform, ordinal, lifetime = connection.recv()
    signal.alarm(math.ceil(lifetime))  # in case the parent dies while a kernel hangs
    if platform in GPU_PLATFORMS:
        jax.config.update(f"jax_{platform}_visible_devices", str(ordinal))
    jax.config.update("jax_enable_x64", bool(case.dtype == np.float64))
    for inherited in ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"):
        jax.config.update(inherited, False)
    jax.config.update("jax_transfer_guard", "allow")

    primals, flags = data = jax.device_put(random_data(case))
    # Compiling is most of a trial's time, so programs compile side by side.
    pool = ThreadPoolExecutor()

    @functools.cache
    def programs_of(candidate: Backend) -> list[Future[Any]]:
        jobs = jobs_of(case, candidate)[: 2 + _is_kernel(candidate)]
        return [pool.submit(jax.jit(job).lower(*data).compile) for job in jobs]

    if REFERENCE in candidates:
        programs_of(REFERENCE)
    wide = cast(primals, widened_type(case.dtype))
    wanted = jax.device_get(jax.jit(yardstick(case))(wide, flags))
    connection.send(None)
    for candidate in candidates:
        try:
            programs = [program.result() for program in programs_of(candidate)]
            verdict = _judge(case, candidate, programs, data, wanted)
        except Exception as error:
            text = " ".join(f"raised {type(error).__name__}: {error}".split())[:400]
            verdict = Verdict(text, refused=bool(_REFUSAL.search(text)))
        connection.send(verdict)


def yardstick(case: Case) -> Callable[..., list[Any]]:
    """Every job on the reference at its most exact, as one program that is quick to compile."""
    wide, highest = widened_type(case.dtype), check_precision("highest")
    exact = dataclasses.replace(case, dtype=wide, precision=highest)
    jobs = jobs_of(exact, dataclasses.replace(REFERENCE, gpu_unroll=1))
    return lambda *data: [job(*data) for job in jobs]


def tolerance(case: Case) -> float:
    """A few times what right code gives, relative to an array's largest element."""
    precision = case.precision
    if case.dtype == np.float64:
        return 1e-9
    if type(precision) is tuple:  # anything but the highest may be TF32
        rounding = 1e-4 if lax.Precision.HIGHEST in precision else 1e-2
    else:
        rounding = 1e-4 if precision in (None, lax.DotAlgorithmPreset.F32_F32_F32) else 5e-2
    return max(rounding, {"bfloat16": 5e-2, "float16": 1e-2}.get(case.dtype.name, 0))


def _is_kernel(candidate: Backend) -> bool:
    """The reference is there to be timed, and a vendor leaves the second derivative to others."""
    return candidate != REFERENCE and not candidate.is_vendor


def _judge(case: Case, candidate: Backend, jobs: list[Any], data: Any, wanted: Any) -> Verdict:
    worst = 0.0
    for name, job, want in zip(_JOBS, jobs, wanted, strict=False):
        first, *again = (jax.tree.leaves(jax.device_get(job(*data))) for _ in range(_REPEATS))
        for got in (first, *again):
            if not all(np.isfinite(array.astype(np.float64)).all() for array in got):
                return Verdict(f"gave NaN or infinity in its {name}")
            worst = max(worst, *map(_error, got, jax.tree.leaves(want)))
        if worst > tolerance(case):
            return Verdict(f"was off by {worst:.1e} in its {name}", error=worst)
        repeats = all(all(map(np.array_equal, first, got)) for got in again)
        if _is_kernel(candidate) and not repeats:
            return Verdict(f"gave different bits on a repeat of its {name}", error=worst)
    infer, train = (_median_seconds(job, data) for job in jobs[:2])
    return Verdict(error=worst, infer=infer, train=train)


def _error(got: np.ndarray, want: np.ndarray) -> float:
    difference = np.abs(got.astype(want.dtype) - want).max()
    return float(difference) / max(float(np.abs(want).max()), 1e-30)


def _median_seconds(job: Callable[..., Any], data: Any) -> float:
    times: list[float] = []
    while len(times) < _REPEATS or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready(job(*data))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def jobs_of(case: Case, backend: Backend) -> list[Any]:
    """The functions of the primals and the flags that `_JOBS` names."""
    # Naming the reference would give a cell's `custom_vjp`, which is not what None runs.
    choice = Choice((backend, REFERENCE), named=backend.platform is not None)

    def values(primals: Any, flags: Any, reverse: bool = False) -> Any:
        weights, x, state = primals
        if case.operation == "cell":
            return _cell_in_a_loop(choice, case.cell, weights, x, state)
        stack = Stack((weights,), x, state, case.cell, case.dtype, case.precision, **flags)
        stack = dataclasses.replace(stack, reverse=reverse)
        return cast(backend.run_network(choice, stack), case.dtype)

    gradient = jax.grad(lambda *data: _score(values(*data)))
    # The last job reads backwards, so that a trial takes the kernels through time in both orders.
    one_way = case.sizes.directions == 1
    return [values, gradient, jax.grad(lambda *data: _score(gradient(*data, one_way)[1]))]


def _score(tree: Any) -> jax.Array:
    """A loss with curvature, in which neighbours count differently. It keeps float16 in range."""

    def score(array: jax.Array) -> jax.Array:
        wide = widened_type(array.dtype)
        phases = (jnp.arange(array.size, dtype=jnp.int32) % 101).astype(wide).reshape(array.shape)
        return jnp.cos(array.astype(wide) + phases).sum() / 8

    return functools.reduce(jnp.add, map(score, jax.tree.leaves(tree)))


def _cell_in_a_loop(choice: Choice, cell: Cell, gains: Any, x: Any, state: Any) -> Any:
    """Elementwise gains stand in for the product with `w_hh`, which is no part of a cell."""

    def step(state: Any, from_x: jax.Array) -> tuple[Any, jax.Array]:
        sums = add({cell.sums[0]: from_x}, {cell.sums[-1]: jnp.tile(state[0], cell.gates) * gains})
        new = choice.best.run_cell(choice, cell, sums | {cell.previous: state[-1]})
        return tuple(new[name] for name in cell.states), new["h"]

    return lax.scan(step, tuple(part[0] for part in state), x)


def random_data(case: Case) -> tuple[Any, dict[str, np.ndarray]]:
    """The weights, `x` and the state, which are differentiated; and the flags."""
    rng, cell, sizes = np.random.default_rng(0), case.cell, case.sizes
    steps, batch, columns = case.steps, case.batch, cell.gates * sizes.hidden

    def draw(*shape: int, bound: float = 1.0) -> np.ndarray:
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)

    def weights() -> Weights:
        w_ih = draw(sizes.input, columns, bound=sizes.input**-0.5)
        w_hh = draw(sizes.output, columns, bound=sizes.output**-0.5)
        b_ih, b_hh = draw(2, columns, bound=0.5)
        if not cell.reads:  # The cell is piecewise linear. Near a kink, rounding would flip slopes.
            w_hh, b_ih = w_hh / 8, 6 * np.sign(b_ih)
        w_proj = (
            draw(sizes.hidden, sizes.output, bound=sizes.hidden**-0.5) if case.variants else None
        )
        return Weights(w_ih, w_hh, b_ih, b_hh, w_proj=w_proj)

    state = tuple(draw(sizes.directions, batch, width) for width in sizes.state_widths(cell))
    if case.operation == "cell":
        return cast((draw(1, columns), draw(steps, batch, columns), state), case.dtype), {}
    lengths = rng.integers(steps // 2, steps, batch, np.int32)
    lengths[1:3] = (0, steps)[: batch - 1]
    mask, resets = rng.random((2, steps, batch)) < [[[0.8]], [[0.1]]]
    flags = {"lengths": lengths, "mask": mask, "resets": resets}
    x = draw(steps, batch, sizes.input, bound=2)
    if case.flags:
        x[np.arange(steps)[:, None] >= lengths] = np.nan  # which must reach nothing
    layer = tuple(weights() for _ in range(sizes.directions))
    return cast((layer, x, state), case.dtype), {name: flags[name] for name in case.flags}
