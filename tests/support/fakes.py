"""Builds the shipped handlers together with the fakes, and lets JAX run them on the CPU."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pytest
from compilers import COMPILER, HERE, LIB

from jaxrnn._backends import BACKENDS
from jaxrnn._core import native

INCLUDES = ["-I", str(LIB), "-isystem", jax.ffi.include_dir()]
VENDORS = {name: backend for name, backend in BACKENDS.items() if backend.is_vendor}
# How the ledger names types.
FLOAT, DOUBLE, HALF, BFLOAT16 = 0, 1, 2, 9
# XLA raises either, depending on the error's code and on whether the call ran asynchronously.
ERRORS = jax.errors.JaxRuntimeError, ValueError
# Narrows the `vendor` fixture.
on_cudnn = pytest.mark.parametrize("vendor", ["cudnn", "cudnn-gpu"], indirect=True)


def compile_source(source, *options):
    command = [*COMPILER, *INCLUDES, "-x", "c++", "-", *map(str, options)]
    # A sanitizer that is preloaded for the tests has no business in the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(command, input=source, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr


def _unit(sources):
    return "".join(f'#include "{path}"\n' for path in sources)


def build(cache):
    """The path of the fakes, compiled only if a source, a flag or jaxlib has changed."""
    folders = [LIB / name for name in ("ffi", "vendor", "cuda")]
    folders += [HERE / "fake_libraries", HERE / "emulated_gpu"]
    files = [
        path
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".h", ".cc")
    ]
    files += [LIB / "cell.h", *sorted(LIB.glob("runtime/*.h")), Path(__file__)]
    files.append(LIB / "runtime/device_scratch.cc")
    digest = hashlib.sha256(repr((COMPILER, jax.__version__)).encode())
    for path in files:
        digest.update(path.read_bytes())
    library = cache / f"fake-{digest.hexdigest()[:16]}.so"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other pytest workers
        if not library.exists():
            kernels = LIB / "cell.h", *sorted((LIB / "cuda/kernels").iterdir())
            embed = sys.executable, LIB / "cuda/embed.py", cache / "cuda_kernel_text.inc", *kernels
            subprocess.run(embed, check=True)
            # Only the emulator needs optimising, and one unit parses XLA's headers once.
            emulator = [HERE / "emulated_gpu/machine.cc", HERE / "emulated_gpu/numbers.cc"]
            rest = [path for path in files if path.suffix == ".cc" and path not in emulator]
            options = "-fPIC", "-fvisibility=hidden", "-pthread", "-I", cache, "-I", HERE
            compile_source(_unit(emulator), *options, "-O2", "-c", "-o", cache / "emulator.o")
            partial = library.with_suffix(".partial")
            outputs = "-shared", "-x", "none", cache / "emulator.o", "-o", partial, "-ldl"
            compile_source(_unit([HERE / "fake_libraries/loader.h", *rest]), *options, *outputs)
            partial.rename(library)
    return library


class Fake:
    """All the libraries. Indexing reads and writes their counts and their settings."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.fake_get.restype = ctypes.c_longlong
        self.library.fake_fault.restype = ctypes.c_char_p
        self.library.fake_versions.restype = ctypes.c_char_p
        self.library.fake_handler.restype = ctypes.c_void_p
        self.devices = 0

    def __getitem__(self, name):
        return self.library.fake_get(name.encode())

    def __setitem__(self, name, value):
        self.library.fake_set(name.encode(), ctypes.c_longlong(value))

    def fault(self, vendor):
        return self.library.fake_fault(vendor.encode()).decode()

    def versions(self, vendor):
        return self.library.fake_versions(vendor.encode()).decode()

    def reset(self):
        """Clears the ledger and moves to a new device, of which the handlers know nothing yet."""
        self.library.fake_reset()
        self.devices += 1
        self["device"] = self.devices

    def counting(self, function, *names):
        """The results of a second call, after any trial of algorithms, and how the counts grew."""
        jax.block_until_ready(function())
        before = [self[name] for name in names]
        results = jax.block_until_ready(function())
        return results, [self[name] - count for name, count in zip(names, before, strict=True)]

    def register(self, target, under=None):
        handler = jax.ffi.pycapsule(self.library.fake_handler(target.encode()))
        jax.ffi.register_ffi_target(under or target, handler, platform="cpu")


class Vendor(NamedTuple):
    """Where a test's calls go: to the fake, or to a GPU if `fake` is None."""

    name: str
    fake: Any

    @property
    def library(self):
        return VENDORS[self.name]

    def target(self, direction):
        return f"jaxrnn_{self.name}_{direction}_v1"

    def assert_ledger(self, expected):
        """A GPU keeps no ledger."""
        if self.fake is not None:
            assert {name: self.fake[name] for name in expected} == expected


@contextlib.contextmanager
def reaching(request):
    """The vendor that a fixture's parameter names: "cudnn" is a fake, and "cudnn-gpu" real."""
    name, _, on_gpu = request.param.partition("-")
    if not on_gpu:
        yield Vendor(name, request.getfixturevalue("fake"))
        return
    vendor = Vendor(name, None)
    try:
        device = jax.devices(vendor.library.platform)[0]
    except RuntimeError:
        pytest.skip(f"no {vendor.library.platform} GPU")
    # The tolerances are for true float32.
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        yield vendor


def targets():
    prefixes = tuple(f"jaxrnn_{name}_" for name in (*VENDORS, "cuda"))
    return [target for target in native.TARGETS if target.startswith(prefixes)]
