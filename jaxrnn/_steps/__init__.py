"""One step of a cell, and each of its first two derivatives, as one pass over memory."""

from typing import Any

from jaxrnn._algebra import Arrays
from jaxrnn._errors import UnsupportedError
from jaxrnn._mesh_axes import placed_alike
from jaxrnn._steps import derivatives, lowering, reference
from jaxrnn._steps.ports import Step
from jaxrnn._steps.primitives import bind

__all__ = ["check_implementation", "run"]

derivatives.register()
lowering.register()


def check_implementation(name: Any) -> None:
    if name is None:
        return
    known = (*lowering.KERNELS, "reference")
    if not isinstance(name, str) or name not in known:
        listed = ", ".join(map(repr, known))
        raise ValueError(f"implementation must be None or one of {listed}, got {name!r}")
    if name in lowering.KERNELS and (fault := lowering.KERNELS[name]()):
        raise UnsupportedError.naming(name, fault)


def run(cell: str, inputs: Arrays, implementation: str | None) -> Arrays:
    """From a step's inputs, all of one type, to its outputs."""
    if implementation == "reference":
        placed = dict(zip(inputs, placed_alike(list(inputs.values())), strict=True))
        return reference.cell_with_custom_vjp(cell, placed)
    if implementation == "cuda" and inputs["z"].dtype == "float64":
        raise UnsupportedError.naming(implementation, "the kernels do not have float64")
    step = Step("forward", cell, implementation)
    return bind(step, inputs, {}, step.outputs)
