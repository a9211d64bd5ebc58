"""Installs JAX's CUDA plugin and builds the stand-in's libraries, under `out/stand_in`."""

import fcntl
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from compilers import COMPILER, HERE, LIB

HOME = LIB.parent / "out/stand_in"
OWN = Path(__file__).parent
# The real assembler and NVRTC, and the library of mathematics that XLA links into its kernels.
_TOOLS = "nvidia-cuda-nvcc==13.0.88", "nvidia-cuda-nvrtc==13.0.88", "nvidia-nvvm==13.0.88"
_HEADERS = "nvidia-cuda-runtime==13.0.96"
_SOURCES = [
    *sorted(OWN.glob("libraries/*.cc")),
    *(HERE / f"emulated_gpu/{name}.cc" for name in ("machine", "numbers", "nvrtc")),
    *(HERE / f"fake_libraries/{name}.cc" for name in ("cudnn", "cudnn_activation", "ledger")),
]
# Each of these is an empty library that depends on the one with all the code.
_SONAMES = [
    *("libcuda.so.1", "libcudart.so.13", "libnvidia-ml.so.1", "libnvrtc.so.13"),
    *("libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9", "libnccl.so.2"),
]


class Folders(NamedTuple):
    plugin: Path  # for Python's path
    toolkit: Path  # NVIDIA's real one
    built: Path  # named after a hash of its sources, as it also holds what they have compiled

    @property
    def library(self):
        return self.built / "libstand_in.so"


def build():
    """Does only what is missing for this Python's jaxlib, and returns where everything is."""
    jaxlib = importlib.metadata.version("jaxlib")
    folders = Folders(
        HOME / f"plugin-{jaxlib}-{sys.implementation.cache_tag}",
        HOME / "toolkit/nvidia/cu13",
        HOME / f"built-{_digest()}",
    )
    HOME.mkdir(parents=True, exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other pytest workers
        _install(folders.plugin, f"jax-cuda13-plugin=={jaxlib}", f"jax-cuda13-pjrt=={jaxlib}")
        _install(HOME / "toolkit", *_TOOLS, _HEADERS)
        if not (folders.built / "complete").exists():
            _compile(folders)
            _lay_out(folders)
            (folders.built / "complete").touch()
    return folders


def _digest():
    folders = OWN / "libraries", OWN / "ptx", HERE / "emulated_gpu", HERE / "fake_libraries"
    files = sorted(path for folder in folders for path in folder.glob("*.*"))
    texts = b"".join(path.read_bytes() for path in (*files, Path(__file__)))
    return hashlib.sha256(texts + repr((COMPILER, HOME)).encode()).hexdigest()[:16]


def _install(folder, *requirements):
    if not folder.exists():
        partial = folder.with_name("partial")
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"
        subprocess.run([*pip, "--target", partial, *requirements], check=True)
        partial.rename(folder)


def _compile(folders):
    def compile(*arguments):
        subprocess.run([*COMPILER, "-fPIC", "-pthread", *arguments], check=True)

    def compile_object(source):
        output = folders.built / f"{source.stem}.o"
        includes = "-I", HERE, "-isystem", folders.toolkit / "include"
        does_arithmetic = source.stem in ("cublas", "cudnn", "machine", "numbers")
        compile("-O3" if does_arithmetic else "-O1", *includes, "-c", source, "-o", output)
        return output

    (folders.built / "stubs").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_object, _SOURCES))
    compile("-shared", "-Wl,-Bsymbolic", *objects, "-o", folders.library, "-ldl")
    for name in _SONAMES:
        linking = "-shared", f"-Wl,-soname,{name},--no-as-needed", folders.library
        compile(*linking, "-o", folders.built / "stubs" / name)


def _lay_out(folders):
    """Makes two toolkits of links, in the layout of NVIDIA's wheels, where JAX looks first.

    They differ in whether the compilers are the stand-in's or the real ones.
    """
    shared = {f"lib/{name}": folders.built / "stubs" / name for name in _SONAMES}
    shared["nvvm"] = folders.toolkit / "nvvm"
    own = {f"bin/{path.name}": path for path in (OWN / "bin").iterdir()}
    own["bin/nvlink"] = OWN / "bin/ptxas"
    real = [*folders.toolkit.glob("lib/libnvrtc*"), *folders.toolkit.glob("bin/*")]
    real = {str(path.relative_to(folders.toolkit)): path for path in real}
    for compilers, links in (("own", shared | own), ("real", shared | real)):
        for name, target in links.items():
            link = folders.built / compilers / "nvidia/cu13" / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    for cache in ("emulated", "translated", "locks"):
        (folders.built / cache).mkdir(exist_ok=True)
