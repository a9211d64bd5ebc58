"""The one table of what each of JAX's operations is, and of how the general kernel does it."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import batching

from jaxrnn._ops.loop import graph, integers
from jaxrnn._ops.loop.graph import Op, Value

# The instruction that rounds to each type.
ROUNDINGS = {np.dtype(t): f"to_{np.dtype(t).name}" for t in (jnp.bfloat16, jnp.float16, np.float32)}
_TYPES = {*ROUNDINGS, np.dtype(np.float64), np.dtype(bool)}
_TYPE_WITH_BITS = {(jnp.finfo(t).nexp, jnp.finfo(t).nmant): t for t in _TYPES if t.kind != "b"}


class Category(enum.Enum):
    """How the general kernel treats an operation."""

    IDENTITY = enum.auto()  # keeps its operand's values, but for any rounding
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    REARRANGEMENT = enum.auto()  # only moves elements
    PRODUCT = enum.auto()
    LOOKUP = enum.auto()
    OTHER = enum.auto()  # the kernel lacks it


class Operation(NamedTuple):
    """What the rewrites and the kernel know about one of JAX's primitives."""

    category: Category
    # For an elementwise operation, `emit` takes a function `do(code, *operands)` that emits one
    # instruction, then the operands and the parameters. For a rearrangement, it takes the result's
    # shape, the operands' addresses and the parameters. Both return the result's addresses.
    emit: Callable[..., Any] = NotImplemented
    rounds: bool = False  # its result may need more digits than its operands have
    is_linear: bool = False  # in all its operands together, and so is its derivative
    has_finite_slope: bool = False  # so a zero cotangent stays zero, whatever the operands
    is_mappable: bool = True  # `vmap` gives the same numbers, at no greater cost


def _instruction(code: str) -> Callable[..., Any]:
    return lambda do, *operands, **_: do(code, *operands)


