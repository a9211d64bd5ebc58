"""Emits the custom call to one of our kernels, from a JAX function that is being lowered."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxrnn._core.arrays import Arrays
from jaxrnn._core.mesh import sharding_attributes
from jaxrnn._ops.primitive import new_primitive


def custom_call(
    target: str, operands: Arrays, results: dict[str, Any], sharded: int | None, **attributes: Any
) -> list[jax.Array]:
    """Calls the handler `target` on named buffers, and returns its results in order.

    `results` holds the type of each result. The names reach the handler as the attributes
    `operands` and `results`. XLA may shard the first `sharded` axes, alike in all buffers; with
    None it may shard nothing.
    """
    names = {"operands": " ".join(operands), "results": " ".join(results)}
    return positional_call(
        target, operands.values(), results.values(), sharded, **names, **attributes
    )


def positional_call(
    target: str,
    operands: Iterable[Any],
    types: Iterable[Any],
    sharded: int | None,
    /,
    **attributes: Any,
) -> list[jax.Array]:
    """Calls the handler `target` on unnamed buffers, and returns results of these `types`.

    `sharded` is as in `custom_call`. An attribute that is a tuple becomes an array of integers.
    """
    return _call_p.bind(*operands, target=target, types=tuple(types), sharded=sharded, **attributes)


def _lower(
    context: Any, *buffers: Any, target: str, types: Any, sharded: int | None, **attributes: Any
) -> Any:
    attributes |= {k: np.array(v, np.int64) for k, v in attributes.items() if isinstance(v, tuple)}
    sharding = None if sharded is None else sharding_attributes(context, sharded)
    return jax.ffi.ffi_lowering(target, extra_attributes=sharding)(context, *buffers, **attributes)


# `jax.ffi.ffi_call` cannot give a call its sharding rule.
_call_p = new_primitive("jaxrnn_custom_call", lambda *_, types, **__: list(types))
mlir.register_lowering(_call_p, _lower)
