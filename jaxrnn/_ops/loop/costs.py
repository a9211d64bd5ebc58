"""Estimates how long XLA and the general kernel take for a loop, in nanoseconds.

Each estimate counts a few kinds of work, and multiplies each count by a price. The prices were
fitted to the loops of `benchmarks/sweep.py` by `python -m benchmarks.prices`, on two cores of AMD's
Zen 3 with JAX 0.12.2. They only have to tell which is faster, and are often off by a third.
"""

import collections
import math
from collections.abc import Mapping, Sequence

import jax

from jaxrnn._ops.loop import addresses, graph, indexing, operations
from jaxrnn._ops.loop.assembler import Instruction
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.operations import Category
from jaxrnn._ops.loop.program import LINE_REDUCTIONS, PRODUCTS, Stage
from jaxrnn._ops.loop.translation import Translation

Work = collections.defaultdict[str, float]

XLA_PRICES = {
    "buffer": 1200.0,
    "costly number": 0.75,
    "matrix product": 670.0,
    "multiply-add": 0.017,
    "number": 0.092,
    "number of a product": 0.2,
    "number of a state": 0.14,
    "number on a new page": 0.49,
    "number read": 0.06,
    "number written": 0.57,
    "operation": 3.3,
    "scalar sum": 0.58,
    "summed from memory": 0.14,
    "summed number": 0.049,
    # The fit cannot tell this from a matrix product. It is an estimate for a step on JAX 0.10.
    "step of several kernels": 300.0,
}
KERNEL_PRICES = {
    "buffer": 1400.0,
    "costly vector": 4.7,
    "gathered number": 0.19,
    "group": 830.0,
    "instruction": 14.0,
    "line": 0.68,
    "multiply-add": 0.022,
    "number of a state": 0.1,
    "number on a new page": 0.36,
    "number read": 0.099,
    "number written": 0.23,
    "ragged line": 2.7,
    "row of a product": 10.0,
    "serial product": 51.0,
    "summed line": 1.1,
    "vector": 0.43,
    "weight": 0.058,
    "weight of a derivative": 1.7,
    # The fit gives half of this, which is too little for the sweep's two steps of a huge state.
    "number of a large state": 0.8,
}
# A loop stays fused for as long as the kernel is not this many times slower than XLA. A derivative
# may gain more than its loop, so each lowering makes its own choice, by `most_ratio`.
HOPELESS_RATIO = 3.0
# A user who names the CPU back end gets the kernel, unless it is this many times slower.
NAMED_RATIO = 10.0

