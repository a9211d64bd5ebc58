"""Helpers that convert, check and rearrange arrays and dicts of named arrays.

Where a function takes a `name`, that is the argument to blame in an error message.
"""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# A dimension is an int, or symbolic under `jax.export`.
Dimension: TypeAlias = Any
Arrays: TypeAlias = dict[str, jax.Array]
FLOAT_TYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))


def add(*terms: Arrays) -> Arrays:
    """Adds dicts of arrays name by name. A name that a dict lacks counts as zero there."""
    total: Arrays = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


def pick(arrays: Arrays, names: Iterable[str]) -> Arrays:
    """Returns the entries of `arrays` that have these names, and passes over absent ones."""
    return {name: arrays[name] for name in names if name in arrays}


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), tree)


def as_array(name: str, value: Any) -> Any:
    """Returns `value` as a JAX or NumPy array. Concrete values stay concrete, even under `jit`."""
    if isinstance(value, (jax.Array, jax.ShapeDtypeStruct)):
        return value
    try:
        holds_tracers = isinstance(value, list | tuple) and any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
        )
        array = jnp.asarray(value) if holds_tracers else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {type(value).__name__}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_float_array(name: str, value: Any) -> Any:
    """Returns `value` as an array, and raises unless its type is one of `FLOAT_TYPES`."""
    array = as_array(name, value)
    if array.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {array.dtype}")
    return array


def as_float_type(name: str, dtype: Any) -> np.dtype:
    """Returns `dtype` as a NumPy dtype, and raises unless it is one of `FLOAT_TYPES`."""
    try:
        known = dtype is not None and jnp.dtype(dtype) in FLOAT_TYPES
    except TypeError:
        known = False
    if not known:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {dtype!r}")
    return jnp.dtype(dtype)


def as_size(name: str, value: Any, maximum: int, minimum: int = 1) -> int:
    """Returns `value` as an int, and raises unless it lies between the bounds, inclusive."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")
    return int(value)


def check_shape(name: str, array: Any, shape: tuple[Dimension, ...], meaning: str) -> None:
    """Raises unless the array has `shape`. The message explains it with `meaning`, as "[B, H]"."""
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have shape {meaning} = {shape}, got {tuple(array.shape)}")


def concrete(array: Any) -> np.ndarray | None:
    """Returns the array's values, or None if it is traced, abstract or partly on other hosts."""
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return None
    return np.asarray(array)


def promoted_type(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Returns the common type by JAX's standard rules, even if the user has set strict ones."""
    common, *others = set(dtypes)
    if others:
        with jax.numpy_dtype_promotion("standard"):
            common = functools.reduce(jnp.promote_types, others, common)
    return jax.dtypes.canonicalize_dtype(common)


def widened_type(dtype: np.dtype) -> np.dtype:
    """Returns the type for sums and the carried state: float32 in place of a 16-bit type."""
    return jnp.dtype("float32") if dtype.itemsize < 4 else dtype


def reverse_real_steps(sequence: jax.Array, lengths: Any) -> jax.Array:
    """Reverses each row of `[T, *B, width]` within its length, and leaves the padding in place."""
    if lengths is None:
        return jnp.flip(sequence, 0)
    steps = jax.lax.broadcasted_iota(jnp.int32, sequence.shape[:-1], 0)
    ends = jnp.clip(jnp.asarray(lengths, jnp.int32), 0, sequence.shape[0])[None]
    source = jnp.where(steps < ends, ends - 1 - steps, steps)
    return jnp.take_along_axis(sequence, source[..., None], 0, mode="promise_in_bounds")
