"""A jaxpr as a list of operations on values, which can be cut and joined without tracing."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive, jaxprs_in_params

from jaxrnn._core.sources import users_line

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PLAIN_CALLS = {"jit", "closed_call", "eval_jaxpr"}
_CALLS_WITH_RULES = {"remat2", "custom_jvp_call", "custom_vjp_call"}
# With `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`, those three calls share one primitive,
# whose parameter is an object. An object of any other class may have a reverse rule of its own.
_HIGH_LEVEL_CALL = "call_hi_primitive"
_HIGH_LEVEL_NAMES = {"RematTraced": "remat2", "CustomJVPTraced": "custom_jvp_call"}
_PUBLIC_NAMES = {"remat2": "checkpoint", "while": "while_loop", "add_any": "add"}
_PUBLIC_NAMES |= {"custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}


class Value:
    """An operand or result of an operation. It equals only itself. A literal holds its array."""

    __slots__ = ("aval", "literal")

    def __init__(self, aval: Any, literal: Any = None) -> None:
        self.aval, self.literal = aval, literal

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


Environment: TypeAlias = dict[Value, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One equation of a jaxpr, with `Value`s in place of its variables."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    equation: JaxprEqn
    origin: JaxprEqn  # what the user wrote: this equation, or the call of JAX's that contains it

    @property
    def name(self) -> str:
        """The primitive's name, as it is under JAX's older defaults."""
        if self.primitive.name != _HIGH_LEVEL_CALL:
            return self.primitive.name
        return _HIGH_LEVEL_NAMES.get(type(self.params["_prim"]).__name__, "custom_vjp_call")

    @functools.cached_property
    def jaxprs(self) -> list[Any]:
        """The programs that the operation contains. A call has exactly one."""
        if self.primitive.name == _HIGH_LEVEL_CALL:
            expand = functools.partial(self.primitive.to_lojax, **self.params)
            with self.equation.ctx.manager:
                return [jax.make_jaxpr(expand)(*(value.aval for value in self.inputs))]
        if is_call(self):  # the closed jaxpr, with any constants
            return [self.params.get("call_jaxpr", self.params.get("jaxpr"))]
        return list(jaxprs_in_params(self.params))

    @property
    def inside(self) -> list["Op"]:
        """The operations of the programs that this one contains."""
        return [op for jaxpr in self.jaxprs for op in read(jaxpr).ops]

    def replace(self, **fields: Any) -> "Op":
        return dataclasses.replace(self, **fields)

    def reading(self, renamed: Mapping[Value, Value]) -> "Op":
        """Returns the operation with some of its inputs replaced."""
        return self.replace(inputs=tuple(renamed.get(v, v) for v in self.inputs))

    def with_params(self, **params: Any) -> "Op":
        return self.replace(params=self.params | params)

    def apply(self, *arrays: Any) -> Sequence[Any]:
        """Binds the primitive to arrays, under the source line and scopes that it had before."""
        source, params = self.equation.source_info, self.primitive.get_bind_params(self.params)
        names = source_info_util.current_name_stack() + source.name_stack
        place = source_info_util.user_context(source.traceback, name_stack=names)
        with place, self.equation.ctx.manager:
            results = self.primitive.bind(*arrays, **params)
        return results if self.primitive.multiple_results else [results]

    def __str__(self) -> str:
        """Names the operation as its author would, with the line."""
        primitive = self.name if self.origin is self.equation else self.origin.primitive.name
        name = str(self.origin.params.get("name", primitive)).lstrip("_")
        name = _PUBLIC_NAMES.get(name, name)
        what = "the inner recurrence" if name.startswith("jaxrnn") else f"`{name}`"
        return f"{what} at {users_line(self.origin.source_info.traceback)}"


@dataclasses.dataclass(frozen=True)
class Graph:
    """Operations in an order in which they can run. Calling the graph runs them."""

    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        return evaluate(self.ops, dict(zip(self.inputs, arrays, strict=True)), self.outputs)


def is_call(op: Op) -> bool:
    """Returns whether an operation only calls a program, perhaps with a derivative rule."""
    return op.name in _PLAIN_CALLS or op.name in _CALLS_WITH_RULES


def has_custom_vjp(op: Op) -> bool:
    """Returns whether an operation has a reverse-mode rule of the user's, at any depth."""
    return op.name == "custom_vjp_call" or any(map(has_custom_vjp, op.inside))