_VECTOR = 8  # float32 numbers in an AVX2 vector
_FEWEST_ROWS = 4  # a product of fewer rows takes as long, since it waits for its weights
_IN_LEVEL_1 = 8192  # numbers in the first cache. From the second, a vector takes twice as long.
_LARGE_SUM = 4096  # numbers, from which XLA calls a library for a sum
_CACHED = 1 << 20  # numbers in the last cache
_REUSED = 1 << 22  # numbers in the largest array whose memory the allocator tends to keep
_WORK_FOR_THREADS = 1 << 20  # numbers, from which the kernel uses a second thread
_COSTLY = {"logistic", "tanh", "exp", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos", "pow"}
_COSTLY |= {"atan2", "div", "sqrt", "rsqrt", "integer_div"}


def priced(work: Mapping[str, float], prices: Mapping[str, float]) -> float:
    return sum(count * prices[name] for name, count in work.items())


def in_xla(loop: Loop, ops: Sequence[Op]) -> float:
    """Returns XLA's time for some of a loop's operations, at all steps."""
    return priced(work_in_xla(loop, ops), XLA_PRICES)


def in_kernel(translation: Translation) -> float:
    """Returns the kernel's time for a whole call."""
    return priced(work_in_kernel(translation), KERNEL_PRICES)


def most_ratio(loop: Loop) -> float:
    """Returns the largest estimated ratio of the kernel's time to XLA's at which the kernel runs.

    In the sweep, XLA often beats its estimate where it makes one kernel, and misses it elsewhere.
    """
    return 0.7 if is_one_kernel(loop) else 1.4


def is_tiny(loop: Loop, copies: int = 1) -> bool:
    """Returns whether `copies` of a step touch under a kilobyte together.

    Every JAX compiles such a loop to one kernel, which nothing of ours can beat.
    """
    products = [op for op in loop.opened.ops if op.name == "dot_general"]
    touched = [*loop.arguments, *loop.results, *loop.results]
    touched += [value for op in products for value in op.inputs + op.outputs]
    return copies * sum(graph.elements([value]) * value.dtype.itemsize for value in touched) < 1024


def is_one_kernel(loop: Loop) -> bool:
    """Returns whether XLA compiles a whole loop to one kernel, which has no overhead at each step.

    From JAX 0.12 on, it does so for any loop that calls no library, however large its arrays are.
    """
    has_no_calls = not any(map(_calls_library, loop.opened.varying_ops))
    return is_tiny(loop) or (jax.__version_info__ >= (0, 12) and has_no_calls)


def _is_matrix_product(op: Op) -> bool:
    """Returns whether XLA calls its matrix library for an operation. It inlines tiny products."""
    if op.name != "dot_general":
        return False
    least, middle, most = sorted([graph.depth(op), *graph.free_sizes(op)])
    return least > 1 and middle > 3 and most >= 8


def _calls_library(op: Op) -> bool:
    is_large_sum = op.name == "reduce_sum" and graph.elements(op.inputs) >= _LARGE_SUM
    return is_large_sum or _is_matrix_product(op)


def _writing(numbers: float) -> str:
    """Names the work of writing an output of this size. The largest get new pages at each call."""
    return "number written" if numbers < _REUSED else "number on a new page"


def work_in_xla(loop: Loop, ops: Sequence[Op]) -> Work:
    """Counts the work of XLA's loop over these operations."""
    step: Work = collections.defaultdict(float)
    moves = (Category.IDENTITY, Category.REARRANGEMENT)
    ops = [op for op in ops if operations.of(op).category not in moves]
    step["operation"] += len(ops)
    step["step of several kernels"] += not is_one_kernel(loop)
    for op in ops:
        largest = max(op.inputs + op.outputs, key=lambda value: graph.elements([value]))
        size, shape = graph.elements([largest]), list(map(graph.nominal, largest.shape))
        line = shape[addresses.innermost_axis(shape) or 0] if shape else 1
        if _is_matrix_product(op):
            step["matrix product"] += 1
            step["multiply-add"] += graph.multiply_adds([op])
            step["number of a product"] += graph.elements(op.inputs + op.outputs)
        elif op.name == "dot_general" or operations.of(op).category is Category.REDUCTION:
            kind = "summed number" if size < _CACHED else "summed from memory"
            step["scalar sum" if line < _VECTOR else kind] += max(size, graph.multiply_adds([op]))
        elif operations.of(op).category is Category.ELEMENTWISE:
            step["costly number" if op.name in _COSTLY else "number"] += size
        else:  # indexing
            moved = op.outputs if op.name == "gather" else op.inputs[1:]
            step["summed number"] += graph.elements(moved)
    steps = graph.nominal(loop.length)
    step["number read"] += graph.elements(loop.inputs)
    for value in loop.outputs:
        step[_writing(steps * graph.elements([value]))] += graph.elements([value])
    # XLA writes at an index in place.
    in_place = {op.outputs[0] for op in ops if op.name in indexing.WRITES}
    step["number of a state"] += graph.elements(v for v in loop.next_states if v not in in_place)
    work = collections.defaultdict(float, {name: steps * count for name, count in step.items()})
    work["buffer"] += len(loop.arguments + loop.results)
    return work


def work_in_kernel(translation: Translation) -> Work:
    """Counts the work of one call of the kernel, as the time of one thread."""
    axes, steps = translation.axes, graph.nominal(translation.loop.length)
    groups, rows = (
        math.prod(graph.nominal(axes.sizes[a]) for a in kind) for kind in (axes.groups, axes.rows)
    )
    width = translation.dtype.itemsize / 4
    work: Work = collections.defaultdict(float)
    for stage, instruction in translation.program.code:
        times = groups * (1 if stage in (Stage.OPENING, Stage.CLOSING) else steps)
        if instruction.code in PRODUCTS:
            weights = width * instruction.depth * math.ceil(instruction.count / _VECTOR) * _VECTOR
            is_serial, is_plain = stage == Stage.STEP, instruction.code == "product"
            work["multiply-add"] += times * weights * max(rows, _FEWEST_ROWS if is_serial else 1)
            work["row of a product"] += times * rows
            work["serial product"] += times * is_serial
            work["weight" if is_plain else "weight of a derivative"] += groups * weights
        else:
            work["instruction"] += times * math.ceil(rows / _VECTOR)
            for name, count in _work_in_row(instruction, width).items():
                work[name] += times * rows * count
    numbers = _VECTOR * (work["vector"] + work["costly vector"]) + work["multiply-add"] / 4
    if groups * rows > 1 and numbers > _WORK_FOR_THREADS:
        work.update({name: count / 2 for name, count in work.items() if "weight" not in name})

    for buffer in (*translation.operands, *translation.results):
        is_read = buffer in translation.operands
        has_rows = not set(buffer.labels).isdisjoint(axes.rows) if is_read else buffer.has_rows
        size = width * groups * (rows if has_rows else 1) * graph.nominal(buffer.width)
        if buffer.has_time:
            work["number read" if is_read else _writing(steps * size)] += steps * size
            if buffer.value.dtype != buffer.dtype(translation.dtype):  # XLA converts it
                work[_writing(steps * size)] += steps * size
        elif has_rows or buffer.value in translation.loop.states:
            work["number of a state" if size < _CACHED else "number of a large state"] += size
    work["buffer"] += len(translation.operands) + len(translation.results)
    work["group"] += groups * any(each.code in PRODUCTS for _, each in translation.program.code)
    return work


def _work_in_row(instruction: Instruction, width: float) -> dict[str, float]:
    """Counts what an instruction other than a matrix product does in one row."""
    code, count, places, lines = instruction
    vectors = lines * math.ceil(width * count / _VECTOR)
    vectors *= 1 + (vectors * _VECTOR > _IN_LEVEL_1)
    if code == "copy" and places[1].stride not in (0, 1):
        is_by_squares = places[1].line_stride == 1 and min(count, lines) >= _VECTOR
        return {"vector": 3 * vectors} if is_by_squares else {"gathered number": lines * count}
    if code == "argmax":
        return {"summed line": lines, "gathered number": lines * count}
    line = "ragged line" if count % _VECTOR else "line"  # a ragged one ends in part of a vector
    line = "summed line" if code in LINE_REDUCTIONS else line
    return {"costly vector" if code in _COSTLY else "vector": vectors, line: lines}