def _integer_power(do: Any, x: Any, *, y: int) -> Any:
    if y < 0:
        return do("div", 1.0, _integer_power(do, x, y=-y))
    if y < 2:
        return x if y else do("copy", 1.0)
    half = _integer_power(do, x, y=y // 2)
    return do("mul", do("mul", half, half), x) if y % 2 else do("mul", half, half)


def _floor(do: Any, x: Any) -> Any:
    return do("sub", do("round", x), do("lt", x, do("round", x)))


_EXACT: dict[str, Callable[..., Any]] = {
    **{name: _instruction(name) for name in ("max", "min", "neg", "abs", "sign", "round")},
    **{name: _instruction(name) for name in ("lt", "le", "eq", "ne")},
    **{"and": _instruction("mul"), "or": _instruction("max"), "xor": _instruction("ne")},
    "not": lambda do, x: do("sub", 1.0, x),
    "gt": lambda do, x, y: do("lt", y, x),
    "ge": lambda do, x, y: do("le", y, x),
    "select_n": _instruction("select"),
    "clamp": lambda do, low, x, high: do("min", do("max", x, low), high),
    "is_finite": lambda do, x: do("lt", do("abs", x), math.inf),
    "floor": _floor,
    "ceil": lambda do, x: do("neg", _floor(do, do("neg", x))),
}
_ROUNDING: dict[str, Callable[..., Any]] = {
    **{name: _instruction(name) for name in ("add", "sub", "mul", "div", "fma", "pow", "sqrt")},
    **{name: _instruction(name) for name in ("logistic", "tanh", "exp", "expm1", "log", "log1p")},
    **{name: _instruction(name) for name in ("erf", "erfc", "sin", "cos", "atan2")},
    **{"add_any": _instruction("add"), "fmuladd": _instruction("fma")},
    "square": lambda do, x: do("mul", x, x),
    "one_minus_square": lambda do, x, **_: do("mul", do("sub", 1.0, x), do("add", 1.0, x)),
    "integer_pow": _integer_power,
    "rsqrt": lambda do, x, **_: do("div", 1.0, do("sqrt", x)),
    "exp2": lambda do, x, **_: do("exp", do("mul", x, math.log(2))),
    "log2": lambda do, x, **_: do("div", do("log", x), math.log(2)),
    "atan": lambda do, x, **_: do("atan2", x, 1.0),
}


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    """Slices an array of addresses. An axis of the batch has one address, and is taken whole."""
    bounds = zip(start_indices, limit_indices, strides or [1] * x.ndim, x.shape, strict=True)
    return x[tuple(slice(None) if size == 1 else slice(*b) for *b, size in bounds)]


def _pad(x: Any, filler: Any, *, padding_config: Any) -> Any:
    for axis, (low, high, gap) in enumerate(padding_config):
        size = x.shape[axis]
        source = np.full(low + size + (size - 1) * gap + high, size)
        places = low + np.arange(size) * (gap + 1)
        inside = (places >= 0) & (places < len(source))
        source[places[inside]] = np.arange(size)[inside]
        filled = np.concatenate([x, np.full_like(x.take([0], axis), filler)], axis)
        x = filled.take(source, axis)
    return x


def broadcast(x: np.ndarray, axes: Any, shape: Any) -> np.ndarray:
    new_axes = [n for n in range(len(shape)) if n not in axes]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "reshape": lambda shape, x, **_: x.reshape(shape),
    "squeeze": lambda shape, x, **_: x.reshape(shape),
    "transpose": lambda _, x, permutation: x.transpose(permutation),
    "rev": lambda _, x, dimensions: np.flip(x, dimensions),
    "tile": lambda _, x, reps: np.tile(x, reps),
    "concatenate": lambda _, *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda _, *parts, axis: np.stack(parts, axis),
    "unstack": lambda _, x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda _, x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": lambda _, x, **params: _slice(x, **params),
    "pad": lambda _, x, filler, **params: _pad(x, filler, **params),
    "broadcast_in_dim": lambda shape, x, /, **own: broadcast(x, own["broadcast_dimensions"], shape),
}
_COPIES = ("convert_element_type", "copy", "pvary", "reshard", "sharding_constraint")
_MARKS = ("name", "stage", "stop_gradient", "reduce_precision")
_SUMS = ("add", "add_any", "sub", "neg")
_FINITE_SLOPES = (*_SUMS, "mul", "max", "tanh", "logistic", "select_n")
_SERIAL = ("cond", "while", "scan", "custom_linear_solve", "rng_bit_generator", "rng_uniform")
# These take far longer than one pass over their arrays.
HEAVY = (
    *("conv_general_dilated", "ragged_dot_general", "fft", "sort", "top_k", "ffi_call", "cholesky"),
    *("lu", "qr", "svd", "eig", "eigh", "schur", "triangular_solve", "tridiagonal_solve"),
)
_JAXS_OWN = (p for m in (lax, primitives) for p in vars(m).values() if isinstance(p, Primitive))
_UNKNOWN = Operation(Category.OTHER, is_mappable=False)

# A later row replaces an earlier one of the same name.
OPERATIONS: dict[str, Operation] = {
    **{own.name: Operation(Category.OTHER) for own in _JAXS_OWN if own.name not in _SERIAL},
    "psum_invariant": Operation(Category.OTHER, is_linear=True),
    **dict.fromkeys(_COPIES, Operation(Category.IDENTITY, is_linear=True, has_finite_slope=True)),
    **dict.fromkeys(_MARKS, Operation(Category.IDENTITY)),
    **{
        name: Operation(
            Category.ELEMENTWISE, emit, name in _ROUNDING, name in _SUMS, name in _FINITE_SLOPES
        )
        for name, emit in (_EXACT | _ROUNDING).items()
    },
    **{f"reduce_{name}": Operation(Category.REDUCTION) for name in ("max", "min", "or", "and")},
    **dict.fromkeys(("argmax", "argmin"), Operation(Category.REDUCTION)),
    "rem": Operation(Category.ELEMENTWISE),
    "gather": Operation(Category.LOOKUP),
    "reduce_sum": Operation(Category.REDUCTION, rounds=True, is_linear=True),
    **{
        name: Operation(Category.REARRANGEMENT, emit, is_linear=True, has_finite_slope=True)
        for name, emit in _REARRANGEMENTS.items()
    },
    "dot_general": Operation(Category.PRODUCT, rounds=True, has_finite_slope=True),
}


def of(op: Op) -> Operation:
    """Returns an operation's row of the table."""
    return OPERATIONS.get(op.name, _UNKNOWN)


