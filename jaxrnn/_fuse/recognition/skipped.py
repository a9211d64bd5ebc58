"""Checks that a loop throws away what its cell computes at a masked step.

A user's step typically runs the cell on every row, and then keeps the old state in masked rows. A
network never computes those rows, so it can stand in only if nothing else reads them.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from jaxrnn._fuse.recognition.polynomial import Mismatch
from jaxrnn._fuse.recognition.reader import Reader, Undecided
from jaxrnn._fuse.recognition.relu import is_relu
from jaxrnn._fuse.recognition.views import UNITS, Axis, View
from jaxrnn._ops.loop import operations
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Op, Value

_USED = "it uses what its cell computes at masked steps, which a network skips"
# These rearrangements are followed. Any other could move elements between rows unnoticed.
_MOVES = {"transpose", "concatenate", "split", "slice", "reshape", "squeeze"}


def check_discarded(loop: Loop, reader: Reader, new_states: Sequence[View]) -> None:
    """Raises `Mismatch` if a result may depend on `new_states`, in rows with the reader's flags.

    It follows them forwards, row by row, through any read-out or later cell. If a product with
    zero discards them, it notes "mul" in the reader's `flagged`.
    """
    # For each value that depends on the skipped cell, the windows on its axes of rows, by position.
    tainted = {
        view.value: {n: axis for n, axis in enumerate(view.axes) if isinstance(axis.label, int)}
        for view in new_states
    }
    for op in loop.ops:
        reached = [value for value in op.inputs if value in tainted]
        if not reached:
            continue
        rows = tainted[reached[0]]
        if any(tainted[value] != rows for value in reached):
            raise Mismatch(_USED)
        rows = {_output_axis(op, reached, n): axis for n, axis in rows.items()}
        own = operations.of(op)
        keeps_rows = own.category is not operations.Category.REARRANGEMENT or op.name in _MOVES
        if not ((own.has_finite_slope and keeps_rows) or is_relu(op)):
            raise Mismatch(_USED)
        if any(value in tainted for value in _inputs_used(op, rows, reader)):
            tainted |= {value: rows for value in op.outputs if value not in tainted}
    if any(value in tainted for value in loop.results):
        raise Mismatch(_USED)


def _output_axis(op: Op, reached: list[Value], n: int) -> int:
    """Returns where axis `n` of the reached inputs lies in the outputs, with its rows unmixed."""
    shape = reached[0].shape
    if op.name == "transpose":
        return op.params["permutation"].index(n)
    if op.name == "dot_general":
        (summed, paired), side = op.params["dimension_numbers"], op.inputs.index(reached[0])
        if len(reached) > 1 or n in summed[side]:
            raise Mismatch(_USED)
        order = [(side, axis) for axis in paired[side]]
        for k, value in enumerate(op.inputs):
            order += [(k, a) for a in range(len(value.shape)) if a not in (*summed[k], *paired[k])]
        return order.index((side, n))
    kept = slice(n + 1) if op.name in ("reshape", "squeeze") else slice(n, n + 1)
    is_transposed = op.name == "reshape" and op.params["dimensions"] is not None
    if is_transposed or any(value.shape[kept] != shape[kept] for value in op.outputs):
        raise Mismatch(_USED)
    return n


def _inputs_used(op: Op, rows: dict[int, Axis], reader: Reader) -> Sequence[Value]:
    """Returns the inputs whose values reach the result, under the reader's setting of the flags."""
    result = op.outputs[0]
    axes = tuple(rows.get(n, Axis.of(UNITS, size)) for n, size in enumerate(result.shape))

    def number(value: Value) -> Any:
        with contextlib.suppress(Undecided):
            return reader.number(View(result, axes).operand(value))

    if op.name == "mul" and any(number(value) == 0 for value in op.inputs):
        reader.flagged.add(op.name)
        return ()
    is_flagged = op.name == "select_n" and op.inputs[0].dtype == bool
    if is_flagged and (chosen := number(op.inputs[0])) is not None:
        return [op.inputs[1 + int(chosen)]]
    return op.inputs
