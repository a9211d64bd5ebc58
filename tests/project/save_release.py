"""Adds what this code exports and checkpoints to `tests/saved`, for later releases to open.

Run it as `make saved RELEASE=1.2.3`. It writes what that release's folder lacks, and leaves every
file that exists as it is.
"""

import argparse

import jax
import test_released_checkpoints
import test_saved_calls
import test_saving
from saved_files import SAVED, write_new


def is_missing(path):
    print("keeping" if path.exists() else "writing", path.relative_to(SAVED), flush=True)
    return not path.exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", help="the name of the folder in tests/saved")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=test_saved_calls.PROGRAMS,
        metavar="PROGRAM",
        help="write only these of test_saved_calls.PROGRAMS, and no checkpoint",
    )
    options = parser.parse_args()
    folder = SAVED / options.release
    jax.config.update("jax_traceback_in_locations_limit", 0)  # keeps file paths out of a program

    for name in options.only or test_saved_calls.PROGRAMS:
        if is_missing(path := folder / "calls" / f"{name}.jaxexport"):
            write_new(path, test_saved_calls.export(name).serialize())
    if options.only:
        return
    if is_missing(folder / "networks.pickle"):
        test_saving.write(folder)
    if is_missing(folder / "checkpoints"):
        test_released_checkpoints.write(folder / "checkpoints")


if __name__ == "__main__":
    main()
