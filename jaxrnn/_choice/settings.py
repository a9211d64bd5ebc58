"""The settings that bear on the choice of back end, apart from a call's own `implementation`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxrnn._backends import BACKENDS

# All of these are part of `jit`'s cache key. Inside `default_implementation`, `_default` holds a
# one-tuple, which tells a name of None from no setting.
_default = jax.make_user_context(None)
exporting = jax.make_user_context(False)  # True inside `jaxrnn.export`
is_fusing = jax.make_user_context(False)  # True inside `jaxrnn.fusing`
notes = jax.make_user_context(None)  # while `explain` traces, where it collects the choices


@contextlib.contextmanager
def default_implementation(name: str | None) -> Iterator[None]:
    """Inside this context `implementation=None` means `name`, in layers and drop-ins too.

    It is part of `jit`'s key, so a compiled function is traced again. `JAXRNN_IMPLEMENTATION` sets
    the same for a whole process. A cell or an activation ignores a name that it does not take.

    Args:
        name: `"reference"`, `"cpu"`, `"cuda"`, `"cudnn"` or `"miopen"`; or None for the fastest.

    Example:
        >>> with jaxrnn.default_implementation("reference"):
        ...     y, state = lstm(x)
    """
    with _default((_checked("name", name, list(BACKENDS)),)):
        yield


def requested_name(implementation: Any, operation: str) -> str | None:
    """Returns the name of the back end that a call asks for, or None for the fastest.

    The call's own `implementation` comes first, then `default_implementation`, and then
    `JAXRNN_IMPLEMENTATION`. A default that does not offer the operation is ignored.
    """
    name = implementation
    if name is None:
        (name,) = _default.value or (os.environ.get("JAXRNN_IMPLEMENTATION") or None,)
    if name is None:
        return None
    offered = [own for own, backend in BACKENDS.items() if operation in backend.operations]
    if implementation is not None:
        return _checked("implementation", name, offered)
    return name if _checked("JAXRNN_IMPLEMENTATION", name, list(BACKENDS)) in offered else None


def _checked(argument: str, name: Any, known: list[str]) -> str | None:
    if name is not None and (not isinstance(name, str) or name not in known):
        listed = ", ".join(map(repr, known))
        raise ValueError(f"{argument} must be None or one of {listed}, got {name!r}")
    return name
