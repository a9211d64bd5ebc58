"""Runs the CUDA kernels' real source on the card in software, and asks the planner about cards."""

import contextlib
import ctypes
import functools
import hashlib
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from cases import CELLS
from checks import lowered
from fakes import COMPILER, HERE
from jax.interpreters import mlir

from jaxrnn import _native
from jaxrnn._steps import lowering as step_lowering
from jaxrnn._sweeps import lowering
from jaxrnn._sweeps.primitives import PRIMITIVES

KINDS = ["forward", "tangent", "adjoint"]
FORMATS = ["bf16", "f16", "tf32", "f32"]
ROUTES = ["block", "cluster", "memory"]


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_bytes: int


A100, H100, B200 = Card(80, 108, 163 << 10), Card(90, 132, 227 << 10), Card(100, 148, 227 << 10)
H100_PCIE, A10 = Card(90, 114, 227 << 10), Card(86, 72, 99 << 10)


class Plan(NamedTuple):
    name: str
    units: int
    blocks: int
    shared_bytes: int
    program: str

    @property
    def route(self):
        return self.name.partition(":")[0]


def _text(function, *args):
    function.restype = ctypes.c_char_p
    return function(*args).decode(errors="replace")


def plans(double, cell, kind, format, hidden, card, only=""):
    variant = (ctypes.c_int * 4)(
        CELLS.index(cell), KINDS.index(kind), FORMATS.index(format), hidden
    )
    lines = _text(double.library.probe_plans, variant, (ctypes.c_int * 3)(*card), only.encode())
    rows = (line.split(" ", 4) for line in lines.split("\v")[:-1])
    return [Plan(name, *map(int, numbers), program) for name, *numbers, program in rows]


def step_program(double, cell, linear, format):
    return _text(
        double.library.probe_step_program, CELLS.index(cell), linear, FORMATS.index(format)
    )


def compile_with_nvrtc(double, program, architecture):
    """The first four bytes of the image and then the log, or else an error."""
    _load_nvrtc()
    return _text(double.library.probe_compile, program.encode(), architecture)


@functools.cache
def _load_nvrtc():
    """NVIDIA's wheel is not on the loader's path; `jax[cuda]` loads it in the same way."""
    for name in ("libnvrtc-builtins.so.1*", "libnvrtc.so.1?"):
        for path in sys.path:
            for library in Path(path).glob(f"nvidia/*/lib/{name}"):
                ctypes.CDLL(str(library))


def configure(double, double_path, sabotage="true"):
    """Kernels compiled for the host are kept beside the double. `sabotage` edits their source."""
    cache = double_path.parent / "kernels"
    cache.mkdir(exist_ok=True)
    twin = hashlib.sha256(
        b"".join((HERE / f"emulated_gpu/{n}.h").read_bytes() for n in ("card", "device"))
    )
    options = "-shared -fPIC -Wno-unknown-pragmas -Werror -I ."
    options += f" -DTWIN_{twin.hexdigest()} kernel.cc -o kernel.so"
    command = ["env", "-u", "LD_PRELOAD", *COMPILER, *options.split(), "-I", HERE, double_path]
    script = f"{sabotage} && {shlex.join(map(str, command))}"
    double.library.twin_configure(script.encode(), bytes(cache))


def pose_as(double, card):
    """A new device, so that the handlers choose their plans anew."""
    double.reset()
    double["architecture"], double["multiprocessors"], double["shared bytes"] = card


@contextlib.contextmanager
def cpu_posing_as_cuda():
    """For calls that name "cuda". The others still see a CPU."""

    def sweep_rule(context, *operands, sweep):
        platform = "cuda" if sweep.config.implementation == "cuda" else "cpu"
        return lowering.lower(platform, context, *operands, sweep=sweep)

    def step_rule(context, *operands, step, aliases):
        platform = "cuda" if step.implementation == "cuda" else "cpu"
        return step_lowering.lower(platform, context, *operands, step=step, aliases=aliases)

    for primitive in PRIMITIVES:
        mlir.register_lowering(primitive, sweep_rule, platform="cpu")
    mlir.register_lowering(step_lowering.aliased_p, step_rule, platform="cpu")
    try:
        yield
    finally:
        lowering.register()
        step_lowering.register()
        jax.clear_caches()  # or a later test could reuse a program that it should be refused


class Gpu(NamedTuple):
    """Where a test's kernels run: on the card in software, or on a real one if `double` is None."""

    double: object

    def pose_as(self, card):
        if self.double is not None:
            pose_as(self.double, card)

    def launches(self):
        """By route. A real card keeps no count."""
        return self.double and {route: self.double[route] for route in ROUTES if self.double[route]}

    def needs_clusters(self):
        if self.double is None and float(_native.cards()[0].compute_capability) < 9:
            pytest.skip("this card has no clusters")


@contextlib.contextmanager
def reaching(request):
    if request.param == "twin":
        yield Gpu(request.getfixturevalue("software_card"))
        return
    if not _native.cards():
        pytest.skip("no cuda card")
    with jax.default_device(_native.cards()[0]):
        yield Gpu(None)


def obstacle(double, ordinal, cell, format, hidden):
    return _text(double.library.probe_obstacle, ordinal, cell.encode(), format.encode(), hidden)


def lowered_for_a_card(rnn, x, **options):
    return lowered("cuda", lambda rnn, x: rnn(x, **options), rnn, x)
