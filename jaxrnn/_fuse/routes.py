"""Decides what runs a scan: a network, the general kernel, or XLA as before."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxrnn._choice import settings
from jaxrnn._choice.choose import Explanation, choose
from jaxrnn._core.backend import Case
from jaxrnn._fuse import networks
from jaxrnn._fuse.mapping import UNMAPPED, Mapping
from jaxrnn._fuse.recognition import recurrence
from jaxrnn._fuse.recognition.call import NetworkCall
from jaxrnn._fuse.recognition.polynomial import Mismatch
from jaxrnn._ops.loop import (
    chunks,
    complex_numbers,
    costs,
    fission,
    graph,
    normalising,
    primitive,
    recomputation,
)
from jaxrnn._ops.loop.body import Function, Loop, Part, Unfusable
from jaxrnn._ops.loop.planning import plan
from jaxrnn._ops.sweep.chunks import ON_A_CPU, ON_A_GPU


class Route(NamedTuple):
    """What runs a loop, and why. `explain` and the log print this."""

    kind: Literal["network", "loop", "scan"]
    reason: str
    run: Any = None  # from the scan's operands to its results; None if it stays as it was
    cells: tuple[str, ...] = ()  # the standard ones, in order
    held: int = 0  # how many more numbers than the scan it may keep for each step


def route(loop: Loop, mapping: Mapping = UNMAPPED) -> Route:
    """Returns what is to run a loop, or raises `Unfusable` if it is best left as it is."""
    ops = loop.opened.ops
    if op := next((op for op in ops if op.equation.effects or op.name == "rng_uniform"), None):
        raise Unfusable(f"{op} has a side effect, or communicates, at every step")
    values = [*loop.arguments, *(value for op in ops for value in op.outputs)]
    if not all(isinstance(value.aval, jax.core.ShapedArray) for value in values):
        raise Unfusable("its step works on something other than arrays")
    if graph.nominal(loop.length) < 2:
        raise Unfusable("it has fewer than two steps")
    normal = normalising.normalised(loop, settings.requested_name(None, "network"))
    if _only_adds_up(normal):
        raise Unfusable("no step depends on an earlier one")
    if _is_too_small(normal, mapping):
        raise Unfusable("its step is so small that XLA compiles the whole loop to one kernel")
    try:
        found = fastest(normal, mapping)
    except Unfusable as reason:
        if not recomputation.pays(normal):
            raise
        return _recomputing(
            Route("scan", str(reason), loop.as_scan), loop, lambda part: part.as_scan
        )

    def build(part: Loop) -> Function:
        return fastest(part, mapping).run if found.kind == "network" else _general_runner(part)

    most = 2 * ON_A_CPU if _choice().platform == "cpu" else ON_A_GPU
    found = found._replace(run=chunks.bounded(normal, found.held, most, build) or found.run)
    return _recomputing(found, normal, build) if recomputation.pays(normal) else found


def _recomputing(found: Route, loop: Loop, build: Callable[[Loop], Function]) -> Route:
    """Returns the route, changed so that its derivative saves the state only between segments."""
    run = recomputation.in_segments(loop, build)
    # Inference is faster in one piece. But with `jax_remat3`, a `checkpoint` has no effect inside a
    # derivative rule, so there it takes the segments too.
    if not jax.config.values.get("jax_remat3"):
        run = chunks.differentiated_as(found.run, run)
    reason = f"{found.reason}. Its state is large, so a derivative saves it only every few steps"
    return found._replace(run=run, reason=reason)


def fastest(loop: Loop, mapping: Mapping) -> Route:
    """Splits the loop around its first standard cell, or else gives it to the general kernel."""
    reasons = []
    for states in loop.cells:
        try:
            call = NetworkCall(loop, recurrence.read(loop, states), _choice().platform)
            if _weighs_costs():
                networks.check_speed(call, mapping)
            return _as_network(call, call.split(), mapping)
        except networks.Slower as reason:
            return _on_general_kernel(loop, str(reason), mapping)
        except Mismatch as reason:
            reasons.append(str(reason))
    cycles = set().union(*loop.cycles.values())
    calls = (op for op in loop.ops if graph.is_call(op) and not cycles.isdisjoint(op.outputs))
    reasons += [f"{op} has a derivative rule of its own" for op in itertools.islice(calls, 1)]
    reasons.append("its state passes through no matrix product")
    return _on_general_kernel(loop, f"it is no standard cell: {reasons[0]}", mapping)


def _as_network(call: NetworkCall, split: fission.Split, mapping: Mapping) -> Route:
    before, after = _beside(split.before.loop, mapping), _beside(split.after.loop, mapping)
    runners = lambda _, arrays: before.run(*arrays), call, lambda _, arrays: after.run(*arrays)
    cells = *before.cells, call.recurrence.formula.network.__name__, *after.cells
    runs = [(cell, len(list(run))) for cell, run in itertools.groupby(cells)]
    name = " and ".join(cell if n == 1 else f"{n} stacked {cell}s" for cell, n in runs)
    reason = f"it is recognised as {name}"
    return Route("network", reason, lambda *arrays: split.run(runners, arrays), cells, split.held)


def _beside(loop: Loop, mapping: Mapping) -> Route:
    """Returns the route for what runs before or after a network, which may hold further cells."""
    if loop.cells:
        with contextlib.suppress(Unfusable):
            return fastest(loop, mapping)
    if normalising.unshared(loop):  # only our primitive keeps those steps apart for a gradient
        return Route("scan", "", functools.partial(primitive.bind, loop, _choice().choice))
    return Route("scan", "", lambda *arrays: fission.in_jax(Part(loop), [*arrays], _run_cycle))


def _run_cycle(part: Part, operands: list[Any]) -> list[Any]:
    """Runs a small recurrence beside a network, such as a moving average."""
    with contextlib.suppress(Unfusable):
        if not _is_too_small(part.loop, UNMAPPED):
            return _on_general_kernel(part.loop, "", UNMAPPED).run(*operands)
    return part.as_scan(operands)


def _on_general_kernel(loop: Loop, reason: str, mapping: Mapping) -> Route:
    """Returns the route of the loop primitive, or raises `Unfusable` if the kernel cannot gain."""
    chosen = _choice()
    if chosen.platform == "cpu" and chosen.implementation != "cpu":
        raise Unfusable(f"the general kernel is not in use: {chosen.passed_over['cpu']}")
    real, _ = complex_numbers.in_real_numbers(loop)
    most_ratio = (
        costs.HOPELESS_RATIO if mapping.size == 1 and chosen.platform == "cpu" else math.inf
    )
    planned = plan(real, most_ratio)  # what the kernel could run is a cell, also on a GPU
    stays_with_xla = most_ratio < math.inf and planned.time_ratio > costs.most_ratio(real)
    held = 0 if stays_with_xla and _weighs_costs() else planned.split.held
    found = Route("loop", reason, _general_runner(loop), (), held)
    unrolled = f"{reason}. It is unrolled, with only the recurrent products left in it"
    return found if chosen.platform == "cpu" else found._replace(kind="scan", reason=unrolled)


def _general_runner(loop: Loop) -> Function:
    """Returns a function that binds the loop primitive, whose lowering picks the kernel."""
    real, on_complex_numbers = complex_numbers.in_real_numbers(loop)
    return on_complex_numbers(functools.partial(primitive.bind, real, _choice().choice))


def _only_adds_up(loop: Loop) -> bool:
    """Returns whether every state is a total or a counter, which nothing reads before the end."""
    added = {op.outputs[0] for op in loop.ops if op.name in ("add", "sub")}
    state_dependent = loop.downstream(loop.states)
    is_total = state_dependent - set(loop.states) == set(loop.next_states) <= added
    return is_total and state_dependent.isdisjoint(loop.outputs)


def _is_too_small(loop: Loop, mapping: Mapping) -> bool:
    return _weighs_costs() and costs.is_tiny(loop, mapping.size)


def _weighs_costs() -> bool:
    """Returns whether the estimates of time apply: on a CPU, unless the user names a back end."""
    return _choice().platform == "cpu" and not _choice().choice.named


def _choice() -> Explanation:
    return choose(Case("loop", np.dtype(np.float32)), (), may_trial=False)
