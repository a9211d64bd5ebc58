"""The back end for our own CUDA kernels, which are in `lib/cuda`.

A kernel runs the recurrence of one sweep: the forward, tangent or adjoint pass over all steps of
one layer (`_ops/sweep`). XLA does the large products with `w_ih`, and the weight gradients.

The sweep primitive is float32 throughout. In a 16-bit format, each custom call's operands are
narrowed and its results widened, and XLA cancels those conversions wherever two calls meet.
"""

import dataclasses
import functools
import math
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._backends import cuda_calls
from jaxrnn._backends.cuda_calls import BIASES, FORMATS
from jaxrnn._backends.passes import LayerPass, SweepBackend
from jaxrnn._core import native
from jaxrnn._core.arrays import Arrays, pick
from jaxrnn._core.backend import Case, Choice
from jaxrnn._core.devices import local_devices
from jaxrnn._core.mesh import device_count
from jaxrnn._core.stack import Results, Stack, State
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep import chunks, linearised, partitioning, second_order
from jaxrnn._ops.sweep.primitive import PARAMETERS, Sweep, per_group

MAX_HIDDEN = 1024  # `kMaxHidden` in `lib/cuda/planner.h`
_NO_FINER_THAN_TF32 = (
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
)


@dataclasses.dataclass(frozen=True)
class Cuda(SweepBackend):
    """Runs networks and single steps of the standard cells on our CUDA kernels."""

    name = platform = "cuda"
    needs_trial = keeps_adjoint_sums = True
    joins_groups = False

    format: str = "f32"  # a key of `FORMATS`: the types of the products and of the buffers

    @property
    def factor_type(self) -> Any:
        return FORMATS[self.format].derivative

    def unavailable(self) -> str | None:
        if not local_devices(self.platform):
            return None
        return native.missing or native.module.cuda_unavailable() or None

    def unsupported(self, case: Case) -> str | None:
        hidden = case.sizes.hidden
        if case.variants:
            return f"the kernels do not have this network's {', '.join(case.variants)}"
        if case.dtype == jnp.float64:
            return "the kernels do not have float64"
        if case.operation == "cell":
            return None
        if jax.export.is_symbolic_dim(hidden) or hidden > MAX_HIDDEN:
            return f"the kernels take a fixed H of up to {MAX_HIDDEN}, not {hidden}"
        asked = case.cell.name, _format_of(case), hidden
        if self.unavailable():  # then there is no driver to ask, and `unavailable` gives the reason
            return None
        for device in local_devices(self.platform):
            if reason := native.module.cuda_unsupported(device.local_hardware_id, *asked):
                return reason
        return None

    def unsuited(self, case: Case) -> str | None:
        if "recurrent_dropout" in case.extras:
            return "for recurrent_dropout the kernels need a copy of the weights for each row"
        return None

    def versions(self) -> str:
        plan = os.environ.get("JAXRNN_CUDA_PLAN")
        return native.module.cuda_versions() + (f", plan {plan}" if plan else "")

    def configured(self, case: Case) -> Self:
        if case.operation == "cell":  # a single step's kernel takes its types from its arrays
            return self
        return dataclasses.replace(self, format=_format_of(case))

    def run_pass(self, choice: Choice, stack: Stack, reverse: bool, given: LayerPass) -> Results:
        """Runs one pass. With recurrent dropout, each row gets its own scaled copy of `w_hh`.

        Scaling the units of `h` is the same as scaling the rows of `w_hh`.
        """
        if given.dropout_scale is None:
            return super().run_pass(choice, stack, reverse, given)

        def one_row(x: jax.Array, state: State, flags: Any, scale: jax.Array) -> Results:
            weights = dataclasses.replace(given.weights, w_hh=scale[:, None] * given.weights.w_hh)
            return self.run_pass(choice, stack, reverse, LayerPass(weights, x, state, flags, None))

        over_rows = jax.vmap(one_row, in_axes=(1, 0, 1, 0), out_axes=-2)
        return over_rows(given.x, given.state, given.flags, given.dropout_scale)

    def run_both_directions(
        self, choice: Choice, stack: Stack, onward: LayerPass, backward: LayerPass
    ) -> list[Results]:
        """Runs both directions in one launch, as two groups of one sweep.

        The backward direction's input is flipped in time. That costs nothing, since XLA fuses the
        flips into the copies that stack the directions. For a very long sequence those copies would
        take too much memory, so there the directions run apart.
        """
        *rows, inputs = onward.x.shape
        size = math.prod(rows) * (inputs + stack.sizes.hidden)
        if not jax.export.is_symbolic_dim(size) and size > chunks.ON_A_GPU:
            return super().run_both_directions(choice, stack, onward, backward)
        x, flags = jax.tree.map(lambda array: jnp.flip(array, 0), (backward.x, backward.flags))
        both = _with_biases(onward), _with_biases(backward._replace(x=x, flags=flags))
        groups = jax.tree.map(lambda *two: jnp.stack(two), *both)
        h, final = self.run_pass(choice, stack, False, groups)
        first, second = zip(*final, strict=True)
        if stack.all_states:
            second = tuple(jnp.flip(part, 0) for part in second)
        return [(h[0], first), (jnp.flip(h[1], 0), second)]

    def lower_sweep(self, sweep: Sweep, platform: str | None, context: Any, *operands: Any) -> Any:
        if second_order.is_extended(sweep):
            return sweep.lower_as(functools.partial(second_order.expand, sweep), context, *operands)
        run = functools.partial(_with_products, self, device_count(context))
        whole = functools.partial(chunks.in_chunks, run, "cuda", sweep)
        return sweep.lower_as(partitioning.in_groups(context, sweep) or whole, context, *operands)

    def lower_step(self, step: StepCall, platform: str | None, context: Any, *operands: Any) -> Any:
        step.choice.require(self, cuda_calls.step_launches(step, context))
        return step.lower_to("jaxrnn_cuda", context, *operands)


