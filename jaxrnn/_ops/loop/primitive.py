"""A scan as a primitive of ours, so that a kernel can run it.

Every rule transforms the plain scan with JAX, and makes loops of the scans that result. So each
derivative of each order is again such a loop, and is right by construction. A `custom_jvp` or
`custom_vjp` in the step keeps its rule, as only a lowering opens it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Saveable
from jax.extend.core import Var
from jax.extend.core.primitives import scan_p
from jax.interpreters import ad, batching, partial_eval

from jaxrnn._core.backend import Choice
from jaxrnn._ops.loop import graph, normalising, residuals
from jaxrnn._ops.loop.body import Loop, reason_for
from jaxrnn._ops.loop.graph import Graph, Op, Value
from jaxrnn._ops.primitive import lower_by_platform, new_primitive, with_types_of, zero_tangent


def bind(loop: Loop, choice: Choice, *operands: Any) -> list[jax.Array]:
    """Runs a loop as the primitive. `choice` says which back end lowers it on each platform."""
    loop, arrays = normalising.hoisted(loop, operands)
    return loop_p.bind(*arrays, loop=loop, choice=choice)


def _with_our_loops(
    function: Any, arrays: Any, choice: Choice, batch_major: int, then: Any = None
) -> Graph:
    """Traces a transform of the plain scan, and replaces the scans that result by our loops."""

    def replaced(op: Op) -> Op:
        if op.primitive is not scan_p or op.equation.effects:  # a user's rule may have one
            return op
        params = {"loop": Loop.of_scan(op.params, batch_major), "choice": choice}
        return op.replace(primitive=loop_p, params=params)

    traced = graph.traced(function, [Value(jax.typeof(array)) for array in arrays])
    try:
        ours = dataclasses.replace(traced, ops=tuple(map(replaced, traced.ops)))
        return then(ours) if then else ours
    except Exception as error:
        reason_for(error)
        return traced


def _with_some(operands: Sequence[Any], places: Sequence[int], arrays: Sequence[Any]) -> list[Any]:
    """Returns the operands, with `arrays` in the given places."""
    given = dict(zip(places, arrays, strict=True))
    return [given.get(n, operand) for n, operand in enumerate(operands)]


def _jvp(primals: Any, tangents: Any, *, loop: Loop, choice: Choice) -> tuple[list[Any], list[Any]]:
    """Gives two loops, the second of them linear, so that reverse mode can transpose it alone."""
    count = len(primals)
    moving = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def linearised(*arrays: Any) -> list[Any]:
        def of_moving(*some: Any) -> list[Any]:
            return loop.as_scan(*_with_some(arrays[:count], moving, some))

        results, linear = jax.linearize(of_moving, *(arrays[n] for n in moving))
        return results + linear(*arrays[count:])

    arrays = [*primals, *(tangents[n] for n in moving)]
    both = _with_our_loops(linearised, arrays, choice, loop.batch_major, then=_saving_less)
    half, moved = len(loop.results), graph.descendants(both.ops, both.inputs[count:])
    nonzero = [v for v in both.outputs[half:] if v in moved and v.dtype != jax.dtypes.float0]
    found = dataclasses.replace(both, outputs=(*both.outputs[:half], *nonzero))(*arrays)
    known = dict(zip(nonzero, found[half:], strict=True))
    pairs = zip(both.outputs[half:], found, strict=False)
    return found[:half], [known[v] if v in known else zero_tangent(y) for v, y in pairs]


def _saving_less(both: Graph) -> Graph:
    """Moves cheap work from a forward loop into the linear one that reads its residuals."""
    loops = [op for op in both.ops if op.primitive is loop_p]
    if len(loops) != 2:
        return both
    first, second = loops
    forward, linear = (op.params["loop"] for op in loops)
    if forward.reverse != linear.reverse:
        return both
    # Values outside the loops, and the value of one step that each stands for.
    outputs = dict(zip(first.outputs[len(forward.states) :], forward.outputs, strict=True))
    start = len(linear.constants + linear.states)
    inputs = dict(zip(linear.inputs, second.inputs[start:], strict=True))
    factors = {own: outputs[outer] for own, outer in inputs.items() if outer in outputs}

    anyway = {outputs[v] for v in both.outputs if v in outputs}
    saved = residuals.smallest_set(forward, factors.values(), anyway)
    again = graph.ancestors(forward.ops, factors.values(), set(saved))
    read = {*factors.values(), *(v for op in again for v in op.inputs)}
    others = {v for op in both.ops for v in (op.inputs[:start] if op is second else op.inputs)}
    others.update(both.outputs)
    outputs = {outer: inner for outer, inner in outputs.items() if outer in others}
    outputs |= {Value(forward.stacked(v)): v for v in saved if v not in outputs.values()}
    stacked = {inner: outer for outer, inner in outputs.items()}

    given = dict(zip(forward.arguments, first.inputs, strict=True))
    constants = {v: given[v] for v in forward.constants if v in read}
    inputs = {own: outer for own, outer in inputs.items() if own not in factors}
    inputs |= {v: given[v] for v in forward.inputs if v in read}
    inputs |= {v: stacked[v] for v in saved}
    linear = linear.reading(factors).replace(inputs=tuple(inputs))
    linear = linear.replace(ops=again + linear.ops, constants=(*constants, *linear.constants))
    forward = forward.replace(outputs=tuple(outputs.values()))
    operands = (*constants.values(), *second.inputs[:start], *inputs.values())
    last = first.outputs[: len(forward.states)]
    replaced = {
        first: first.with_params(loop=forward).replace(outputs=(*last, *outputs)),
        second: second.with_params(loop=linear).replace(inputs=operands),
    }
    return dataclasses.replace(both, ops=tuple(replaced.get(op, op) for op in both.ops))


def _transpose(cotangents: Any, *operands: Any, loop: Loop, choice: Choice) -> list[Any]:
    """Scans the transposed step in the other direction.

    JAX's own rule would move all work on the residuals to a scan of its own, and store it.
    """
    given = dict(zip(loop.arguments, operands, strict=True))
    unknown = [v for v in loop.arguments if ad.is_undefined_primal(given[v])]
    linear, count = loop.downstream(unknown), len(loop.states)
    pairs = zip(loop.states + loop.outputs, cotangents, strict=True)
    used = [v in linear and type(cotangent) is not ad.Zero for v, cotangent in pairs]
    own = loop.giving(used)
    kinds = own.constants, own.states, own.inputs
    constants, states, inputs = ([v for v in values if v in linear] for values in kinds)
    results = [new for s, new in zip(own.states, own.next_states, strict=True) if s in linear]
    known = {v: given[v] for v in own.arguments if v not in linear}
    if others := [state for state in own.states if state not in linear]:
        # The states that are not linear come from a forward loop, as further inputs.
        ahead = own.replace(outputs=tuple(others))
        ahead = ahead.giving([False] * len(own.states) + [True] * len(others))
        arrays = loop_p.bind(*(known[v] for v in ahead.arguments), loop=ahead, choice=choice)
        known.update(zip(others, arrays[len(ahead.states) :], strict=True))
    sequences, moving = [v for v in known if v not in own.constants], constants + states + inputs
    last = [ad.instantiate_zeros(cotangents[loop.states.index(s)]) for s in states]
    of_outputs = list(itertools.compress(cotangents[count:], used[count:]))
    arguments, structure = jax.tree.flatten((list(known.values()), last, of_outputs))

    def transposed(*arrays: Any) -> list[Any]:
        values, last, of_outputs = jax.tree.unflatten(structure, arrays)
        fixed = dict(zip(known, values, strict=True))

        def step(carry: Any, now: Any) -> tuple[Any, list[Any]]:
            def forward(*some: Any) -> list[Any]:
                current = dict(zip(sequences + moving, [*now[0], *some], strict=True))
                return graph.evaluate(own.ops, fixed | current, [*results, *own.outputs])

            pull = jax.linear_transpose(forward, *(v.aval for v in moving))
            found = iter(pull(carry[1] + now[1]))
            sums = [ad.add_jaxvals(total, next(found)) for total in carry[0]]
            return (sums, [next(found) for _ in states]), list(found)

        zeros = [ad.zeros_like_aval(v.aval.to_ct_aval()) for v in constants]
        backwards, now = own.replace(reverse=not own.reverse), [fixed[v] for v in sequences]
        return jax.tree.leaves(backwards.scan(step, (zeros, last), (now, of_outputs)))

    arrays = []
    if any(used):
        arrays = _with_our_loops(transposed, arguments, choice, loop.batch_major)(*arguments)
    found = dict(zip(moving, arrays, strict=True))
    return [found.get(v) if v in unknown else None for v in loop.arguments]


def _batch(axis: Any, operands: Any, dims: Any, *, loop: Loop, choice: Choice) -> Any:
    moved = loop.downstream(itertools.compress(loop.arguments, (d is not None for d in dims)))
    result_dims = [0 if v in moved else None for v in loop.states + loop.outputs]
    if not moved:
        return loop_p.bind(*operands, loop=loop, choice=choice), result_dims
    mapped = jax.vmap(loop.as_scan, tuple(dims), result_dims, axis.name, axis.size, axis.spmd_name)
    # JAX makes the mapped axis the first of each step.
    is_before_time = all(dim in (0, None) for dim in dims[len(dims) - len(loop.inputs) :])
    batch_major = loop.batch_major + 1 if is_before_time else 0
    return _with_our_loops(mapped, operands, choice, batch_major)(*operands), result_dims


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Removes from an equation the work for results that nothing uses.

    The arguments before the equation differ between JAX versions, so only the last is read.
    """
    equation = rest[-1]
    loop: Loop = equation.params["loop"]
    if not any(used):
        return [False] * len(equation.invars), None
    smaller = loop.giving(used)
    keeps = [v in smaller.arguments for v in loop.arguments]
    gives = [state in smaller.states for state in loop.states] + list(used[len(loop.states) :])
    if all(keeps + gives):
        return keeps, equation
    return keeps, equation.replace(
        invars=list(itertools.compress(equation.invars, keeps)),
        outvars=list(itertools.compress(equation.outvars, gives)),
        params=equation.params | {"loop": smaller},
    )


