"""Lowers sweeps, single steps and fused loops to our CPU kernels, which are in `lib/cpu`.

Unlike the CUDA kernels, these also do a sweep's large products and its second-order terms.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxrnn._backends import general_kernel, step_by_step
from jaxrnn._backends.custom_call import custom_call
from jaxrnn._backends.passes import LayerPass, SweepBackend
from jaxrnn._core import native
from jaxrnn._core.arrays import Arrays, cast, pick
from jaxrnn._core.backend import Case, Choice
from jaxrnn._core.cell import CELLS
from jaxrnn._core.dispatch import report_work
from jaxrnn._core.mesh import device_count
from jaxrnn._core.stack import Results, Stack
from jaxrnn._core.weights import variants
from jaxrnn._ops.loop import costs, fission, totals
from jaxrnn._ops.loop.body import Loop, reason_for
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.planning import plan
from jaxrnn._ops.primitive import TANGENT, NamedFunction
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep import linearised, partitioning, scans, second_order
from jaxrnn._ops.sweep.primitive import MATRICES, PARAMETERS, Sweep, group_rank

_ROW_COST = 2048  # the least that a row's step takes, in multiply-adds
# These say where plain JAX overtakes the kernel in one step, as `benchmarks/steps.py` measures it.
_FEW_WEIGHTS, _WEIGHTS_FOR_THREADS, _WEIGHTS_IN_CACHE = 1 << 16, 1 << 18, 1 << 19
_FEW_COLUMNS, _FEW_ROWS = 20, 12

native.keep_batch_sharded(tuple(f"jaxrnn_{name}_" for name in CELLS))


class Cpu(SweepBackend):
    name = platform = "cpu"
    operations = ("network", "cell", "loop")

    def unavailable(self) -> str | None:
        return native.missing or native.module.cpu_unavailable() or None

    def unsupported(self, case: Case) -> str | None:
        if native.module and f"jaxrnn_{case.cell.name}_forward_v1" not in native.TARGETS:
            return f"the kernels have no {case.cell.name} cell"
        return step_by_step.beyond_general_kernel(case) if case.variants else None

    def unsuited(self, case: Case) -> str | None:
        if case.steps == 1 and (case.variants or "recurrent_dropout" in case.extras):
            return "the general kernel gains nothing in one step"
        return None

    def versions(self) -> str:
        return f"instruction set {native.module.cpu_instruction_set()}"

    def run_pass(self, choice: Choice, stack: Stack, reverse: bool, given: LayerPass) -> Results:
        if variants(stack.cell, stack.layers) or given.dropout_scale is not None:
            return step_by_step.as_loop(choice, stack, reverse, given)
        return super().run_pass(choice, stack, reverse, given)

    def lower_sweep(self, sweep: Sweep, platform: str | None, context: Any, *operands: Any) -> Any:
        if not sweep.choice.named and _is_faster_in_jax(sweep, sweep.named(context.avals_in)[0]):
            plain = second_order.expand if second_order.is_extended(sweep) else _as_scan
            return sweep.lower_as(functools.partial(plain, sweep), context, *operands)
        simpler = _in_terms_of_others(sweep) or partitioning.in_groups(context, sweep)
        return sweep.lower_as(simpler or functools.partial(_kernel, sweep), context, *operands)

    def lower_loop(
        self, loop: Loop, choice: Choice, platform: str | None, context: Any, *operands: Any
    ) -> Any:
        try:
            return mlir.lower_fun(_faster_form(loop, choice, device_count(context)), True)(
                context, *operands
            )
        except Exception as error:  # a derivative, or a `vmap`, may need what the loop did not
            reason_for(error)
        return mlir.lower_fun(loop.as_scan, True)(context, *operands)

    def lower_step(self, step: StepCall, platform: str | None, context: Any, *operands: Any) -> Any:
        return step.lower_to("jaxrnn", context, *operands)


_as_scan = functools.partial(scans.run, unroll=1, hoists=False)


def _faster_form(loop: Loop, choice: Choice, devices: int) -> Callable[..., list[Any]]:
    """Returns a function that runs a loop, or raises `Unfusable` if XLA's own loop is best."""
    if not (sums := totals.find(loop)).rest.loop.states:
        return functools.partial(sums.run, fission.in_jax)
    most_ratio = costs.NAMED_RATIO if choice.named else costs.most_ratio(loop)
    sums, split, translation, _ = plan(loop, most_ratio, devices)
    kernel = functools.partial(general_kernel.run, translation, devices)
    return functools.partial(sums.run, functools.partial(split.around, kernel))


