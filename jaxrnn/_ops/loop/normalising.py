"""Puts a user's step in normal form, once, for the recogniser and the general kernel alike."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core.primitives import scan_p

from jaxrnn._ops.loop import fixed_indices, graph, indexing, operations
from jaxrnn._ops.loop.body import Loop
from jaxrnn._ops.loop.graph import Graph, Op, Value
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep import scans
from jaxrnn._ops.sweep.primitive import Sweep, group_rank

_ROOTS = {0.5: lax.sqrt, -0.5: lax.rsqrt}
_HIGHEST_POWER = 16


def normalised(loop: Loop, default: str | None = None) -> Loop:
    """Returns the loop with each value computed once, by the plainest operations.

    Calls with derivative rules of their own stay closed. `default` names the implementation that
    `None` now stands for.
    """
    while loop is not (opened := loop.rewritten(lambda op: _opened(op, default))):
        loop = opened
    loop = _without_repeats(loop)
    producers, state_dependent = graph.producers(loop.ops), loop.downstream(loop.states)
    unknown = [v for op in loop.ops if op.name == "dim_as_value" for v in op.outputs]
    not_fixed = graph.descendants(loop.ops, [*loop.arguments, *unknown])

    def simpler(op: Op) -> Graph | None:
        if op.name in indexing.READS + indexing.WRITES:
            return fixed_indices.simplified(op, loop, not_fixed)
        if op.name == "pow":
            return _as_products(op, graph.number(op.inputs[1], producers))
        return (
            _product_by_parts(op, producers, loop, state_dependent)
            if op.name == "dot_general"
            else None
        )

    simple = loop.rewritten(simpler)
    return simple.replace(ops=graph.ancestors(simple.ops, simple.results))


def single_step(op: Op, default: str | None) -> Callable[..., list[Any]] | None:
    """Returns the plain JAX form of one step of a cell, a network or a loop; or else None.

    A call that names a kernel keeps it, unless that is the `default` implementation anyway.
    """
    call, loop = op.params.get("call"), op.params.get("loop")
    choice = getattr(call, "choice", op.params.get("choice"))
    if choice and choice.named and choice.best.platform and choice.best.name != default:
        return None
    if op.primitive is scan_p and op.params["length"] == 1:
        loop = Loop.of_scan(op.params)
    if isinstance(loop, Loop) and loop.length == 1:
        return functools.partial(_once, loop)
    if not isinstance(call, StepCall | Sweep) or call.kind != "forward":
        return None
    if isinstance(call, StepCall):
        return lambda *arrays: call.in_order(call.in_jax(*call.named(arrays)))
    primals, _ = call.named(op.inputs)
    if primals["x"].shape[group_rank(primals)] != 1:
        return None
    run = functools.partial(scans.run, call, unroll=1, hoists=False)
    return lambda *arrays: call.in_order(run(*call.named(arrays)))


def _once(loop: Loop, *operands: Any) -> list[Any]:
    """Runs a loop of one step, without a scan."""
    arrays = dict(zip(loop.arguments, operands, strict=True))
    arrays |= {v: lax.squeeze(arrays[v], [0]) for v in loop.inputs}
    results, count = graph.evaluate(loop.ops, arrays, loop.results), len(loop.states)
    return results[:count] + [lax.expand_dims(y, [0]) for y in results[count:]]


def _opened(op: Op, default: str | None) -> Graph | None:
    function = single_step(op, default)
    return function and graph.traced(function, op.inputs)


def _without_repeats(loop: Loop) -> Loop:
    """Merges equal operations. A mask that is computed for each state, say, becomes one value."""
    seen: dict[Any, Op] = {}
    renamed: dict[Value, Value] = {}
    for op in graph.ancestors(loop.ops, loop.results):
        op = op.reading(renamed)
        inputs = [v if (n := graph.scalar(v)) is None else (v.aval, n.tobytes()) for v in op.inputs]
        key = op if graph.is_call(op) else (op.primitive, *inputs, *op.params.items())
        renamed.update(zip(op.outputs, seen.setdefault(key, op).outputs, strict=True))
    return loop.replace(ops=tuple(seen.values())).reading(renamed)


def _as_products(power: Op, exponent: float | None) -> Graph | None:
    """Writes `x ** 2.0` as a product and `x ** 0.5` as a root, as XLA does for speed."""
    x = power.inputs[0]
    if not exponent or not operations.is_float(x) or x.aval != power.outputs[0].aval:
        return None
    if exponent in _ROOTS:
        return graph.traced(lambda x: [_ROOTS[exponent](x)], [x])
    if exponent.is_integer() and abs(exponent) <= _HIGHEST_POWER and x.dtype.itemsize >= 4:
        return graph.traced(lambda x: [lax.integer_pow(x, int(exponent))], [x])
    return None


def _product_by_parts(
    op: Op, producers: Any, loop: Loop, state_dependent: set[Value]
) -> Graph | None:
    """Makes `concatenate([x, h]) @ w` a sum of products, of which only one is recurrent."""
    side = op.inputs[1] in loop.varying
    join, weights = producers.get(op.inputs[side]), op.inputs[not side]
    axes = op.params["dimension_numbers"][0]
    if join is None or join.name != "concatenate" or weights in loop.varying:
        return None
    is_mixed = len({part in state_dependent for part in join.inputs}) == 2
    is_wide = op.outputs[0].dtype.itemsize >= 4  # or each part's sum would be rounded
    if not (is_mixed and is_wide and tuple(axes[side]) == (join.params["dimension"],)):
        return None

    def by_parts(weights: Any, *parts: Any) -> list[Any]:
        sizes = [part.shape[axes[side][0]] for part in parts]
        blocks = lax.split(weights, sizes, axes[not side][0])
        pairs = zip(blocks, parts, strict=True) if side else zip(parts, blocks, strict=True)
        products = [product for (product,) in itertools.starmap(op.apply, pairs)]
        return [sum(products[1:], products[0])]

    return graph.traced(by_parts, (weights, *join.inputs))


def unshared(loop: Loop) -> list[Value]:
    """Returns the values that no step changes, but that each must derive for its own gradient."""
    fixed = graph.descendants(loop.ops, loop.constants) - loop.varying
    ops = (op for op in loop.ops if op.outputs[0] in fixed and not operations.can_share(op))
    return [value for op in ops for value in op.outputs]


def hoisted(loop: Loop, operands: Sequence[Any]) -> tuple[Loop, list[Any]]:
    """Computes what no step changes, and returns the remaining loop with its operands.

    Broadcasts stay in the loop, where they cost nothing.
    """
    from_constants = graph.descendants(loop.ops, loop.constants)
    producers = graph.producers(loop.ops)

    def unbroadcast(value: Value) -> Value:
        op = producers.get(value)
        return unbroadcast(op.inputs[0]) if op and op.name == "broadcast_in_dim" else value

    kept = loop.varying | graph.descendants(loop.ops, unshared(loop))
    read = [v for op in loop.ops if not kept.isdisjoint(op.outputs) for v in op.inputs]
    fixed = (v for v in (*read, *loop.results) if v in from_constants and v not in kept)
    constants, count = tuple(dict.fromkeys(map(unbroadcast, fixed))), len(loop.constants)
    arrays = graph.evaluate(loop.ops, dict(zip(loop.constants, operands, strict=False)), constants)
    ops = graph.ancestors(loop.ops, loop.results, set(constants))
    return loop.replace(ops=ops, constants=constants), [*arrays, *operands[count:]]
