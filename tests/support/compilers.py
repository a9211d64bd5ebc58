"""The commands that compile C++ for the tests. This module needs only the standard library."""

import hashlib
import os
import shlex
from pathlib import Path

HERE = Path(__file__).parent
LIB = HERE.parents[1] / "lib"
COMPILER = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-Wall", "-Wextra"]
COMPILER += shlex.split(os.environ.get("CXXFLAGS", ""))


def emulator_script(library, sabotage="true", optimisation=()):
    """Returns the shell script with which the emulator's NVRTC compiles a kernel for the host.

    `library` holds the emulator. `sabotage` is a command that edits the kernels' source first.
    """
    # Compiled kernels are cached under a hash of this script, so it must change with the headers.
    headers = hashlib.sha256(
        b"".join((HERE / f"emulated_gpu/{n}.h").read_bytes() for n in ("machine", "device"))
    )
    options = "-shared -fPIC -Wno-unknown-pragmas -Werror -I ."
    options += f" -DEMULATOR_{headers.hexdigest()} kernel.cc -o kernel.so"
    compiler = ["env", "-u", "LD_PRELOAD", *COMPILER, *optimisation]
    return (
        f"{sabotage} && {shlex.join(map(str, [*compiler, *options.split(), '-I', HERE, library]))}"
    )
