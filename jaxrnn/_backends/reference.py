"""The back end in pure JAX, which serves every call on every platform."""

import dataclasses
import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn._backends import step_by_step
from jaxrnn._backends.passes import LayerPass, SweepBackend, takes_sweeps
from jaxrnn._core.arrays import Arrays
from jaxrnn._core.backend import Choice
from jaxrnn._core.cell import Cell
from jaxrnn._core.devices import GPU_PLATFORMS
from jaxrnn._core.mesh import placed_alike
from jaxrnn._core.stack import Results, Stack
from jaxrnn._ops.activation import formulas as activation
from jaxrnn._ops.loop import fission, totals
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.step import formulas
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep import chunks, scans, second_order
from jaxrnn._ops.sweep.primitive import Sweep


@dataclasses.dataclass(frozen=True)
class Reference(SweepBackend):
    """Lowers each of our primitives as ordinary JAX operations, with `lax.scan` for the loops."""

    name, platform = "reference", None
    operations = ("network", "cell", "activation", "loop")

    # How many steps of a loop are unrolled on a GPU, where each iteration costs a launch. More
    # would be slow to compile. The value is an estimate: no benchmark of this package has run on a
    # GPU.
    gpu_unroll: int = 8

    def run_pass(self, choice: Choice, stack: Stack, reverse: bool, given: LayerPass) -> Results:
        """Runs one pass as a sweep, or else as a loop over the cell's own formula."""
        if takes_sweeps(stack):
            return super().run_pass(choice, stack, reverse, given)
        if choice.named or stack.x.shape[0] == 1:
            return step_by_step.as_scan(stack, reverse, given)
        return step_by_step.as_loop(choice, stack, reverse, given)

    def run_cell(self, choice: Choice, cell: Cell, inputs: Arrays) -> Arrays:
        if not choice.named:
            return super().run_cell(choice, cell, inputs)
        placed = dict(zip(inputs, placed_alike(list(inputs.values())), strict=True))
        return formulas.with_custom_vjp(cell, placed)

    def run_activation(self, choice: Choice, function: Any, *arrays: jax.Array) -> jax.Array:
        if len(arrays) == 1:
            return activation.forward(function, *arrays)
        return activation.backward(function, *arrays)

    def lower_sweep(self, sweep: Sweep, platform: str | None, context: Any, *operands: Any) -> Any:
        if second_order.is_extended(sweep):
            return sweep.lower_as(functools.partial(second_order.expand, sweep), context, *operands)
        # A GPU gains from one large product with w_ih. On a CPU the trip to memory costs more.
        is_gpu = platform in GPU_PLATFORMS
        run = functools.partial(scans.run, unroll=self.gpu_unroll if is_gpu else 1, hoists=is_gpu)
        whole = functools.partial(chunks.in_chunks, run, platform, sweep)
        return sweep.lower_as(whole, context, *operands)

    def lower_loop(
        self, loop: Loop, choice: Choice, platform: str | None, context: Any, *operands: Any
    ) -> Any:
        """Lowers a fused loop as a scan, with its large products moved out unless on a CPU.

        On a CPU, moving them out of XLA's loop loses as often as it gains.
        """
        run = loop.as_scan
        if platform != "cpu":
            if loop.unroll == 1 and not jax.export.is_symbolic_dim(loop.length):
                loop = loop.replace(unroll=self.gpu_unroll)
            run = functools.partial(totals.find(loop).run, fission.around_products)
        return mlir.lower_fun(run, True)(context, *operands)

    def lower_step(self, step: StepCall, platform: str | None, context: Any, *operands: Any) -> Any:
        return step.lower_as(step.in_jax, context, *operands)
