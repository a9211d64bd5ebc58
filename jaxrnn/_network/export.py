"""Defines `jaxrnn.export`, which is `jax.export.export` with our custom calls allowed."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrnn._choice import settings
from jaxrnn._core import native


def export(jitted: Any, **options: Any) -> Callable[..., jax.export.Exported]:
    """Exports a function as `jax.export.export` does, but keeps our kernels in the program.

    Plain `jax.export.export` gives pure JAX, since it refuses custom calls that it cannot vouch
    for. Ours have versioned names and keep their meaning in every later release, so this result
    runs in any process that has imported `jaxrnn`. It holds GPU kernels only if they were named:
    no trial speaks for the GPU that will run it. Serialising it needs the `export` extra.

    Args:
        jitted: The result of `jax.jit`.
        **options: As for `jax.export.export`.

    Example:
        >>> b, t = jax.export.symbolic_shape("b, t")
        >>> exported = jaxrnn.export(jax.jit(lstm))(jax.ShapeDtypeStruct((b, t, 12), "float32"))
        >>> y, state = jax.export.deserialize(exported.serialize()).call(x)
    """
    allowed = map(jax.export.DisabledSafetyCheck.custom_call, native.TARGETS)
    options["disabled_checks"] = (*options.get("disabled_checks", ()), *allowed)
    plain = jax.export.export(jitted, **options)

    def with_our_calls(*args: Any, **kwargs: Any) -> jax.export.Exported:
        with settings.exporting(True):
            return plain(*args, **kwargs)

    return with_our_calls