def _known_results(loop: Loop, is_unknown: Sequence[bool]) -> list[bool]:
    """Returns which results depend on no unknown operand.

    A user's derivative rule may scan values and their tangents together, and the values must then
    stay known.
    """
    reached = loop.downstream(itertools.compress(loop.arguments, is_unknown))
    return [v not in reached for v in loop.states + loop.outputs]


def _partial_eval(trace: Any, *tracers: Any, loop: Loop, choice: Choice) -> list[Any]:
    results = trace.default_process_primitive(loop_p, tracers, {"loop": loop, "choice": choice})
    is_known = _known_results(loop, [not tracer.is_known() for tracer in tracers])
    if not any(is_known) or all(tracer.is_known() for tracer in tracers):
        return results
    own, given = loop.giving(is_known), dict(zip(loop.arguments, tracers, strict=True))
    operands = [given[v].pval.get_known() for v in own.arguments]
    arrays = loop_p.bind(*operands, loop=own, choice=choice)
    return _with_some(results, list(itertools.compress(itertools.count(), is_known)), arrays)


def _partial_eval_in_checkpoint(policy: Any, is_unknown: Any, is_staged: Any, equation: Any) -> Any:
    """Returns the known equation, the staged one, the results' two flags, and the residuals."""
    is_known = _known_results(equation.params["loop"], is_unknown)
    unknown, types = [not flag for flag in is_known], (atom.aval for atom in equation.invars)
    if not any(is_unknown) and policy(loop_p, *types, **equation.params) in (True, Saveable):
        return equation, None, unknown, [False] * len(unknown), []
    atoms = zip(equation.invars, is_staged, strict=True)
    saved = [atom for atom, staged in atoms if not staged and isinstance(atom, Var)]
    return _drop_unused(is_known, equation)[1], equation, unknown, [True] * len(unknown), saved


def _lower(platform: str | None, context: Any, *operands: Any, loop: Loop, choice: Choice) -> Any:
    return choice.backend_for(platform, context).lower_loop(
        loop, choice, platform, context, *operands
    )


def _with_its_types(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a rule that runs with 64-bit types enabled if the loop has any."""

    def typed(*arguments: Any, loop: Loop, choice: Choice) -> Any:
        with with_types_of([*loop.arguments, *loop.varying]):
            return rule(*arguments, loop=loop, choice=choice)

    return typed


loop_p = new_primitive("jaxrnn_loop", lambda *_, loop, choice: loop.result_types)
ad.primitive_jvps[loop_p] = _with_its_types(_jvp)
ad.primitive_transposes[loop_p] = _with_its_types(_transpose)
batching.fancy_primitive_batchers[loop_p] = _with_its_types(_batch)
partial_eval.custom_partial_eval_rules[loop_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[loop_p] = _partial_eval_in_checkpoint
partial_eval.dce_rules[loop_p] = _drop_unused
lower_by_platform(loop_p, _with_its_types(_lower))
