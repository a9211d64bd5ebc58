"""`associative_scan`: JAX's function, as one pass over time where a CPU is faster that way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._fuse import fusion
from jaxrnn._ops.loop import graph

# Rounding errors grow with the number of steps in one pass, but only with its logarithm in JAX's
# tree. Up to this length, a running sum in float32 keeps about four digits at worst.
_MOST_STEPS = 1 << 14


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Computes `jax.lax.associative_scan`, with the same arguments and results.

    JAX combines the elements in a tree, which suits a GPU but makes a CPU pass over memory many
    times. On a CPU this takes them in order instead, in one loop on the general kernel, if that is
    faster. Otherwise it calls JAX's function. It also does so for 16-bit floats and for more than
    16,384 elements, where the tree is more accurate.

    Args:
        fn: An associative function of two elements. Both have the scanned axis, of any length.
        elems: An array, or a tree of arrays, of the same length along `axis`.
        reverse: Whether to scan from the last element to the first.
        axis: The axis to scan along.

    Example:
        >>> def combine(early, late):
        ...     return early[0] * late[0], late[0] * early[1] + late[1]
        >>> _, states = jaxrnn.associative_scan(combine, (jax.nn.sigmoid(x), x), axis=1)
    """
    found = _in_one_pass(fn, elems, reverse, axis) if _suits_one_pass(fn, elems, axis) else None
    return lax.associative_scan(fn, elems, reverse, axis) if found is None else found


def _suits_one_pass(fn: Any, elems: Any, axis: Any) -> bool:
    """Returns False for bad arguments too, so that JAX gives its own errors for them."""
    leaves = jax.tree.leaves(elems)
    if (
        not callable(fn)
        or not isinstance(axis, int)
        or not all(hasattr(x, "shape") for x in leaves)
    ):
        return False
    lengths = {x.shape[axis] if -x.ndim <= axis < x.ndim else 0 for x in leaves}
    if len(lengths) != 1 or len({axis % max(x.ndim, 1) for x in leaves}) != 1:
        return False
    (length,) = lengths
    is_narrow = any(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 for x in leaves)
    return not (jax.export.is_symbolic_dim(length) or is_narrow) and 2 < length <= _MOST_STEPS


def _in_one_pass(fn: Any, elems: Any, reverse: bool, axis: int) -> Any:
    """Returns the results of a loop on the general kernel, or None if there can be none."""
    leaves, structure = jax.tree.flatten(elems)
    axis %= leaves[0].ndim
    length = leaves[0].shape[axis]

    def step(total: Any, now: Any) -> tuple[Any, Any]:
        element = [lax.expand_dims(x, [axis]) for x in now]
        total = jax.tree.leaves(fn(structure.unflatten(total), structure.unflatten(element)))
        return total, [lax.squeeze(x, [axis]) for x in total]

    # `fn` need not have an identity, so the first element is the loop's first state.
    first_range, rest_range = (
        ((length - 1, length), (0, length - 1)) if reverse else ((0, 1), (1, length))
    )
    first = [lax.slice_in_dim(x, *first_range, axis=axis) for x in leaves]
    rest = [jnp.moveaxis(lax.slice_in_dim(x, *rest_range, axis=axis), axis, 0) for x in leaves]
    combined = jax.tree.leaves(jax.eval_shape(lambda x: fn(x, x), structure.unflatten(first)))
    if [(x.shape, x.dtype) for x in combined] != [(x.shape, x.dtype) for x in first]:
        return None
    with fusion.fusing(False):
        traced = graph.read(
            jax.make_jaxpr(lambda: lax.scan(step, first, rest, reverse=reverse)[1])()
        )

    arrays: graph.Environment = {}
    for op in traced.ops:
        operands = graph.evaluate((), arrays, op.inputs)
        if op.name != "scan":
            results = op.apply(*operands)
        elif (route := fusion.route_for(operands, op.params)).kind == "loop":
            with fusion.announcing(route, op.params["jaxpr"]):
                results = route.run(*operands)
        else:
            return None
        arrays.update(zip(op.outputs, results, strict=True))
    later = [jnp.moveaxis(x, 0, axis) for x in graph.evaluate((), arrays, traced.outputs)]
    pairs = zip(later, first, strict=True) if reverse else zip(first, later, strict=True)
    return structure.unflatten([jnp.concatenate(pair, axis) for pair in pairs])