def rounded_type(op: Op) -> Any:
    """Returns the type to whose precision the result is rounded, or None if it is exact."""
    if op.name == "reduce_precision":
        narrow = _TYPE_WITH_BITS[op.params["exponent_bits"], op.params["mantissa_bits"]]
        return None if narrow == op.inputs[0].dtype else narrow
    if op.name == "convert_element_type":
        source, target = op.inputs[0].dtype, op.outputs[0].dtype
        return None if source in (bool, target) or source.itemsize < target.itemsize else target
    return op.outputs[0].dtype if of(op).rounds else None


def is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def is_mappable(op: Op) -> bool:
    """Returns whether `vmap` may run the operation for all steps at once."""
    if graph.is_call(op):
        return all(map(is_mappable, op.inside))
    # Other generators draw other numbers under `vmap`.
    keys = (v.dtype for v in op.inputs if jnp.issubdtype(v.dtype, jax.dtypes.prng_key))
    has_rule = of(op).is_mappable and op.primitive in batching.fancy_primitive_batchers
    return has_rule and all(str(dtype) == "key<fry>" for dtype in keys)


def can_share(op: Op) -> bool:
    """Returns whether all steps may share one run of an operation on constants.

    Its cotangents are then summed over time before they pass through it. That sum could overflow
    in a narrower type, and a `custom_vjp` rule may clip the sum where it would clip each term.
    """
    if graph.is_call(op) and op.name != "custom_vjp_call":
        return all(map(can_share, op.inside))
    if op.name == "reduce_precision" or graph.has_custom_vjp(op):
        return False
    if op.name == "convert_element_type" and is_float(op.inputs[0]):
        return not is_float(op.outputs[0]) or rounded_type(op) is None
    result = [value.dtype for value in op.outputs]
    return np.float16 not in result or of(op).category in (
        Category.IDENTITY,
        Category.REARRANGEMENT,
    )


def is_held(value: Value) -> bool:
    """Returns whether the kernel can hold a value."""
    return (value.dtype in _TYPES or value.dtype in integers.TYPES) and 0 not in value.shape


def _takes_integers(op: Op) -> bool:
    if of(op).category is Category.ELEMENTWISE:
        return op.name in integers.FORMULAS
    is_move = of(op).category in (Category.IDENTITY, Category.REARRANGEMENT, Category.LOOKUP)
    return is_move or op.name in ("reduce_sum", "reduce_max", "reduce_min")


def is_known(op: Op) -> bool:
    """Returns whether the general kernel has this operation, with these types and parameters."""
    if of(op).category is Category.OTHER or not all(map(is_held, op.inputs + op.outputs)):
        return False
    param = op.params.get
    if any(value.dtype in integers.TYPES for value in op.inputs) and not _takes_integers(op):
        return False
    match op.name:
        case "select_n":
            return len(op.inputs) == 3 and op.inputs[0].dtype == bool
        case "rem":
            return not is_float(op.outputs[0])
        case "gather":  # only in the form that `indexing` gives it
            *batch, entry, _ = range(max(len(op.inputs[0].shape), 2))
            plain = (len(op.outputs[0].shape) - 1,), (entry,), (entry,), tuple(batch)
            is_whole = op.outputs[0].shape[-1:] == op.inputs[0].shape[-1:]
            is_clipped = param("mode") == lax.GatherScatterMode.CLIP
            return op.params["dimension_numbers"][:4] == plain and is_whole and is_clipped
        case "round":
            return param("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN
        case "reduce_precision":
            # XLA flushes what lies below the narrower range, and the kernel's float16 does not.
            bits = op.params["exponent_bits"], op.params["mantissa_bits"]
            own, narrow = op.inputs[0].dtype, _TYPE_WITH_BITS.get(bits)
            return narrow is not None and (narrow == own or np.float16 not in (narrow, own))
        case "reshape":
            return param("dimensions") is None
        case "broadcast_in_dim":
            return list(axes := op.params["broadcast_dimensions"]) == sorted(axes)
        case "dot_general":  # an algorithm may round its factors
            return isinstance(param("precision"), tuple | None) and op.outputs[0].dtype != bool
    return True
