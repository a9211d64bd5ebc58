"""Rewrites a loop on complex numbers as one on their real and imaginary parts.

The general kernel has only real numbers. The rewrite comes before any derivative, so JAX's rules
for `real`, `imag` and `complex`, which stand around the loop, keep its convention for gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._ops.loop import graph, operations
from jaxrnn._ops.loop.body import Function, Loop
from jaxrnn._ops.loop.graph import Op, Value
from jaxrnn._ops.loop.operations import Category

# A real array by itself, or a complex one as its real and imaginary parts.
Parts: TypeAlias = tuple[Any, ...]


def in_real_numbers(loop: Loop) -> tuple[Loop, Callable[[Function], Function]]:
    """Returns the real loop, and a wrapper for any function that runs it.

    The wrapped function takes the original loop's operands, and returns the original's results.
    An operation that has no rule here still gets complex numbers, and so runs outside the kernel.
    """
    if not any(map(_is_complex, loop.varying)):
        return loop, lambda run: run
    parts: dict[Value, tuple[Value, ...]] = {}

    def parts_of(value: Value) -> tuple[Value, ...]:
        if not _is_complex(value):
            return parts.get(value, (value,))
        if value not in parts:
            aval = value.aval.update(dtype=jnp.finfo(value.dtype).dtype)
            literals = (None, None) if value.literal is None else _literal_parts(value)
            parts[value] = tuple(Value(aval, literal) for literal in literals)
        return parts[value]

    def flat(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(part for value in values for part in parts_of(value))

    ops: list[Op] = []
    for op in loop.ops:
        if not any(map(_is_complex, op.inputs + op.outputs)):
            ops.append(op.replace(inputs=flat(op.inputs)))
            continue
        with op.equation.ctx.manager:
            traced = graph.traced(functools.partial(_on_flat_parts, op, loop), flat(op.inputs))
        ops += [each.replace(origin=op.origin) for each in traced.ops]
        parts.update(zip(op.outputs, _grouped(op.outputs, traced.outputs), strict=True))
    names = "constants", "states", "inputs", "next_states", "outputs"
    real = loop.replace(ops=tuple(ops), **{name: flat(getattr(loop, name)) for name in names})

    def wrap(run: Function) -> Function:
        def on_complex_numbers(*operands: Any) -> list[Any]:
            results = run(*(part for operand in operands for part in _split(operand)))
            return list(map(_joined, _grouped(loop.results, results)))

        return on_complex_numbers

    return real, wrap


def _is_complex(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.complexfloating)


def _literal_parts(value: Value) -> Parts:
    is_array = isinstance(value.literal, jax.Array)
    literal = value.literal if is_array else np.asarray(value.literal, value.dtype)
    return literal.real, literal.imag


def _split(array: Any) -> Parts:
    return (lax.real(array), lax.imag(array)) if _is_complex(jax.typeof(array)) else (array,)


def _joined(parts: Parts) -> Any:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def _grouped(values: Sequence[Value], flat: Sequence[Any]) -> list[Parts]:
    """Returns the one or two parts that stand for each value."""
    items = iter(flat)
    return [tuple(next(items) for _ in range(1 + _is_complex(value))) for value in values]


def _is_real(value: Value, loop: Loop) -> bool:
    """Returns whether a complex value can be seen to have no imaginary part."""
    op = loop.producers.get(value)
    if op and op.name in ("broadcast_in_dim", "convert_element_type"):
        return not _is_complex(op.inputs[0]) or _is_real(op.inputs[0], loop)
    return (number := graph.scalar(value)) is not None and bool(number.imag == 0)


def _on_flat_parts(op: Op, loop: Loop, *flat: Any) -> list[Any]:
    """Does what `_on_parts` does, with all the parts in one list, as tracing needs them."""
    return [part for parts in _on_parts(op, loop, _grouped(op.inputs, flat)) for part in parts]


def _on_parts(op: Op, loop: Loop, operands: list[Parts]) -> list[Parts]:
    """Returns the parts of an operation's results."""
    first, dtype = operands[0] if operands else (), op.outputs[0].dtype
    match op.name:
        case "real" | "imag":
            return [(first[op.name == "imag"],)]
        case "complex":
            return [tuple(jnp.broadcast_arrays(*(x for (x,) in operands)))]
        case "conj":
            return [(first[0], -first[1] if len(first) == 2 else lax.full_like(first[0], 0))]
        case "convert_element_type" if _is_complex(op.outputs[0]):
            parts = [x.astype(jnp.finfo(dtype).dtype) for x in first]
            return [(*parts, lax.full_like(parts[0], 0))[:2]]
        case "mul" | "dot_general" if all(x[0].dtype == jnp.finfo(dtype).dtype for x in operands):
            return [_product(op, *operands)]
        case "div" if _is_real(op.inputs[1], loop):
            return [tuple(lax.div(part, operands[1][0]) for part in first)]
        case "exp":
            size, angle = lax.exp(first[0]), first[1]
            # The exponential of a huge real number must not gain a NaN from `inf * 0`.
            finite_size = jnp.where((angle == 0) & jnp.isinf(size), 1, size)
            return [(size * lax.cos(angle), finite_size * lax.sin(angle))]
    operation = operations.of(op)
    is_linear = (
        operation.is_linear or operation.category is Category.IDENTITY or op.name == "select_n"
    )
    if is_linear and op.name != "convert_element_type":
        # A real operand, such as a predicate, has one part, which so serves both times.
        real, imaginary = (op.apply(*(x[n] for x in operands)) for n in (0, -1))
        return list(zip(real, imaginary, strict=True))
    return list(map(_split, op.apply(*map(_joined, operands))))


def _product(op: Op, left: Parts, right: Parts) -> Parts:
    """Returns the parts of an elementwise or matrix product."""
    types = ("preferred_element_type", "out_dtype")
    op = op.with_params(**{name: None for name in types if name in op.params})

    def times(a: Any, b: Any) -> Any:
        return op.apply(a, b)[0]

    if len(left) == 1 or len(right) == 1:  # one factor is real
        return times(left[0], right[0]), times(left[-1], right[-1])
    (a, b), (c, d) = left, right
    return times(a, c) - times(b, d), times(a, d) + times(b, c)
