"""How the general kernel computes with integers.

It holds each in a signed word as wide as its floats, so no integer is ever rounded. A narrower type
is computed in the whole word, and then wrapped to its own range.

Each function takes `do(code, *operands)`, which emits one elementwise instruction.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

TYPES = frozenset(map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32", "int64")))
_ZERO = 0.0  # it has the same bits as the integer


def constant(do: Any, number: int) -> Any:
    """Returns an integer that the kernel's floats can hold exactly."""
    return do("to_integer", float(number)) if number else do("copy", _ZERO)


def _instruction(code: str) -> Callable[..., Any]:
    return lambda do, *operands, **_: do(code, *operands)


def _less(do: Any, x: Any, y: Any) -> Any:
    return do("integer_lt", x, y)


def _larger(do: Any, x: Any, y: Any) -> Any:
    return do("select", _less(do, x, y), x, y)


def _smaller(do: Any, x: Any, y: Any) -> Any:
    return do("select", _less(do, y, x), x, y)


def _negated(do: Any, x: Any) -> Any:
    return do("integer_sub", _ZERO, x)


def _remainder(do: Any, x: Any, y: Any) -> Any:
    return do("integer_sub", x, do("integer_mul", do("integer_div", x, y), y))


# These results may lie outside the range of a narrow type.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _instruction(f"integer_{name}") for name in ("add", "sub", "mul", "div")},
    "neg": _negated,
    "abs": lambda do, x: _larger(do, x, _negated(do, x)),
    "square": lambda do, x: do("integer_mul", x, x),
    "not": lambda do, x: do("integer_xor", x, constant(do, -1)),
}
FORMULAS: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    **{name: _instruction(f"integer_{name}") for name in ("and", "xor", "lt", "eq")},
    "or": lambda do, x, y: do("integer_xor", do("integer_xor", x, y), do("integer_and", x, y)),
    "gt": lambda do, x, y: _less(do, y, x),
    "ge": lambda do, x, y: do("sub", 1.0, _less(do, x, y)),
    "le": lambda do, x, y: do("sub", 1.0, _less(do, y, x)),
    "ne": lambda do, x, y: do("sub", 1.0, do("integer_eq", x, y)),
    "max": _larger,
    "min": _smaller,
    "clamp": lambda do, low, x, high: _smaller(do, _larger(do, x, low), high),
    "sign": lambda do, x: do("to_integer", do("sign", do("from_integer", x))),
    "rem": _remainder,
    "select_n": _instruction("select"),
}


def wrapped(do: Any, x: Any, dtype: np.dtype, word: np.dtype) -> Any:
    """Returns the number in the range of `dtype` that has the same lowest bits as `x`."""
    if dtype.itemsize == word.itemsize:
        return x
    least, mask = int(np.iinfo(dtype).min), constant(do, (1 << 8 * dtype.itemsize) - 1)
    if least == 0:
        return do("integer_and", x, mask)
    offset = constant(do, least)
    return do("integer_add", do("integer_and", do("integer_sub", x, offset), mask), offset)


def converted(do: Any, x: Any, source: np.dtype, target: np.dtype, word: np.dtype) -> Any:
    """Casts to or from an integer type as XLA does. A float that results is still to be rounded."""
    if target.kind == "b":
        return FORMULAS["ne"](do, x, _ZERO)
    if target not in TYPES:
        return do("from_integer", x)
    if source in TYPES:
        return x if np.can_cast(source, target) else wrapped(do, x, target, word)
    if source.kind != "b" and target.itemsize < word.itemsize:
        x = do("min", do("max", x, float(np.iinfo(target).min)), float(np.iinfo(target).max))
    return do("to_integer", x)
