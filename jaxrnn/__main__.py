"""Prints versions, devices and which implementations can run here."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence

import jax
import jaxlib
import numpy as np

import jaxrnn
from jaxrnn._backends import BACKENDS
from jaxrnn._choice import tune
from jaxrnn._choice.choose import misplaced
from jaxrnn._core import native
from jaxrnn._core.devices import local_devices, platform_of


def report() -> None:
    print(
        f"jaxrnn {jaxrnn.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"numpy {np.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    devices = list(dict.fromkeys([*jax.devices(), *local_devices("cpu")]))
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in devices))
    if native.module is not None:
        choices = ", ".join(native.module.cpu_instruction_sets())
        print(f"CPU instruction set: {native.module.cpu_instruction_set()} (of {choices})")
    print("implementations:")
    platforms = list(map(platform_of, devices))
    for name, backend in BACKENDS.items():
        absent = None if backend.platform in platforms else misplaced(backend, platforms[0])
        if reason := absent or backend.unavailable():
            print(f"  {name:<10} unavailable: {reason}")
        elif backend.needs_trial:
            print(f"  {name:<10} available, when named or after a trial ({backend.versions()})")
        else:
            print(f"  {name:<10} available")


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m jaxrnn", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    tuning = commands.add_parser("tune", help="check and time the implementations ahead of time")
    tune.add_arguments(tuning)
    given = parser.parse_args(argv)
    cases = tune.cases_of(tuning, given) if given.command else []
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the trials need the room
    report()
    return 0 if tune.tune(cases) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
