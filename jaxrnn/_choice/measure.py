"""Compares each candidate back end with the CPU, and times it. It runs in a trial's child."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._backends import REFERENCE
from jaxrnn._choice import comparison
from jaxrnn._choice.child import Attempt, Watchdog
from jaxrnn._choice.records import Verdict
from jaxrnn._core.arguments import check_precision
from jaxrnn._core.arrays import add, cast, widened_type
from jaxrnn._core.backend import Backend, Case, Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.stack import Stack
from jaxrnn._core.weights import Weights

_JOBS = "values", "gradient"
# Each job is timed at least this often, and for at least this long.
_TIMED_RUNS, _TIMING_SECONDS = 3, 0.1
# Choosing among Triton's versions of each product would take nine tenths of a trial's compilation.
# cuBLAS takes the products instead, and XLA still picks the fastest of its algorithms.
_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def prepare(case: Case, candidate: Backend) -> Attempt:
    """Computes the right answers, and returns the function that judges the candidate."""
    jax.config.update("jax_enable_x64", bool(case.dtype == np.float64))
    return functools.partial(_judge, case, candidate, *_data_and_answers(case))


@functools.cache
def _data_and_answers(case: Case) -> tuple[Any, list[Any]]:
    """Returns the case's data on the device, and each job's right answer, from the CPU."""
    primals, flags = data = random_data(case)
    wide = widened_type(case.dtype)
    exact = dataclasses.replace(case, dtype=wide, precision=check_precision("highest"))
    jobs = jobs_of(exact, comparison.cpu_choice(exact))
    widened = jax.tree.map(lambda array: array.astype(wide), primals)
    return jax.device_put(data), [comparison.on_cpu(jax.jit(job), widened, flags) for job in jobs]


def _judge(
    case: Case, candidate: Backend, data: Any, answers: list[Any], watchdog: Watchdog
) -> Verdict:
    """Compiles, times and compares the candidate's two jobs, and returns its verdict."""
    # Naming the reference would give a cell's `custom_vjp`, which is not what None runs.
    choice = Choice((candidate, REFERENCE), named=candidate.platform is not None)
    lowered = [jax.jit(job).lower(*data) for job in jobs_of(case, choice)]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(_COMPILER_OPTIONS), lowered))

    errors, seconds = [], []
    is_ours = candidate != REFERENCE and not candidate.is_vendor
    for name, program, answer in zip(_JOBS, programs, answers, strict=True):
        run = functools.partial(program, *data)
        first = watchdog.watch(run, is_first=True)
        median, last = _time(functools.partial(watchdog.watch, run))
        verdict = comparison.judge(f"its {name}", first, last, answer, _tolerance(case), is_ours)
        if verdict.failure:
            return verdict
        errors.append(verdict.error or 0.0)
        seconds.append(median)
    return Verdict(error=max(errors), infer=seconds[0], train=seconds[1])


def _time(run: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the median time of some runs, in seconds, and the results of the last."""
    times: list[float] = []
    while len(times) < _TIMED_RUNS or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        results = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), results


def _tolerance(case: Case) -> float:
    """Returns the tolerance for the coarser of the case's type and its products."""
    if type(case.precision) is tuple:  # anything but the highest may be TF32
        products = "float32" if lax.Precision.HIGHEST in case.precision else "tf32"
    elif case.precision in (None, lax.DotAlgorithmPreset.F32_F32_F32):
        products = "float32"
    else:
        products = "bfloat16"
    roundings = ["float64"] if case.dtype == np.float64 else [case.dtype.name, products]
    return max(comparison.TOLERANCES[rounding] for rounding in roundings)


def jobs_of(case: Case, choice: Choice) -> list[Any]:
    """Returns the functions of the primals and the flags that `_JOBS` names."""

    def values(primals: Any, flags: Any) -> Any:
        weights, x, state = primals
        if case.operation == "cell":
            return _cell_in_a_loop(choice, case.cell, weights, x, state)
        stack = Stack((weights,), x, state, case.cell, case.dtype, case.precision, **flags)
        return cast(choice.best.run_network(choice, stack), case.dtype)

    return [values, jax.grad(lambda *data: _score(values(*data)))]


def _score(tree: Any) -> jax.Array:
    """Returns a loss that has curvature, and in which neighbouring elements count differently.

    Its gradient is small enough for float16.
    """

    def score(array: jax.Array) -> jax.Array:
        wide = widened_type(array.dtype)
        phases = (jnp.arange(array.size, dtype=jnp.int32) % 101).astype(wide).reshape(array.shape)
        return jnp.cos(array.astype(wide) + phases).sum() / 8

    return functools.reduce(jnp.add, map(score, jax.tree.leaves(tree)))


def _cell_in_a_loop(choice: Choice, cell: Cell, scales: Any, x: Any, state: Any) -> Any:
    """Scans a single-step cell over `x`, as a user's own loop would.

    An elementwise product with `scales` stands in for that with `w_hh`, which is no part of a cell.
    """

    def step(state: Any, from_x: jax.Array) -> tuple[Any, jax.Array]:
        sums = add({cell.sums[0]: from_x}, {cell.sums[-1]: jnp.tile(state[0], cell.gates) * scales})
        new = choice.best.run_cell(choice, cell, sums | {cell.previous: state[-1]})
        return tuple(new[name] for name in cell.states), new["h"]

    return lax.scan(step, tuple(part[0] for part in state), x)


def random_data(case: Case) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns random `(weights, x, state)`, and a dict of any lengths, mask and resets."""
    rng, cell, sizes = np.random.default_rng(0), case.cell, case.sizes
    steps, batch, columns = case.steps, case.batch, cell.gates * sizes.hidden

    def draw(*shape: int, bound: float = 1.0) -> np.ndarray:
        return (2 * rng.random(shape, np.float32) - 1) * np.float32(bound)

    def weights() -> Weights:
        """Returns weights under which a kernel's fault shows, and rounding errors do not grow."""
        w_ih = draw(sizes.input, columns, bound=sizes.input**-0.5)
        w_hh = draw(sizes.output, columns, bound=sizes.output**-0.5 / 2)
        # Each row gets a large weight in each gate, or the loss of a row would pass for rounding.
        rows = np.ravel([rng.permutation(sizes.hidden) % sizes.output for _ in range(cell.gates)])
        large = 1.5 if cell.gates > 1 else 0.75  # any more would magnify errors from step to step
        w_hh[rows, np.arange(columns)] = rng.choice([-large, large], columns)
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
    lengths[1:3] = (0, steps)[: batch - 1]  # an empty row and a full one, if there is room
    mask, resets = rng.random((2, steps, batch)) < [[[0.8]], [[0.1]]]
    flags = {"lengths": lengths, "mask": mask, "resets": resets}
    x = draw(steps, batch, sizes.input, bound=2)
    if case.flags:
        x[np.arange(steps)[:, None] >= lengths] = np.nan  # which must reach nothing
    layer = tuple(weights() for _ in range(sizes.directions))
    return cast((layer, x, state), case.dtype), {name: flags[name] for name in case.flags}
