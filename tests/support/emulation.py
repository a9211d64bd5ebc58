"""Runs the CUDA kernels' real source on the emulator, and asks the planner about GPUs."""

import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from cases import CELLS
from checks import lowered
from compilers import emulator_script

from jaxrnn._core.devices import local_devices

KINDS = ["forward", "tangent", "adjoint"]
FORMATS = ["bf16", "f16", "tf32", "f32"]
ROUTES = ["block", "cluster", "memory"]


class GpuModel(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_bytes: int


A100, A10 = GpuModel(80, 108, 163 << 10), GpuModel(86, 72, 99 << 10)
H100, H100_PCIE = GpuModel(90, 132, 227 << 10), GpuModel(90, 114, 227 << 10)
B200 = GpuModel(100, 148, 227 << 10)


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


def plans(fake, cell, kind, format, hidden, model, only="", absent=0, tiles=1):
    variant = (ctypes.c_int * 6)(
        CELLS.index(cell), KINDS.index(kind), FORMATS.index(format), hidden, absent, tiles
    )
    lines = _text(fake.library.probe_plans, variant, (ctypes.c_int * 3)(*model), only.encode())
    rows = (line.split(" ", 4) for line in lines.split("\v")[:-1])
    return [Plan(name, *map(int, numbers), program) for name, *numbers, program in rows]


def step_program(fake, cell, linear, format):
    return _text(fake.library.probe_step_program, CELLS.index(cell), linear, FORMATS.index(format))


def compile_with_nvrtc(fake, program, architecture):
    """The first four bytes of the image and then the log, or else an error."""
    ctypes.CDLL(nvrtc_path())
    return _text(fake.library.probe_compile, program.encode(), architecture)


def nvrtc_path():
    """The one file of NVRTC's wheel that JAX's CUDA plugin loads."""
    return str(Path(pytest.importorskip("nvidia.cu13").__path__[0], "lib/libnvrtc.so.13"))


def configure(fake, fake_path, sabotage="true"):
    """Kernels compiled for the host are kept beside the fake. `sabotage` edits their source."""
    cache = fake_path.parent / "kernels"
    cache.mkdir(exist_ok=True)
    fake.library.emulator_configure(emulator_script(fake_path, sabotage).encode(), bytes(cache))


def pose_as(fake, model):
    """A new device, so that the handlers choose their plans anew."""
    fake.reset()
    fake["architecture"], fake["multiprocessors"], fake["shared bytes"] = model


class Gpu(NamedTuple):
    """Where a test's kernels run: on the emulator, or on a real one if `fake` is None."""

    fake: object

    def pose_as(self, model):
        if self.fake is not None:
            pose_as(self.fake, model)

    def launches(self):
        """By route. A real GPU keeps no count."""
        return self.fake and {route: self.fake[route] for route in ROUTES if self.fake[route]}

    def needs_clusters(self):
        if self.fake is None and float(local_devices("cuda")[0].compute_capability) < 9:
            pytest.skip("this GPU has no clusters")


@contextlib.contextmanager
def reaching(request):
    if request.param == "emulator":
        yield Gpu(request.getfixturevalue("emulator"))
        return
    if not local_devices("cuda"):
        pytest.skip("no cuda GPU")
    with jax.default_device(local_devices("cuda")[0]):
        yield Gpu(None)


def unsupported(fake, ordinal, cell, format, hidden):
    return _text(fake.library.probe_unsupported, ordinal, cell.encode(), format.encode(), hidden)


def lowered_for_a_gpu(rnn, x, **options):
    return lowered("cuda", lambda rnn, x: rnn(x, **options), rnn, x)
