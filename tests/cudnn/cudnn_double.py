"""Builds the shipped handlers together with the test double, and lets JAX run them on the CPU."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import jax
from jax.interpreters import mlir

from jaxrnn._vendor import lowering

HERE = Path(__file__).parent
LIB = HERE.parents[1] / "lib"
COMPILER = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-Wall", "-Wextra"]
INCLUDES = ["-I", str(LIB), "-isystem", jax.ffi.include_dir()]
FORWARD, BACKWARD = "jaxrnn_cudnn_forward_v1", "jaxrnn_cudnn_backward_v1"
# cuDNN's own numbers.
STANDARD, PERSIST_STATIC, SMALL_H = 0, 1, 3
FLOAT, DOUBLE, HALF, BFLOAT16 = 0, 1, 2, 9
DEFAULT_MATH, TENSOR_OP_MATH, FMA_MATH = 0, 1, 3


def compile_source(source, *options):
    command = [*COMPILER, *INCLUDES, "-x", "c++", "-", *map(str, options)]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def build(cache):
    """The path of the double, compiled only if a source, the compiler or jaxlib has changed."""
    folders = LIB / "cudnn", LIB / "vendor", HERE / "double"
    files = [path for folder in folders for path in sorted(folder.iterdir())]
    files += [LIB / "registration.h", Path(__file__)]
    digest = hashlib.sha256(repr((COMPILER, jax.__version__)).encode())
    for path in files:
        digest.update(path.read_bytes())
    library = cache / f"double-{digest.hexdigest()[:16]}.so"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other pytest workers
        if not library.exists():
            # One translation unit parses XLA's headers once.
            sources = [HERE / "double/loader.h", *(path for path in files if path.suffix == ".cc")]
            unit = "".join(f'#include "{path}"\n' for path in sources)
            partial = library.with_suffix(".partial")
            options = "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"
            compile_source(unit, *options, "-o", partial, "-ldl")
            partial.rename(library)
    return library


class Double:
    """Indexing reads and writes the double's ledger: its counts, and the settings that steer it."""

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.fake_get.restype = ctypes.c_longlong
        self.library.fake_fault.restype = ctypes.c_char_p
        self.library.fake_handler.restype = ctypes.c_void_p
        self.devices = 0

    def __getitem__(self, name):
        return self.library.fake_get(name.encode())

    def __setitem__(self, name, value):
        self.library.fake_set(name.encode(), ctypes.c_longlong(value))

    def fault(self):
        return self.library.fake_fault().decode()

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

    def register(self):
        for target in (FORWARD, BACKWARD):
            handler = self.library.fake_handler(target.encode())
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")


@contextlib.contextmanager
def cpu_posing_as_cuda():
    def lower_as(platform):
        for primitive, body in lowering.BODIES.items():
            rule = functools.partial(lowering.lower, body, platform)
            mlir.register_lowering(primitive, rule, platform="cpu")

    lower_as("cuda")
    try:
        yield
    finally:
        lower_as(None)
        jax.clear_caches()  # or a later test could reuse a program that it should be refused
