"""The planner for every width on known cards, and NVRTC on what it plans."""

import itertools
import os
import re
import sys

import emulator
import pytest
from cases import CELLS
from emulator import A10, A100, B200, FORMATS, H100, H100_PCIE, KINDS

# A width for each route, in the two sizes of operand. The largest fill the registers.
WIDTHS = {"block": (64, 61), "cluster": (512, 250), "memory": (1024, 1024)}
A100_WIDEST = 896  # of an LSTM whose product has 32-bit operands
SWEEPS = [
    (cell, kind, format, route, card)
    for card in (A100, H100, B200)
    for route in WIDTHS
    for format, kind, cell in itertools.product(FORMATS, KINDS, CELLS)
    if route != "cluster" or card.architecture >= 90
]
STEPS = list(itertools.product(CELLS[:2], (0, 1), ("bf16", "f16", "f32"), (A100, H100, B200)))
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")


def sample(variants, stride):
    """`make kernels` compiles them all. A stride with no factor of 2 or 3 mixes the choices."""
    return variants if os.environ.get("JAXRNN_ALL_KERNELS") else variants[::stride]


def name(value):
    return f"sm_{value.architecture}" if isinstance(value, emulator.Card) else None


@pytest.mark.parametrize("card", [A100, H100, H100_PCIE, B200], ids=name)
def test_every_width_has_a_plan_that_fits(card, registered_double):
    for hidden in range(1, 1025):
        for n, (kind, format) in enumerate(itertools.product(KINDS, ["bf16", "tf32"])):
            cell = CELLS[(hidden + n) % 4] if hidden % 8 else "lstm"
            plans = emulator.plans(registered_double, cell, kind, format, hidden, card)
            too_large = (cell, format, card) == ("lstm", "tf32", A100) and hidden > A100_WIDEST
            assert plans or too_large, (cell, kind, format, hidden)
            for plan in plans:
                assert (plan.blocks - 1) * plan.units < hidden <= plan.blocks * plan.units
                assert plan.units <= 64 and plan.shared_bytes <= card.shared_bytes
                most = {"block": 1, "cluster": 16 * (card.architecture >= 90)}
                assert plan.blocks <= most.get(plan.route, card.multiprocessors)


@pytest.mark.parametrize(
    "hidden, format, card, want",
    [
        (64, "tf32", H100, "block:64"),
        (128, "bf16", H100, "cluster:32"),
        (128, "bf16", A100, "memory:32"),
        (256, "tf32", H100, "cluster:32"),
        (512, "bf16", H100, "cluster:32"),
        (512, "bf16", A100, "memory:32"),
        (512, "tf32", H100, "memory:16"),
        (1024, "bf16", H100, "memory:16"),
        (1024, "tf32", H100, "memory:8"),
        (1024, "tf32", A10, None),
        (1025, "bf16", H100, None),
        (64, "bf16", A100._replace(architecture=75), None),
    ],
    ids=name,
)
def test_the_first_plan_of_an_lstm(hidden, format, card, want, registered_double):
    for kind in KINDS:
        plans = emulator.plans(registered_double, "lstm", kind, format, hidden, card)
        assert (plans[0].name if plans else None) == want


def assert_compiles(double, program, card):
    output = emulator.compile_with_nvrtc(double, program, card.architecture)
    assert output.startswith("\x7fELF") and "warning" not in output, output
    # More than a few words would mean that the weights have left the registers.
    assert int(re.search(r"(\d+) bytes stack frame", output)[1]) <= 128, output


@needs_nvrtc
@pytest.mark.parametrize("cell, kind, format, route, card", sample(SWEEPS, 41), ids=name)
def test_nvrtc_compiles_a_sweep(cell, kind, format, route, card, registered_double):
    hidden = WIDTHS[route][format.endswith("32")]
    if (cell, card) == ("lstm", A100) and format != "bf16":
        hidden = min(hidden, A100_WIDEST)
    plan = emulator.plans(registered_double, cell, kind, format, hidden, card, route)[0]
    assert_compiles(registered_double, plan.program, card)


@needs_nvrtc
@pytest.mark.parametrize("cell, linear, format, card", sample(STEPS, 13), ids=name)
def test_nvrtc_compiles_a_single_step(cell, linear, format, card, registered_double):
    program = emulator.step_program(registered_double, cell, linear, format)
    assert_compiles(registered_double, program, card)


@needs_nvrtc
def test_a_card_newer_than_nvrtc_gets_ptx(registered_double):
    program = emulator.plans(registered_double, "tanh", "forward", "bf16", 96, H100)[0].program
    assert emulator.compile_with_nvrtc(registered_double, program, 990).startswith("//")
