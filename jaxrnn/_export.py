"""`jax.export`, with this package's custom calls allowed."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrnn import _native


def export(jitted: Any, **options: Any) -> Callable[..., jax.export.Exported]:
    """`jax.export.export` for a function that calls a network.

    JAX refuses custom calls that it cannot vouch for. Ours have versioned names and keep their
    meaning in every later release, so the result runs in any process that has imported `jaxrnn`.
    Serialising it needs the `export` extra.

    Args:
        jitted: The result of `jax.jit`.
        **options: As for `jax.export.export`.

    Example:
        >>> b, t = jax.export.symbolic_shape("b, t")
        >>> exported = jaxrnn.export(jax.jit(lstm))(jax.ShapeDtypeStruct((b, t, 12), "float32"))
        >>> y, state = jax.export.deserialize(exported.serialize()).call(x)
    """
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, _native.TARGETS)
    options["disabled_checks"] = (*options.get("disabled_checks", ()), *allowed)
    return jax.export.export(jitted, **options)
