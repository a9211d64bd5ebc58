"""Chooses which operands a single step's kernel overwrites with its results.

If such an operand is still needed, XLA copies it first, which costs a pass over memory. So only
operands that are usually dead are offered. The choice affects speed, and never a result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.interpreters import mlir

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


def in_place(step: Any, operands: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Returns pairs of positions: that of an MLIR operand, and of the result that overwrites it."""
    primals, linear = step.named(range(len(operands)))
    carried = step.cell.previous.removesuffix("_prev")
    reusable: Mapping[str, int | None]
    if step.operands_live_on:
        reusable = {}
    elif step.kind == "forward":
        reusable = {carried: primals[step.cell.previous]}
    elif step.pushes_tangents:  # the residuals are for the gradient that follows
        reusable = {name: linear.get(name) for name in step.inputs}
    else:  # the weights' gradient may yet read the previous state
        reusable = primals | {step.cell.previous: linear.get(carried)}
    return tuple(
        (operand, result)
        for result, name in enumerate(step.results)
        if (operand := reusable.get(name)) is not None
        and not _is_undonated_argument(operands[operand])
    )


def _is_undonated_argument(operand: Any) -> bool:
    """Returns whether the operand is an argument of the whole program that was not donated."""
    if not isinstance(operand.owner, mlir.ir.Block):
        return False
    attributes: Any = operand.owner.owner.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    if "arg_attrs" not in attributes:
        return True
    own = attributes["arg_attrs"][mlir.ir.BlockArgument(operand).arg_number]
    return not any(mark in own for mark in _DONATED)
