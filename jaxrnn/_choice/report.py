"""Reports on the devices for `python -m jaxrnn`. The process that calls this opens them."""

import jax

from jaxrnn._backends import BACKENDS
from jaxrnn._choice.choose import misplaced
from jaxrnn._core import native
from jaxrnn._core.devices import local_devices, platform_of


def report() -> str:
    """Returns the devices, and whether each implementation can run on them."""
    devices = list(dict.fromkeys([*jax.devices(), *local_devices("cpu")]))
    platforms = list(map(platform_of, devices))
    lines = [f"devices: {', '.join(f'{device} ({device.device_kind})' for device in devices)}"]
    if native.module is not None:
        choices = ", ".join(native.module.cpu_instruction_sets())
        lines.append(f"CPU instruction set: {native.module.cpu_instruction_set()} (of {choices})")
        if "cuda" in platforms:
            lines.append(f"NVIDIA driver: for CUDA {native.module.cuda_driver_version()}")
    lines.append("implementations:")
    for name, backend in BACKENDS.items():
        absent = None if backend.platform in platforms else misplaced(backend, platforms[0])
        if reason := absent or backend.unavailable():
            status = f"unavailable: {reason}"
        elif backend.needs_trial:
            status = f"available, when named or after a trial ({backend.versions()})"
        else:
            status = "available"
        lines.append(f"  {name:<10} {status}")
    return "\n".join(lines)