def why_no_kernel(op: Op) -> str | None:
    """Returns why the lowerings above will leave a sweep or a loop to XLA, if they will."""
    if isinstance(sweep := op.params.get("call"), Sweep):
        is_plain = not sweep.choice.named and _is_faster_in_jax(sweep, sweep.named(op.inputs)[0])
        return "so small a step is faster in plain JAX" if is_plain else None
    try:
        _faster_form(op.params["loop"], op.params["choice"], devices=1)
    except Exception as error:
        return reason_for(error)
    return None


def _is_faster_in_jax(sweep: Sweep, primals: dict[str, Any]) -> bool:
    """Returns whether a sweep is a single step that plain JAX does faster than the kernel.

    Only a lowering can tell, since it comes after any `vmap`. XLA can compile a small step together
    with the user's loop around it, and adds a derivative's outer products straight to their totals.
    """
    rank, sets = group_rank(primals), math.prod(primals["w_hh"].shape[:-2])
    shape, columns = sweep.shape_of("x", primals), primals["w_hh"].shape[-1]
    rows = math.prod(shape[:-1])
    weights = sum(math.prod(primals[name].shape[rank:]) for name in MATRICES)
    if any(map(jax.export.is_symbolic_dim, (rows, sets, weights))) or shape[rank] != 1:
        return False
    if rows != sets:
        return sweep.kind == "forward" and columns < _FEW_COLUMNS and rows > _FEW_ROWS
    serves_a_derivative = "gates" in sweep.results  # which XLA can then fuse with it
    is_small = sets * weights < _WEIGHTS_FOR_THREADS and (
        weights < _FEW_WEIGHTS or serves_a_derivative
    )
    return sweep.kind != "forward" or is_small or (sets == 1 and weights <= _WEIGHTS_IN_CACHE)


def _kernel(sweep: Sweep, primals: Arrays, linear: Arrays) -> Arrays:
    """Emits a sweep's custom call, whose signature `lib/cpu/handlers.cc` describes."""

    def tagged(name: str) -> str:
        return name if sweep.kind == "forward" or name.startswith(TANGENT) else f"d{name}"

    *rows, inputs = sweep.shape_of("x", primals)
    rank, (hidden, columns) = group_rank(primals), primals["w_hh"].shape[-2:]
    work = math.prod(rows) * ((inputs + hidden) * columns + _ROW_COST)
    types = jax.tree.map(jax.typeof, primals)
    if rows[rank] == 1 or all(size == 1 for size in rows[rank + 1 :][: sweep.batch_major]):
        sweep = dataclasses.replace(sweep, batch_major=0)  # the two orders are the same

    def result_type(name: str) -> Any:
        like = sweep.type_of(name, types)
        if sweep.time_axis(name, rank) == rank:
            return like
        return jax.typeof(
            sweep.as_given(name, jnp.zeros_like(primals["x"], shape=like.shape), rank)
        )

    primals = primals | {"h0": report_work(primals["h0"], work)}
    if sweep.kind == "forward":
        primals |= cast(pick(primals, sweep.narrow), jnp.bfloat16)
    operands = {name: sweep.as_given(name, array, rank) for name, array in primals.items()}
    operands |= {tagged(name): sweep.as_given(name, array, rank) for name, array in linear.items()}
    arrays = custom_call(
        f"jaxrnn_{sweep.cell.name}_{sweep.kind}_v1",
        operands,
        {tagged(name): result_type(name) for name in sweep.results},
        rank if sweep.partitioned else None,
        reverse=sweep.reverse,
        **({"batch_major": np.int64(sweep.batch_major)} if sweep.batch_major else {}),
    )
    return {n: sweep.time_major(n, a, rank) for n, a in zip(sweep.results, arrays, strict=True)}


def _in_terms_of_others(sweep: Sweep) -> NamedFunction | None:
    """Returns a sweep in terms of simpler ones, or None if a kernel can take it as it is.

    The kernels lack the linear inputs and results that only forward mode uses.
    """
    moves_weights = sweep.kind == "tangent" and PARAMETERS & set(sweep.linear)
    lacks_kernel = sweep.kind == "tangent" and "gates" in sweep.results
    lacks_kernel = lacks_kernel or any(name.startswith(TANGENT) for name in sweep.linear)
    if second_order.is_extended(sweep) and (moves_weights or lacks_kernel):
        return functools.partial(second_order.expand, sweep)
    if moves_weights:
        return functools.partial(linearised.project_outside, sweep, PARAMETERS, sweep.bind)
    return None
