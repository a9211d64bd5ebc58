"""The planner for every width on known GPUs, and NVRTC on what it plans."""

import importlib.metadata
import itertools
import os
import re
import subprocess
import sys

import emulation
import pytest
from cases import CELLS
from compilers import LIB
from emulation import A10, A100, B200, FORMATS, H100, H100_PCIE, KINDS
from fakes import compile_source

# A width for each route, in the two sizes of operand. The largest fill the registers.
WIDTHS = {"block": (64, 61), "cluster": (512, 250), "memory": (1024, 1024)}
A100_WIDEST = 896  # of an LSTM whose product has 32-bit operands
# `Variant::absent` for a first derivative without flags: the forward sweep and the tangent take
# only z, and the adjoint only h.
LEAN = dict.fromkeys(KINDS, 0b10_0000_1110) | {"adjoint": 0b10_0000_1011}
SWEEPS = [
    (cell, kind, format, route, model)
    for model in (A100, H100, B200)
    for route in WIDTHS
    for format, kind, cell in itertools.product(FORMATS, KINDS, CELLS)
    if route != "cluster" or model.architecture >= 90
]
STEPS = list(itertools.product(CELLS[:2], (0, 1), ("bf16", "f16", "f32"), (A100, H100, B200)))
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def sample(variants, stride):
    """`make kernels` compiles them all. A stride with no factor of 2 or 3 mixes the choices."""
    return variants if os.environ.get("JAXRNN_ALL_KERNELS") else variants[::stride]


def name(value):
    return f"sm_{value.architecture}" if isinstance(value, emulation.GpuModel) else None


@pytest.mark.parametrize(
    "model",
    [H100, *(pytest.param(m, marks=pytest.mark.slow) for m in [A100, H100_PCIE, B200])],
    ids=name,
)
def test_every_width_has_a_plan_that_fits(model, registered_fake):
    for hidden in range(1, 1025):
        for n, (kind, format) in enumerate(itertools.product(KINDS, ["bf16", "tf32"])):
            cell = CELLS[(hidden + n) % len(CELLS)] if hidden % 8 else "lstm"
            plans = emulation.plans(registered_fake, cell, kind, format, hidden, model)
            too_large = (cell, format, model) == ("lstm", "tf32", A100) and hidden > A100_WIDEST
            assert plans or too_large, (cell, kind, format, hidden)
            for plan in plans:
                assert (plan.blocks - 1) * plan.units < hidden <= plan.blocks * plan.units
                assert plan.units <= 64 and plan.shared_bytes <= model.shared_bytes
                most = {"block": 1, "cluster": 16 * (model.architecture >= 90)}
                assert plan.blocks <= most.get(plan.route, model.multiprocessors)


@pytest.mark.parametrize(
    "hidden, format, model, fits",
    [
        (1024, "bf16", H100, True),
        (1024, "tf32", H100, True),
        (1024, "tf32", A10, False),
        (1025, "bf16", H100, False),
        (64, "bf16", A100._replace(architecture=75), False),
    ],
    ids=name,
)
def test_which_gpus_hold_an_lstm(hidden, format, model, fits, registered_fake):
    for kind in KINDS:
        assert bool(emulation.plans(registered_fake, "lstm", kind, format, hidden, model)) == fits


def test_a_cell_with_no_algebra_is_declined_with_a_reason(tmp_path):
    head = "#define JAXRNN_CELLS(F)"
    row = 'F(kNew, "new", 2, 3, false, true, false, true)'
    (tmp_path / "cell.h").write_text((LIB / "cell.h").read_text().replace(head, f"{head} {row}"))
    source = """
        #include <iostream>
        #include "cuda/planner.cc"
        using namespace jaxrnn::cuda;
        int main() {
          const Variant variant{jaxrnn::Cell::kNew, SweepKind::kForward, Format::kF32, 8};
          const Gpu gpu{90, 132, 227 << 10, true};
          std::cout << Plans(variant, gpu, "").size() << ", " << WhyNoPlan(variant, gpu, "");
        }"""
    compile_source(source, "-iquote", tmp_path, "-o", tmp_path / "ask")
    answer = subprocess.check_output(tmp_path / "ask", text=True)
    assert answer == "0, the kernels do not have the cell new"


def assert_compiles(fake, program, model):
    output = emulation.compile_with_nvrtc(fake, program, model.architecture)
    assert output.startswith("\x7fELF") and "warning" not in output, output
    # More than a few words would mean that the weights have left the registers.
    assert int(re.search(r"(\d+) bytes stack frame", output)[1]) <= 128, output


@needs_nvrtc
@pytest.mark.parametrize("cell, kind, format, route, model", sample(SWEEPS, 89), ids=name)
def test_nvrtc_compiles_a_sweep(cell, kind, format, route, model, registered_fake):
    hidden = WIDTHS[route][format.endswith("32")]
    if (cell, model) == ("lstm", A100) and format != "bf16":
        hidden = min(hidden, A100_WIDEST)
    # Over the formats, each cell and sweep meets every number of tiles, and both kinds of call.
    turn = CELLS.index(cell) + FORMATS.index(format)
    absent = LEAN[kind] * ((FORMATS.index(format) + KINDS.index(kind)) % 2)
    options = route, absent, 1 if route == "block" else 1 + turn % 4
    plan = emulation.plans(registered_fake, cell, kind, format, hidden, model, *options)[0]
    assert_compiles(registered_fake, plan.program, model)


@needs_nvrtc
@pytest.mark.parametrize("cell, linear, format, model", sample(STEPS, 13), ids=name)
def test_nvrtc_compiles_a_single_step(cell, linear, format, model, registered_fake):
    program = emulation.step_program(registered_fake, cell, linear, format)
    assert_compiles(registered_fake, program, model)


@needs_nvrtc
def test_a_gpu_newer_than_nvrtc_gets_ptx(registered_fake):
    program = emulation.plans(registered_fake, "tanh", "forward", "bf16", 96, H100)[0].program
    assert emulation.compile_with_nvrtc(registered_fake, program, 990).startswith("//")


COMPILE_IN_A_BARE_PROCESS = """
import ctypes, sys
nvrtc, fake, program = sys.argv[1:]
ctypes.CDLL(nvrtc)
compile = ctypes.CDLL(fake).probe_compile
compile.restype = ctypes.c_char_p
sys.stdout.buffer.write(compile(program.encode(), 90))
"""


@needs_nvrtc
def test_nvrtc_13_0_compiles_when_loaded_only_as_jax_loads_it(registered_fake, fake_path):
    """That wheel cannot find its own builtins. Here, another library may have loaded them."""
    if not os.environ.get("CI") and importlib.metadata.version("nvidia-cuda-nvrtc") != "13.0.88":
        pytest.skip("needs the NVRTC that the `test` extra pins")
    assert importlib.metadata.version("nvidia-cuda-nvrtc") == "13.0.88"
    program = emulation.plans(registered_fake, "tanh", "forward", "bf16", 8, H100)[0].program
    arguments = COMPILE_IN_A_BARE_PROCESS, emulation.nvrtc_path(), fake_path, program
    environment = os.environ | {"LD_LIBRARY_PATH": "", "CUDA_CACHE_DISABLE": "1"}
    output = subprocess.check_output([sys.executable, "-c", *arguments], env=environment)
    assert output.startswith(b"\x7fELF"), output
