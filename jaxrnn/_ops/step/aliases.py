"""Which operands a kernel overwrites with its results.

XLA first copies an operand that is still needed, and that is a pass of its own. So only those are
offered that are usually dead. The choice affects speed, and never a result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.interpreters import mlir

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


def in_place(step: Any, operands: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """From the MLIR operands to the positions of each operand and the result that replaces it."""
    primals, linear = step.named(range(len(operands)))
    carried = step.cell.previous.removesuffix("_prev")
    room: Mapping[str, int | None]
    if step.operands_live_on:
        room = {}
    elif step.kind == "forward":
        room = {carried: primals[step.cell.previous]}
    elif step.pushes:  # the residuals are for the gradient that follows
        room = {name: linear.get(name) for name in step.inputs}
    else:  # the weights' gradient may yet read the previous state
        room = primals | {step.cell.previous: linear.get(carried)}
    return tuple(
        (operand, result)
        for result, name in enumerate(step.results)
        if (operand := room.get(name)) is not None and not _is_the_callers(operands[operand])
    )


def _is_the_callers(operand: Any) -> bool:
    """Whether it is an argument of the whole program that was not donated."""
    if not isinstance(operand.owner, mlir.ir.Block):
        return False
    attributes: Any = operand.owner.owner.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    if "arg_attrs" not in attributes:
        return True
    own = attributes["arg_attrs"][mlir.ir.BlockArgument(operand).arg_number]
    return not any(mark in own for mark in _DONATED)
