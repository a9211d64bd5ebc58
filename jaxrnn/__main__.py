"""`python -m jaxrnn`: versions, devices and which implementations can run here."""

import platform

import jax
import jaxlib
import numpy as np

import jaxrnn
from jaxrnn import _choice, _native


def main() -> None:
    print(
        f"jaxrnn {jaxrnn.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"numpy {np.__version__}, Python {platform.python_version()}"
    )
    devices = list(dict.fromkeys([*jax.devices(), *jax.devices("cpu")]))
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in devices))
    if _native.module is not None:
        choices = ", ".join(_native.module.cpu_instruction_sets())
        print(f"CPU instruction set: {_native.module.cpu_instruction_set()} (of {choices})")
    print("implementations:")
    platforms = list(dict.fromkeys(map(_choice.platform_name, devices)))
    for name, implementation in _choice.IMPLEMENTATIONS.items():
        nearest = implementation.platform if implementation.platform in platforms else platforms[0]
        if obstacle := _choice.obstacle(implementation, nearest):
            status = f"unavailable: {obstacle}"
        else:
            status = "available when named" if implementation.only_when_named else "available"
        print(f"  {name:<10} {status}")


if __name__ == "__main__":
    main()
