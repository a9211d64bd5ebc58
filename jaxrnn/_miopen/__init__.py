"""MIOpen as an implementation."""

from jaxrnn import _native, _stack
from jaxrnn._arguments import Call
from jaxrnn._execute import Solver


def solver(call: Call) -> Solver:
    return _stack.solve


def declines(call: Call) -> str | None:
    return None


def fault() -> str | None:
    return _native.miopen_fault()
