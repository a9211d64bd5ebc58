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

    def combine(early: list[Any], late: list[Any]) -> list[Any]:
        return jax.tree.leaves(fn(*(jax.tree.unflatten(structure, x) for x in (early, late))))

    # `fn` need not have an identity, so the first step must keep its element as it is. Cutting that
    # element off would copy the arrays. Instead the step combines the first two elements, which is
    # sure to be valid, and discards the result.
    places = (length - 1, length - 2) if reverse else (0, 1)
    first, second = (
        [lax.stop_gradient(lax.index_in_dim(x, n, axis)) for x in leaves] for n in places
    )
    combined = jax.eval_shape(combine, first, second)
    if [(x.shape, x.dtype) for x in combined] != [(x.shape, x.dtype) for x in first]:
        return None

    def step(total: list[Any], now: Any) -> tuple[Any, Any]:
        is_first, element = now[0], [lax.expand_dims(x, [axis]) for x in now[1]]

        def at_first(one: list[Any], other: list[Any]) -> list[Any]:
            return [lax.select(is_first, *pair) for pair in zip(one, other, strict=True)]

        total = at_first(element, combine(total, at_first(second, element)))
        return total, [lax.squeeze(x, [axis]) for x in total]

    def in_order() -> list[Any]:
        inputs = jnp.arange(length) == places[0], [jnp.moveaxis(x, axis, 0) for x in leaves]
        return [jnp.moveaxis(x, 0, axis) for x in lax.scan(step, first, inputs, reverse=reverse)[1]]

    with fusion.fusing(False):
        traced = graph.read(jax.make_jaxpr(in_order)())
    arrays: graph.Environment = {}
    for op in traced.ops:
        operands = graph.evaluate((), arrays, op.inputs)
        if op.name != "scan":
            results = op.apply(*operands)
        elif (route := fusion.route_for(operands, op.params, axis)).kind == "loop":
            with fusion.announcing(route, op.params["jaxpr"]):
                results = route.run(*operands)
        else:
            return None
        arrays.update(zip(op.outputs, results, strict=True))
    return jax.tree.unflatten(structure, graph.evaluate((), arrays, traced.outputs))
