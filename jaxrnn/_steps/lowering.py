"""Which code a step becomes on each platform. One trace therefore runs on any device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn import _native
from jaxrnn._errors import UnsupportedError
from jaxrnn._mesh_axes import device_count, sharding_attributes
from jaxrnn._primitives import new_primitive
from jaxrnn._steps import reference
from jaxrnn._steps.aliases import Aliases, choose
from jaxrnn._steps.ports import Step
from jaxrnn._steps.primitives import PRIMITIVES, result_types

# The platforms that have the custom calls, each with why they cannot run, if so. The kernels'
# name as an implementation is their platform's.
KERNELS: dict[str, Callable[[], str | None]] = {
    "cpu": _native.cpu_fault,
    "cuda": _native.cuda_fault,
}

# Either primitive once its aliases are chosen. Only an uncached rule sees where operands come from,
# and JAX cannot lower uncached rules for several platforms at once, so that is a stage of its own.
aliased_p = new_primitive("jaxrnn_step", result_types)


def register() -> None:
    for primitive in PRIMITIVES:
        mlir.register_lowering(primitive, _choose_aliases, cacheable=False)
    for platform in (None, *KERNELS):
        mlir.register_lowering(aliased_p, functools.partial(lower, platform), platform=platform)


def _choose_aliases(context: Any, *operands: Any, step: Step) -> Any:
    call = functools.partial(aliased_p.bind, step=step, aliases=choose(step, operands))
    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def lower(platform: str | None, context: Any, *operands: Any, step: Step, aliases: Aliases) -> Any:
    if (name := step.implementation) and name != platform:
        raise UnsupportedError.naming(name, "the program is being compiled for another platform")
    # No card has run the CUDA kernels, so they serve only when named. So do the CPU's in an export,
    # because `jax.export.export` refuses custom calls.
    exporting = context.module_context.lowering_parameters.for_export
    if name or (platform == "cpu" and not exporting and _native.cpu_fault() is None):
        return _custom_call(context, *operands, step=step, aliases=aliases)

    def body(*operands: jax.Array) -> list[jax.Array]:
        results = reference.run(step, *step.named(operands))
        return [results[name] for name in step.results]

    return mlir.lower_fun(body, multiple_results=True)(context, *operands)


def _custom_call(context: Any, *operands: Any, step: Step, aliases: Aliases) -> Any:
    """Alike on every platform. `lib/ffi/step_buffers.h` gives the signatures."""
    prefix = "d" if step.kind == "linear" else ""
    family = "jaxrnn_cuda" if step.implementation == "cuda" else "jaxrnn"
    rank = context.avals_in[0].ndim - 1
    may_be_sharded = rank and device_count(context) > 1
    return jax.ffi.ffi_lowering(
        f"{family}_{step.cell}_step_{step.kind}_v1",
        operand_output_aliases=dict(aliases),
        extra_attributes=sharding_attributes(context, rank) if may_be_sharded else None,
    )(
        context,
        *operands,
        operands=" ".join([*step.values, *(prefix + name for name in step.ports)]),
        results=" ".join(prefix + name for name in step.results),
    )
