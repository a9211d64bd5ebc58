"""Checks one launch of our CUDA kernels against the CPU kernels. It runs in a child process.

The launch is the one that the user's program will make, on other data and over fewer steps. Random
sequences exercise the exchange between blocks and every argument that a call may vary. In 16 bits
their rounding would hide the loss of a few weights, so single steps from a one-hot state follow.
Each of those shows one row or one unit's columns of `w_hh` by itself.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrnn._backends import Cuda, cuda_calls
from jaxrnn._backends.cuda_calls import TILE_ROWS, StepLaunch, SweepLaunch
from jaxrnn._choice import comparison
from jaxrnn._choice.child import Attempt, Watchdog
from jaxrnn._choice.records import Verdict
from jaxrnn._core.arguments import check_precision
from jaxrnn._core.backend import Case, Choice
from jaxrnn._core.flags import RESET, SKIP
from jaxrnn._ops.primitive import COTANGENT
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep.primitive import SEQUENCES, Sweep

HostArrays = dict[str, np.ndarray]

# Nothing here is timed, so autotuning would only make compiling slower.
_COMPILER_OPTIONS: Any = {"xla_gpu_autotune_level": 0}
_ROUNDINGS = {"bf16": "bfloat16", "f16": "float16", "tf32": "tf32", "f32": "float32"}
# The data are of order 1. An array that is far smaller is a sum that happened to cancel.
_LEAST_SCALE = 0.25


class _TestProgram(NamedTuple):
    """A function for the GPU, and sets of arguments to try it on, each with its right answer."""

    function: Callable[..., Any]
    problems: list[tuple[tuple[Any, ...], Any]]


class _RunSettings(NamedTuple):
    """The settings that may differ between two calls that lead to the same launch of a sweep."""

    steps: int
    empty_rows: int  # how many rows of the last tile are unused
    reverse: bool
    ends: str  # which of the states h and c enter and leave at the ends of the sequence
    biases: str | None  # whether each group has its "own", or they are "shared", or absent


# A team's second job starts in the phase of its mailboxes that the steps leave, modulo 4. These
# counts cover all four phases, and go twice round the ring into which a thread loads ahead.
_RANDOM_RUNS = [
    _RunSettings(steps=9, empty_rows=0, reverse=False, ends="hc", biases="own"),
    _RunSettings(steps=10, empty_rows=TILE_ROWS - 1, reverse=True, ends="", biases=None),
    _RunSettings(steps=11, empty_rows=3, reverse=True, ends="h", biases="shared"),
    _RunSettings(steps=8, empty_rows=4, reverse=False, ends="c", biases="own"),
]
_ONE_HOT_RUN = _RunSettings(steps=1, empty_rows=0, reverse=False, ends="hc", biases="own")


def prepare(launch: SweepLaunch | StepLaunch) -> Attempt:
    """Computes the right answers, and returns the function that judges the launch."""
    rng = np.random.default_rng(0)
    if isinstance(launch, StepLaunch):
        programs, rounding = list(_step_programs(launch, rng)), launch.dtype.name
    else:
        programs = [_random_sweep(launch, arguments, rng) for arguments in _RANDOM_RUNS]
        programs, rounding = [*programs, _one_hot_sweeps(launch, rng)], _ROUNDINGS[launch.format]
    return functools.partial(_judge, launch, programs, comparison.TOLERANCES[rounding])


def _judge(
    launch: Any, programs: list[_TestProgram], tolerance: float, watchdog: Watchdog
) -> Verdict:
    """Runs each program twice on each problem, and returns the first failure or the worst error."""
    worst = 0.0
    for function, problems in programs:
        # Donating the arguments lets a step write over them, as it may in a user's program.
        lowered = jax.jit(function, donate_argnums=(0, 1)).lower(*problems[0][0])
        compiled = lowered.compile(_COMPILER_OPTIONS)
        for arguments, answer in problems:
            run = functools.partial(compiled, *arguments)
            first, repeat = watchdog.watch(run, is_first=True), watchdog.watch(run)
            what = f"its kernel {launch}"
            verdict = comparison.judge(what, first, repeat, answer, tolerance, True, _LEAST_SCALE)
            if verdict.failure:
                return verdict
            worst = max(worst, verdict.error or 0.0)
    return Verdict(error=worst)


def _draw(rng: np.random.Generator, shape: Any, least: float = -1, most: float = 1) -> np.ndarray:
    """Returns random multiples of 1/64, which every format holds exactly."""
    numerators = rng.integers(int(64 * least), int(64 * most) + 1, shape, dtype=np.int16)
    return numerators / np.float32(64)


class _SweepData:
    """The shapes of one call of a sweep, and the names of its optional operands and results."""

    def __init__(self, launch: SweepLaunch, arguments: _RunSettings) -> None:
        self.launch, self.arguments, cell = launch, arguments, launch.cell
        self.sweep = Sweep(
            kind=launch.kind,
            cell=cell,
            choice=comparison.cpu_choice(Case("network", np.dtype(np.float32), cell)),
            reverse=arguments.reverse,
            precision=check_precision("highest"),
            factor_type=None,
        )
        # Groups can share a matrix along their first axis or their last, so the runs do both.
        order = -1 if arguments.reverse else 1
        self.groups = (launch.groups // launch.matrices, launch.matrices)[::order]
        self.matrices = (1, launch.matrices)[::order]
        self.rows = launch.tiles * TILE_ROWS - arguments.empty_rows

        def ends(suffix: str, others: tuple[str, ...]) -> tuple[str, ...]:
            """Returns the names of the states at one end.

            A call needs some input and some result.
            """
            kept = [state for state in cell.states if state in arguments.ends]
            return tuple(state + suffix for state in kept or ([] if others else cell.states))

        entering, leaving = ("_last", "0") if launch.kind == "adjoint" else ("0", "_last")
        self.biases = tuple(f"b_{name}" for name in cell.sums if arguments.biases)
        self.inputs = launch.inputs + ends(entering, launch.inputs)
        self.results = launch.results + ends(leaving, launch.results)
        if launch.kind == "adjoint":
            self.results += self.biases

        self._on_cpu = jax.jit(self._meaning)
        self._residuals = jax.jit(self._forward)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Returns the shape of the named array in this call."""
        hidden, steps = self.launch.hidden, self.arguments.steps
        columns = self.launch.cell.gates * hidden
        if name in ("w_hh", "w_ih"):
            return (*self.matrices, hidden if name == "w_hh" else 1, columns)
        if name.startswith("b_"):
            return (*(self.groups if self.arguments.biases == "own" else (1, 1)), columns)
        widths = {"z": (columns,), "q": (columns,), "x": (1,), "flags": ()}
        time = (steps,) if name in SEQUENCES else ()
        return (*self.groups, *time, self.rows, *widths.get(name, [hidden]))

    def primals(self, draw: Callable[[Any], np.ndarray]) -> HostArrays:
        """Returns a forward sweep's operands but `w_hh`. As `z` is given, `x` is one zero."""
        names = ["z", *self.biases, *(f"{state}0" for state in self.launch.cell.states)]
        primals = {name: draw(self.shape_of(name)) for name in names}
        primals |= {name: np.zeros(self.shape_of(name), np.float32) for name in ("x", "w_ih")}
        if self.launch.has_flags:
            primals["flags"] = np.zeros(self.shape_of("flags"), np.int8)
        return primals

    def linearised_at(self, primals: HostArrays) -> HostArrays:
        """Returns the primals of a linear sweep: the residuals of a forward one."""
        saved = comparison.on_cpu(self._residuals, primals)
        # A ReLU's slope would change if its value rounded to zero in float16.
        saved["h"] = np.where(np.abs(saved["h"]) < 2**-20, np.float32(0), saved["h"])
        return {n: a for n, a in primals.items() if n not in ("z", *self.biases)} | saved

    def problem(self, primals: HostArrays, linear: HostArrays) -> tuple[tuple[Any, ...], Any]:
        """Returns these arguments with their right answer, which the CPU computes."""
        return (primals, linear), comparison.on_cpu(self._on_cpu, primals, linear)

    def on_gpu(self, primals: Any, linear: Any) -> Any:
        """Returns the results of the launch that is being checked."""
        inputs = linear or {n: primals[n] for n in primals if n in ("z", "h0", "c0", *self.biases)}
        return cuda_calls.run_sweep(self.sweep, self.launch.format, primals, inputs, self.results)

    def _meaning(self, primals: Any, linear: Any) -> Any:
        return self.sweep.bind(primals, linear, self.results)

    def _forward(self, primals: Any) -> Any:
        cell = self.launch.cell
        saved = (*cell.states, "gates") if cell.saved else cell.states
        return dataclasses.replace(self.sweep, kind="forward").bind(primals, {}, saved)


