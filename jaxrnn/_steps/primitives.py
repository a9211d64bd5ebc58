"""The two primitives, `forward` and `linear`, how they are called, and their `vmap`."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import batching, partial_eval

from jaxrnn._algebra import Arrays
from jaxrnn._mesh_axes import placed_alike
from jaxrnn._primitives import drop_unused_results, new_primitive
from jaxrnn._steps.ports import BAR, Step


def bind(step: Step, values: Arrays, ports: Arrays, results: Iterable[str]) -> Arrays:
    """Calls a step like `step` on other operands. Results that must be zero are left out."""
    wanted = set(results)
    if step.kind == "linear":
        values, ports, wanted = _what_matters(step, values, ports, wanted)
    if not wanted:
        return {}
    step = dataclasses.replace(
        step,
        values=tuple(sorted(values)),
        ports=tuple(sorted(ports)),
        results=tuple(sorted(wanted)),
    )
    operands = [values[name] for name in step.values] + [ports[name] for name in step.ports]
    return dict(zip(step.results, _call(step, operands), strict=True))


def _what_matters(
    step: Step, values: Arrays, ports: Arrays, wanted: set[str]
) -> tuple[Arrays, Arrays, set[str]]:
    """Keeps the operands and results of those terms, C, J and Jᵀ, that have both."""
    inputs, outputs = set(step.inputs), set(step.outputs)
    terms = [(inputs, outputs), (outputs, inputs)]
    if any(name.startswith(BAR) for name in values):
        terms.append((inputs, inputs))
    terms = [
        (source, target) for source, target in terms if source & set(ports) and target & wanted
    ]
    if (inputs, inputs) not in terms:
        values = {name: values[name] for name in inputs}
    ports = {name: ports[name] for source, _ in terms for name in source & set(ports)}
    return values, ports, {name for _, target in terms for name in target & wanted}


def _call(step: Step, operands: Sequence[jax.Array]) -> list[jax.Array]:
    primitive = forward_p if step.kind == "forward" else linear_p
    return primitive.bind(*placed_alike(operands), step=step)


def result_types(*operands: Any, step: Step, **_: Any) -> list[Any]:
    # Copying an operand's type carries its mesh axes over.
    values, _ = step.named(operands)
    state = values[step.previous]
    return [values.get(name, state).update(weak_type=False) for name in step.results]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, step: Step
) -> tuple[list[jax.Array], list[int | None]]:
    """Any axis but the last is a batch axis already."""
    dim = dims[0]
    if len(set(dims)) > 1 or dim == operands[0].ndim - 1:
        operands = [
            batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
            for operand, dim in zip(operands, dims, strict=True)
        ]
        dim = 0
    return _call(step, operands), [dim] * len(step.results)


forward_p = new_primitive("jaxrnn_step_forward", result_types)
linear_p = new_primitive("jaxrnn_step_linear", result_types)
PRIMITIVES = (forward_p, linear_p)

for _primitive in PRIMITIVES:
    batching.fancy_primitive_batchers[_primitive] = _batch
    partial_eval.dce_rules[_primitive] = functools.partial(drop_unused_results, "step")