def _format_of(case: Case) -> str:
    """Returns the fastest of `FORMATS` that the case's type and precision allow."""
    if not isinstance(case.precision, tuple) or isinstance(case.precision, lax.DotAlgorithm):
        return "tf32" if case.precision in _NO_FINER_THAN_TF32 else "f32"
    if lax.Precision.HIGHEST in case.precision:
        return "f32"
    if case.dtype == jnp.float32 or case.sizes.hidden % 2:  # 16-bit numbers move in pairs
        return "tf32"
    return "bf16" if case.dtype == jnp.bfloat16 else "f16"


def _with_biases(given: LayerPass) -> LayerPass:
    """Returns the pass with zeros for its absent biases, so that two directions can be stacked."""
    weights = given.weights
    zeros = jnp.zeros_like(weights.w_hh[0])
    b_ih, b_hh = (zeros if bias is None else bias for bias in (weights.b_ih, weights.b_hh))
    return given._replace(weights=dataclasses.replace(weights, b_ih=b_ih, b_hh=b_hh))


def _with_products(
    backend: Cuda, devices: int, sweep: Sweep, primals: Arrays, linear: Arrays
) -> Arrays:
    """Returns a sweep's results, with the recurrence on our kernel and the large products in XLA.

    Each launch must have passed its check, however XLA shards it over that many `devices`.
    """

    def kernel(primals: Arrays, inputs: Arrays, results: tuple[str, ...]) -> Arrays:
        call = sweep, backend.format, primals, inputs, results
        sweep.choice.require(backend, cuda_calls.sweep_launches(devices, *call))
        return cuda_calls.run_sweep(*call)

    if sweep.kind == "forward":
        on_values = dataclasses.replace(sweep, factor_type=FORMATS[backend.format].value)
        project = per_group(functools.partial(linearised.projections, on_values))
        sums = pick(primals, ("z",)) or project(primals, pick(primals, ("x",)))  # with z, x is zero
        return kernel(primals, pick(primals, ("b_z", "b_q", "h0", "c0")) | sums, sweep.results)

    # The adjoint kernel sums the biases' cotangents on its way.
    outside = (PARAMETERS - BIASES if sweep.kind == "adjoint" else PARAMETERS) | {"x"}
    return linearised.project_outside(sweep, outside, kernel, primals, linear)


native.keep_batch_sharded(("jaxrnn_cuda_",))