def _random_sweep(
    launch: SweepLaunch, arguments: _RunSettings, rng: np.random.Generator
) -> _TestProgram:
    """Returns a sweep over random sequences, with random flags if the launch has any."""
    data = _SweepData(launch, arguments)
    primals = data.primals(functools.partial(_draw, rng))
    # A power of two near 1/√H keeps the weights exact, and the state from magnifying errors.
    scale = np.float32(2.0 ** -(launch.hidden.bit_length() // 2))
    primals["w_hh"] = _draw(rng, data.shape_of("w_hh")) * scale
    if launch.has_flags:
        flags = np.array([0, SKIP, RESET], np.int8)
        primals["flags"] = rng.choice(flags, data.shape_of("flags"), p=[0.7, 0.2, 0.1])
        primals["z"][primals["flags"] == SKIP] = np.nan  # which must reach nothing
    if launch.kind == "forward":
        return _TestProgram(data.on_gpu, [data.problem(primals, {})])
    linear = {name: _draw(rng, data.shape_of(name)) for name in data.inputs}
    return _TestProgram(data.on_gpu, [data.problem(data.linearised_at(primals), linear)])


def _one_hot_sweeps(launch: SweepLaunch, rng: np.random.Generator) -> _TestProgram:
    """Returns single steps from one-hot states, enough of them to reach every hidden unit."""
    data = _SweepData(launch, _ONE_HOT_RUN)
    # With these values no gate is saturated, and no slope is near zero.
    primals = data.primals(lambda shape: _draw(rng, shape, 0.25, 0.5))
    primals["h0"] = np.zeros_like(primals["h0"])
    shape = data.shape_of("w_hh")
    primals["w_hh"] = _draw(rng, shape, 1, 2) * rng.choice(np.array([-1, 1], np.float32), shape)
    if launch.kind != "forward":
        primals = data.linearised_at(primals)
    zeros = {name: np.zeros(data.shape_of(name), np.float32) for name in data.inputs}

    problems, rows = [], np.arange(launch.groups * data.rows).reshape(*data.groups, data.rows, 1)
    for first in range(0, launch.hidden, rows.size):
        one_hot = ((first + rows) % launch.hidden == np.arange(launch.hidden)).astype(np.float32)
        if launch.kind == "forward":
            problems.append(data.problem(primals | {"h0": one_hot}, {}))
        else:
            entering = "h_last" if launch.kind == "adjoint" else "h0"
            problems.append(data.problem(primals, zeros | {entering: one_hot}))
    return _TestProgram(data.on_gpu, problems)


def _step_programs(launch: StepLaunch, rng: np.random.Generator) -> Iterator[_TestProgram]:
    """Yields a step with all its results and with `h` alone; or a gradient, a tangent and both."""
    cell = launch.cell
    inputs, outputs = (*cell.sums, cell.previous), cell.states
    cotangents = tuple(COTANGENT + name for name in outputs)
    # The names of the further primals, of the linear inputs and of the results.
    calls: list[Any] = [((), (), outputs), ((), (), ("h",))]
    if launch.kind == "linear":
        both = inputs + outputs
        calls = [((), outputs, inputs), ((), inputs, outputs), (cotangents, both, both)]

    def draw(names: tuple[str, ...]) -> HostArrays:
        widths = {name: launch.hidden * (cell.gates if name in cell.sums else 1) for name in names}
        return {name: _draw(rng, (launch.rows, width)) for name, width in widths.items()}

    on_cpu = StepCall(
        kind=launch.kind, cell=cell, choice=comparison.cpu_choice(Case("cell", launch.dtype, cell))
    )
    on_gpu = dataclasses.replace(on_cpu, choice=Choice((Cuda(),), named=True))
    for primals, linear, results in calls:
        arguments = draw(inputs + primals), draw(linear)
        meaning = jax.jit(functools.partial(on_cpu.bind, results=results))
        narrow = jax.tree.map(lambda array: array.astype(launch.dtype), arguments)
        problem = narrow, comparison.on_cpu(meaning, *arguments)
        yield _TestProgram(functools.partial(on_gpu.bind, results=results), [problem])