def read(jaxpr: Any, inputs: Sequence[Value] | None = None, call: JaxprEqn | None = None) -> Graph:
    """Reads an open or closed jaxpr. `call` becomes the origin of all its operations."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    inputs = [Value(var.aval) for var in jaxpr.invars] if inputs is None else inputs
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {var: Value(var.aval, c) for var, c in zip(jaxpr.constvars, consts, strict=True)}

    def values_of(atoms: Iterable[Any]) -> tuple[Value, ...]:
        return tuple(Value(a.aval, a.val) if isinstance(a, Literal) else values[a] for a in atoms)

    ops = []
    for eqn in jaxpr.eqns:
        outputs = tuple(Value(var.aval) for var in eqn.outvars)
        ops.append(Op(eqn.primitive, eqn.params, values_of(eqn.invars), outputs, eqn, call or eqn))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return Graph(tuple(ops), tuple(inputs), values_of(jaxpr.outvars))


def inlined(graph: Graph, with_rules: bool = False) -> Graph:
    """Replaces each `jit` call by its operations, at any depth. `with_rules` opens every call."""
    ops: list[Op] = []
    renamed: dict[Value, Value] = {}
    for op in graph.ops:
        op = op.reading(renamed) if renamed else op
        if not (is_call(op) if with_rules else op.name in _PLAIN_CALLS):
            ops.append(op)
            continue
        (jaxpr,) = op.jaxprs
        filename = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename or ""
        # JAX traces its own functions once, so their lines are those of some earlier caller.
        is_jaxs = filename.startswith(_JAX_FOLDER) or op.origin is not op.equation
        body = inlined(read(jaxpr, op.inputs, op.origin if is_jaxs else None), with_rules)
        ops += body.ops
        renamed.update(zip(op.outputs, body.outputs, strict=True))
    return Graph(tuple(ops), graph.inputs, tuple(renamed.get(v, v) for v in graph.outputs))


def traced(function: Callable[..., Sequence[Any]], inputs: Sequence[Value]) -> Graph:
    """Traces a function from arrays to a flat list of arrays."""
    return inlined(read(jax.make_jaxpr(function)(*(v.aval for v in inputs)), inputs))


def replayed(function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> Graph:
    """Traces a function now, and returns a graph that does the same, with its calls closed."""
    return read(jax.make_jaxpr(function)(*map(jax.typeof, arrays)))


def nominal(size: Any) -> int:
    """Returns a size for use in estimates. A symbolic size counts as 16."""
    return 16 if jax.export.is_symbolic_dim(size) else size


def elements(values: Iterable[Value]) -> int:
    """Returns how many elements the values have together, for use in estimates."""
    return sum(math.prod(map(nominal, value.shape)) for value in values)


def depth(product: Op) -> int:
    """Returns how many terms each sum of a `dot_general` has."""
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(nominal(product.inputs[0].shape[n]) for n in summed)


def free_sizes(product: Op) -> list[int]:
    """Returns how many rows and how many columns each matrix of a `dot_general`'s result has."""
    summed, batch = product.params["dimension_numbers"]
    return [
        math.prod(
            nominal(size)
            for n, size in enumerate(factor.shape)
            if n not in (*summed[side], *batch[side])
        )
        for side, factor in enumerate(product.inputs)
    ]


def multiply_adds(ops: Iterable[Op]) -> int:
    """Returns the work of the matrix products among some operations."""
    return sum(elements(op.outputs) * depth(op) for op in ops if op.name == "dot_general")


def scalar(value: Value) -> np.ndarray | None:
    """Returns the number in a literal, if it holds one and no device is needed to read it."""
    if value.literal is None or value.shape or isinstance(value.literal, jax.Array):
        return None
    return np.asarray(value.literal, value.dtype)


def number(value: Value, producers: Mapping[Value, Op]) -> float | None:
    """Returns the literal number that fills a value, through any broadcasts and casts."""
    op, found = producers.get(value), scalar(value)
    if op and op.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        inner = number(op.inputs[0], producers)
        found = None if inner is None else np.asarray(inner)
    if found is None or value.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):
        return float(found.astype(value.dtype))


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    """Returns the operation that computes each value."""
    return {value: op for op in ops for value in op.outputs}


def ancestors(ops: Sequence[Op], wanted: Iterable[Value], known: Any = ()) -> tuple[Op, ...]:
    """Returns the operations that lead from the `known` values to the `wanted` ones, in order."""
    needed, found = {v for v in wanted if v not in known}, []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            found.append(op)
            needed.update(v for v in op.inputs if v not in known)
    return tuple(reversed(found))


def descendants(ops: Iterable[Op], sources: Iterable[Value]) -> set[Value]:
    """Returns the sources, and every value that depends on one."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def evaluate(ops: Sequence[Op], known: Environment, wanted: Sequence[Value]) -> list[Any]:
    """Returns the arrays of the `wanted` values. It runs only the operations that they need."""
    arrays = dict(known)

    def array_of(value: Value) -> Any:
        return arrays[value] if value.literal is None else value.literal

    for op in ancestors(ops, wanted, known):
        arrays.update(zip(op.outputs, op.apply(*map(array_of, op.inputs)), strict=True))
    return [array_of(value) for value in wanted]
