"""`fusing`, `fuse` and `scan`: catch each scan as `lax.scan` binds it, and run it a faster way."""

import contextlib
import functools
import inspect
import logging
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core.primitives import scan_p

from jaxrnn._choice import settings
from jaxrnn._core.arguments import check_flag
from jaxrnn._core.errors import UnsupportedError
from jaxrnn._core.mesh import as_type
from jaxrnn._core.sources import users_line
from jaxrnn._fuse import mapping
from jaxrnn._fuse.fingerprint import token
from jaxrnn._fuse.recognition.relu import is_relu
from jaxrnn._fuse.routes import Route, route
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Loop, reason_for

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_LAX_SCAN = inspect.unwrap(lax.scan).__code__
_logger = logging.getLogger("jaxrnn")
# JAX keeps the jaxpr of a step that it has traced, and compiles once for each. So must we.
_routes: weakref.WeakKeyDictionary[Any, dict[Any, Route]] = weakref.WeakKeyDictionary()
wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # from `fuse`, for `explain` to look into


@contextlib.contextmanager
def fusing(enabled: bool = True) -> Iterator[None]:
    """Makes each `lax.scan` that is traced inside this context faster, whichever library wrote it.

    A standard LSTM, GRU or simple RNN runs as a network, and another cell on the general kernel.
    A scan that would gain nothing stays as it was. Results agree to rounding, under every
    transform. Each decision is one line on the `"jaxrnn"` logger, at level INFO.

    The setting belongs to the thread. It is part of `jit`'s key, so a compiled function is traced
    again. Use it around a library's own training loop, and `fuse` for a function of yours.

    Args:
        enabled: False turns fusing off, also inside another `fusing()`.

    Example:
        >>> u = jnp.eye(12, dtype=x.dtype)
        >>> with jaxrnn.fusing():
        ...     last, ys = jax.lax.scan(lambda h, x: (jnp.sin(h @ u + x),) * 2, x[0], x)
    """
    _install()
    with settings.is_fusing(check_flag("enabled", enabled)):
        yield


def fuse(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Returns a function that calls `function` once, inside `fusing()`.

    Its arguments, results and side effects are the function's own. It may go inside or outside
    `jit`, `grad` and any other transform. `explain` tells what each scan runs on, and why.

    Example:
        >>> def loss(u, xs):
        ...     return jax.lax.scan(lambda h, x: (jnp.sin(h @ u + x),) * 2, xs[0], xs)[1].sum()
        >>> train_step = jaxrnn.fuse(jax.jit(jax.grad(loss)))
        >>> gradient = train_step(jnp.eye(12, dtype=x.dtype), x)
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")

    @functools.wraps(function, updated=["__dict__"] * inspect.isfunction(function))
    def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with fusing():
            return function(*args, **kwargs)

    wrappers.add(fused)
    return fused


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, with the same arguments and results, inside `fusing()`.

    Example:
        >>> u, xs = jnp.eye(12, dtype=x.dtype), x.swapaxes(0, 1)
        >>> last, ys = jaxrnn.scan(lambda h, x: (jnp.sin(h @ u + x),) * 2, xs[0], xs)
    """
    with fusing():
        return lax.scan(f, init, xs, length, reverse, unroll, _split_transpose)


@functools.cache
def _install() -> None:
    """Wraps the `bind` of JAX's scan primitive, once. Outside `fusing()` the wrapper is inert."""
    plain_bind = scan_p.bind

    def bind(*operands: Any, **params: Any) -> Any:
        if not (settings.is_fusing.value and _is_as_written(sys._getframe(1))):
            return plain_bind(*operands, **params)
        with announcing(chosen := route_for(operands, params), params["jaxpr"]):
            return chosen.run(*operands) if chosen.run else plain_bind(*operands, **params)

    scan_p.bind = bind  # type: ignore[method-assign]


def announcing(chosen: Route, step: Any = None) -> contextlib.AbstractContextManager[Any]:
    """Logs a decision, and returns the scope by which `explain` finds its equations."""
    if _logger.isEnabledFor(logging.INFO):
        _logger.info("%s: %s, since %s", users_line(), chosen.kind, chosen.reason)
    notes = settings.notes.value
    return contextlib.nullcontext() if notes is None else notes.marking((chosen, step))


def _is_as_written(caller: Any) -> bool:
    """Returns whether a scan is being bound by a call of `lax.scan` in the user's program.

    JAX's rules bind each derivative or `vmap` of a scan that has been decided on already. Lowerings
    and our own rules call `lax.scan` too, and ours would never end if those were caught.
    """
    if caller.f_code is not _LAX_SCAN:
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
    outer = next((m for m in modules if not m.startswith("jax.") or m.endswith(".mlir")), "")
    return not outer.startswith(("jax.", "jaxrnn._ops.", "jaxrnn._backends.", "jaxrnn._choice."))


def route_for(operands: Sequence[Any], params: dict[str, Any], batch_major: int = 0) -> Route:
    """Returns what is to run a scan with these operands and parameters."""
    copies = tuple(map(mapping.copies_of, operands))
    key = copies, batch_major, *(item for item in params.items() if item[0] != "jaxpr")
    own = _routes.setdefault(params["jaxpr"], {})
    if key not in own:
        try:
            loop = Loop.of_scan(params, batch_major)
            # A reason names lines, so `explain` takes none from another step that is alike.
            alike = own if settings.notes.value else _routes.setdefault(token(params["jaxpr"]), {})
            if key not in alike:
                alike[key] = _traced(loop, route(loop, mapping.of(loop, copies)), operands)
            own[key] = alike[key]
        except UnsupportedError:  # from a back end that the user has named
            raise
        except Exception as error:
            own[key] = Route("scan", reason_for(error))
    return own[key]


def _traced(loop: Loop, chosen: Route, operands: Sequence[Any]) -> Route:
    """Traces the route by itself first, so that a failure leaves nothing in the user's trace."""

    def fused_scan(*arrays: Any) -> list[Any]:
        return [as_type(*pair) for pair in zip(chosen.run(*arrays), loop.result_types, strict=True)]

    # A user's derivative rule may close over a tracer, which could not enter a `jit` of ours.
    has_rule = any(graph.is_call(op) and not is_relu(op) for op in loop.ops)
    function = fused_scan if has_rule else jax.jit(fused_scan)
    traced = graph.replayed(function, operands)
    return chosen._replace(run=traced if has_rule else function)
