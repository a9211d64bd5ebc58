"""Which device a call is for, and the name of its platform."""

import functools
from collections.abc import Iterable
from typing import Any

import jax

# As lowerings name them. A device itself says only "gpu", whoever made it.
GPU_PLATFORMS = ("cuda", "rocm")


def local_devices(platform: str | None) -> list[Any]:
    """Asking also makes JAX load its own copies of the vendor's libraries, which ours must be."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def platform_of(device: Any) -> str:
    if device.platform == "gpu":
        for platform in GPU_PLATFORMS:
            if any(own.client is device.client for own in local_devices(platform)):
                return platform
    return device.platform


def device_of(arrays: Iterable[Any]) -> Any:
    """Where `jit` would run a call: with its committed arrays, or else on the default device."""
    for leaf in arrays:
        if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False):
            return next(iter(leaf.devices()))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _first_device(default) if isinstance(default, str | None) else default


@functools.cache
def _first_device(platform: str | None) -> Any:
    return jax.local_devices(backend=platform)[0]
