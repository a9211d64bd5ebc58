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
from jaxrnn._choice import tune
from jaxrnn._choice.report import report


def main(argv: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser("python -m jaxrnn", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    tuning = commands.add_parser("tune", help="check and time the implementations ahead of time")
    tune.add_arguments(tuning)
    given = parser.parse_args(argv)
    cases = tune.cases_of(tuning, given) if given.command else []
    print(
        f"jaxrnn {jaxrnn.__version__}, jax {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"numpy {np.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    if cases:
        return 0 if tune.tune(cases, given.devices) else 1
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # others may need the room
    print(report())
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
