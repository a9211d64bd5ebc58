"""Finds the device that a call will run on, and the name of its platform."""

import functools
from collections.abc import Iterable
from typing import Any

import jax

# These are the names that lowerings use. A device itself says only "gpu", whoever made it.
GPU_PLATFORMS = ("cuda", "rocm")


def local_devices(platform: str | None) -> list[Any]:
    """Returns this process's devices on a platform, or none if JAX lacks the platform.

    Asking also makes JAX load its copies of the vendor's libraries, so that we open the same ones.
    """
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


@functools.cache
def platform_of(device: Any) -> str:
    """Returns the device's platform as a lowering names it: "cuda" or "rocm" for a GPU."""
    if device.platform == "gpu":
        for platform in GPU_PLATFORMS:
            if any(own.client is device.client for own in local_devices(platform)):
                return platform
    return device.platform


def device_of(arrays: Iterable[Any]) -> Any:
    """Returns the device that `jit` would use: that of a committed array, or the default."""
    for leaf in arrays:
        if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False):
            return next(iter(leaf.devices()))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _first_device(default) if isinstance(default, str | None) else default


@functools.cache
def _first_device(platform: str | None) -> Any:
    return jax.local_devices(backend=platform)[0]
