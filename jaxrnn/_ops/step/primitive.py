"""The primitive for a single step of a cell, and its rules.

A step F maps its inputs, the cell's sums and previous state, to its outputs, the new states.
A "forward" call takes the inputs as its primals, and returns outputs.

A "linear" call takes the same primals, and perhaps the cotangents `bar_h` and `bar_c`. Its linear
inputs and its results are both named and shaped like inputs and outputs. With J the Jacobian of F,
and C the Hessian of ⟨bar, F⟩ in the inputs,

    results[inputs]  = C linear[inputs] + Jᵀ linear[outputs]
    results[outputs] = J linear[inputs]

That is the gradient, the tangent, and the derivative of the gradient. It is symmetric, and so is
its own transpose. The next order is pure JAX. All arrays have one float type; in 16 bits the
arithmetic is float32.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxrnn._core.arrays import Arrays, pick
from jaxrnn._core.mesh import device_count, placed_alike, sharding_attributes
from jaxrnn._ops.primitive import (
    COTANGENT,
    NamedCall,
    drop_unused_results,
    lower_by_platform,
    new_primitive,
    nonzero,
)
from jaxrnn._ops.step import aliases, formulas


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class StepCall(NamedCall):
    """The parameters of one call of the step primitive. Its `kind` is "forward" or "linear"."""

    operands_live_on: bool = False  # whether a derivative of this call reads them again
    aliases: tuple[tuple[int, int], ...] = ()  # from `aliases.in_place`, set while lowering

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the step's inputs: its pre-activations and its previous state."""
        return (*self.cell.sums, self.cell.previous)

    @property
    def pushes_tangents(self) -> bool:
        """Whether the call pushes tangents forward: some linear input is named like an input."""
        return any(name in self.inputs for name in self.linear)

    def bind(self, primals: Arrays, linear: Arrays, results: Iterable[str]) -> Arrays:
        """Runs a step like this one on other operands. Results that must be zero are left out."""
        wanted = set(results)
        if self.kind == "linear":
            primals, linear, wanted = self._prune(primals, linear, wanted)
        if not wanted:
            return {}
        step, operands = self.with_operands(primals, linear, wanted)
        outputs = step_p.bind(*placed_alike(operands), call=step)
        return dict(zip(step.results, outputs, strict=True))

    def in_jax(self, primals: Arrays, linear: Arrays) -> Arrays:
        """Returns the call's results from plain JAX operations, which can be differentiated."""
        return formulas.step(self.cell, primals, linear, self.results)

    def lower_to(self, family: str, context: Any, *operands: Any) -> Any:
        """Lowers the step as a custom call whose target starts with `family`, as "jaxrnn_cuda".

        The signatures are the same on every platform, and `lib/ffi/step_buffers.h` gives them.
        """
        prefix = "d" if self.kind == "linear" else ""
        rank = context.avals_in[0].ndim - 1
        may_be_sharded = rank and device_count(context) > 1
        return jax.ffi.ffi_lowering(
            f"{family}_{self.cell.name}_step_{self.kind}_v1",
            operand_output_aliases=dict(self.aliases),
            extra_attributes=sharding_attributes(context, rank) if may_be_sharded else None,
        )(
            context,
            *operands,
            operands=" ".join([*self.primals, *(prefix + name for name in self.linear)]),
            results=" ".join(prefix + name for name in self.results),
        )

    def _prune(
        self, primals: Arrays, linear: Arrays, wanted: set[str]
    ) -> tuple[Arrays, Arrays, set[str]]:
        """Returns the primals, linear inputs and results that a linear call really needs.

        Each of the terms J, Jᵀ and C is kept only if it has both a linear input and a wanted
        result.
        """
        inputs, outputs = set(self.inputs), set(self.cell.states)
        terms = [(inputs, outputs), (outputs, inputs)]
        if any(name.startswith(COTANGENT) for name in primals):
            terms.append((inputs, inputs))
        terms = [(source, to) for source, to in terms if source & set(linear) and to & wanted]
        if (inputs, inputs) not in terms:
            primals = pick(primals, inputs)
        linear = {name: linear[name] for source, _ in terms for name in source & set(linear)}
        return primals, linear, {name for _, to in terms for name in to & wanted}


def _result_types(*operands: Any, call: StepCall) -> list[Any]:
    # Copying an operand's type carries its mesh axes over.
    primals, _ = call.named(operands)
    state = primals[call.cell.previous]
    return [primals.get(name, state).update(weak_type=False) for name in call.results]


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: StepCall) -> Any:
    """Returns the results and their tangents.

    The derivative of a forward call or of a gradient is another linear call. That of a call which
    pushes tangents forward is not, so JAX differentiates its formula.
    """
    primals, linear = call.named(operands)
    d_primals, d_linear = map(nonzero, call.named(tangents))
    itself = dataclasses.replace(call, operands_live_on=True) if d_primals else call
    outputs = dict(zip(call.results, step_p.bind(*operands, call=itself), strict=True))
    if d_primals and call.pushes_tangents:
        _, d = jax.jvp(
            lambda p, u: call.in_jax(primals | p, linear | u),
            (pick(primals, d_primals), pick(linear, d_linear)),
            (d_primals, d_linear),
        )
    else:
        # A gradient's linear inputs are the cotangents in its derivative's C.
        cotangents = {COTANGENT + name: a for name, a in linear.items()} if d_primals else {}
        derivative = dataclasses.replace(call, kind="linear", operands_live_on=False)
        d = derivative.bind(primals | cotangents, d_primals | d_linear, call.results)
    return call.jvp_results(outputs, d)


def _transpose(cotangents: Sequence[Any], *operands: Any, call: StepCall) -> list[Any]:
    primals, linear = call.named(operands)
    wanted = [name for name, operand in linear.items() if ad.is_undefined_primal(operand)]
    results = call.bind(primals, nonzero(dict(zip(call.results, cotangents, strict=True))), wanted)
    return [None] * len(primals) + [results.get(name) for name in linear]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: StepCall
) -> tuple[list[jax.Array], list[int | None]]:
    """Batches a step. Every axis but the last is a batch axis already, so few arrays move."""
    dim = dims[0]
    if len(set(dims)) > 1 or dim == operands[0].ndim - 1:
        operands = [
            batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
            for operand, dim in zip(operands, dims, strict=True)
        ]
        dim = 0
    return step_p.bind(*placed_alike(operands), call=call), [dim] * len(call.results)


def _choose_aliases(context: Any, *operands: Any, call: StepCall) -> Any:
    """Lowers the step by choosing its aliases, and binding the second primitive with them."""
    call = dataclasses.replace(call, aliases=aliases.in_place(call, operands))
    return mlir.lower_fun(functools.partial(_aliased_p.bind, call=call), True)(context, *operands)


def _lower(platform: str | None, context: Any, *operands: Any, call: StepCall) -> Any:
    return call.choice.lower(
        platform, context, lambda backend: backend.lower_step(call, platform, context, *operands)
    )


step_p = new_primitive("jaxrnn_step", _result_types)
ad.primitive_jvps[step_p] = _jvp
ad.primitive_transposes[step_p] = _transpose
batching.fancy_primitive_batchers[step_p] = _batch
partial_eval.dce_rules[step_p] = drop_unused_results

# Only an uncached rule sees where operands come from, and JAX cannot lower uncached rules for
# several platforms at once. So the aliases are chosen first, on the way to a second primitive.
_aliased_p = new_primitive("jaxrnn_aliased_step", _result_types)
mlir.register_lowering(step_p, _choose_aliases, cacheable=False)
lower_by_platform(_aliased_p, _lower)
