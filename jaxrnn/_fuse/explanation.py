"""`explain`: what each recurrence in a function runs on, read from the function's jaxpr."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import Partial

from jaxrnn._backends import BACKENDS
from jaxrnn._backends.cpu import why_no_kernel
from jaxrnn._choice import settings
from jaxrnn._choice.choose import Explanation
from jaxrnn._core.sources import users_line
from jaxrnn._fuse import fusion
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.graph import Op
from jaxrnn._ops.loop.normalising import single_step
from jaxrnn._ops.loop.primitive import loop_p
from jaxrnn._ops.sweep.primitive import sweep_p

_JAXS_TREE = inspect.unwrap(jax.lax.associative_scan).__code__
_UNFUSED = {
    "scan": "it is not inside `jaxrnn.fuse` or `jaxrnn.fusing()`",
    "while": "it is a `while_loop`, whose number of steps is unknown. Write it with `lax.scan`",
    "associative_scan": "it is an `associative_scan`, which JAX expands to a tree of operations."
    " On a CPU, `jaxrnn.associative_scan` makes it one loop where that is faster",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One recurrence.

    Attributes:
        implementation: A network's, or `"loop"` for the general kernel, or `"scan"` for XLA's loop.
        reason: Why it runs there, and what stood in the way of anything faster.
        source: The file and line in the user's own code.
    """

    implementation: str
    reason: str
    source: str

    def __repr__(self) -> str:
        return f"{self.source}: {self.implementation}, since {self.reason}"


class Entries(list[Entry]):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "no recurrence"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Entry]:
    """Says what each recurrence in a call would run on, and why. It traces, and runs nothing.

    The function must be traceable. NNX arguments and Keras variables stay as they were.

    Returns:
        An entry for each network call, layer, drop-in, fused scan and loop left alone, in order.
        Each has `implementation`, `reason` and `source`, and prints as one line.

    Example:
        >>> (entry,) = jaxrnn.explain(jax.jit(lambda x: lstm(x)[0]), x)
        >>> where, why = entry.implementation, entry.reason
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")

    def call() -> None:
        own, own_args, own_kwargs = _with_nnx_copies((function, args, kwargs))
        own(*own_args, **own_kwargs)

    scope = getattr(sys.modules.get("keras"), "StatelessScope", contextlib.nullcontext)
    with scope(), settings.notes(notes := Notes()):
        notes.program = graph.read(jax.make_jaxpr(call)()).ops
    return Entries(notes.entries(notes.program, is_fused=False, is_derived=False))


def _with_nnx_copies(call: Any) -> Any:
    """An NNX object may change, as its counter of keys does, but only in the trace that made it."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return call

    def is_mutable(leaf: Any) -> bool:
        return isinstance(leaf, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten((_as_pytree(call[0]), *call[1:]), is_mutable)
    if not (mutable := list(filter(is_mutable, leaves))):
        return call
    copies = iter(nnx.clone(mutable))
    return jax.tree.unflatten(structure, [next(copies) if is_mutable(x) else x for x in leaves])


def _as_pytree(function: Any) -> Any:
    """Returns the same function, with the objects that it is bound to as leaves."""
    if inspect.ismethod(function):
        return Partial(function.__func__, function.__self__)
    if type(function) is functools.partial:
        arguments = _as_pytree(function.func), *function.args
        return Partial(operator.call, *arguments, **function.keywords)
    if inspect.isfunction(function) and function in fusion.wrappers:
        return Partial(fusion.fuse(operator.call), _as_pytree(vars(function)["__wrapped__"]))
    return function


class Notes:
    """The decisions of a trace: a network's `Explanation`, or a caught scan's `Route` and step.

    Each one's number is a named scope, and so follows its equation through every transform.
    """

    def __init__(self) -> None:
        self._decisions: list[Any] = []
        self._listed: set[int] = set()
        self.program: Sequence[Op] = ()

    def marking(self, decision: Any) -> Any:
        self._decisions.append((decision, users_line()))
        return jax.named_scope(f"jaxrnn_note_{len(self._decisions) - 1}")

    def entries(self, ops: Sequence[Op], is_fused: bool, is_derived: bool) -> Iterator[Entry]:
        """The flags tell whether `ops` lie within a fused scan, and within a backward pass."""
        last = None
        for op in ops:
            source, number = op.equation.source_info, next(_numbers_on(op), None)
            derived = is_derived or "transpose(" in str(source.name_stack)
            codes: Any = source.traceback.raw_frames()[0] if source.traceback else ()
            is_tree = _JAXS_TREE in codes
            name = "associative_scan" if is_tree else op.name
            # One call may be several equations in a row, and its derivative has no entry.
            is_repeat, last = last == (call := name if is_tree else number), call
            if number is None:
                if name in _UNFUSED and not derived and not (is_tree and is_repeat):
                    yield Entry("scan", _UNFUSED[name], users_line(source.traceback))
                yield from self.entries(() if is_tree else op.inside, is_fused, derived)
            elif not is_repeat and not (derived and number in self._listed):
                self._listed.add(number)
                yield from self._of_decision(number, op, is_fused)

    def _of_decision(self, number: int, op: Op, is_fused: bool) -> Iterator[Entry]:
        decision, line = self._decisions[number]
        marked = [each for each in _at_any_depth(self.program) if number in _numbers_on(each)]
        ops = list(_at_any_depth(marked or [op]))  # with its derivatives
        if isinstance(decision, Explanation):
            if not (is_fused and any(single_step(each, decision.implementation) for each in ops)):
                yield Entry(*_of_network(decision, ops, "it is a network"), line)
            return
        (kind, reason, run, *_), step = decision
        if kind == "network":
            inner = (self._decisions[n][0] for each in ops for n in _numbers_on(each))
            chosen = next(each for each in inner if isinstance(each, Explanation))
            kind, reason = _of_network(chosen, [], reason)
        elif kind == "loop":
            kind, reason = _as_lowered(ops, "loop", "scan", reason)
        yield Entry(kind, reason, line)
        yield from self.entries(graph.read(step).ops if step else (), run is not None, False)


def _numbers_on(op: Op) -> Iterator[int]:
    return map(int, re.findall(r"jaxrnn_note_(\d+)", str(op.equation.source_info.name_stack)))


def _at_any_depth(ops: Iterable[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        yield from _at_any_depth(op.inside)


def _of_network(chosen: Explanation, ops: list[Op], reason: str) -> tuple[str, str]:
    """Only the back ends that are made for this platform are worth a word."""
    for name, why in chosen.passed_over.items():
        reason += f"; not {name}: {why}" if BACKENDS[name].platform == chosen.platform else ""
    name = chosen.implementation
    return _as_lowered(ops, "cpu", "reference", reason) if name == "cpu" else (name, reason)


def _as_lowered(ops: list[Op], kernel: str, plain: str, reason: str) -> tuple[str, str]:
    """A `vmap` or a derivative changes a loop, and the CPU's lowering then decides again."""
    obstacles = [why_no_kernel(op) for op in ops if op.primitive in (loop_p, sweep_p)]
    if not (obstacle := next(filter(None, obstacles), None)):
        return kernel, reason
    if all(obstacles):
        return plain, obstacle
    return kernel, f"{reason}. Part of its derivative is left to XLA: {obstacle}"
