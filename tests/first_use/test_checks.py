"""By default no kernel runs that has not itself passed, and a faulty one never reaches the user."""

import json
import re
from typing import NamedTuple

import pytest
from compilers import HERE
from user import PROGRAMS

TOLERANCES = {"float32": 5e-3, "bfloat16": 3e-2}
# Room for one team of two blocks, so that a few rows take several tiles and several jobs.
SMALL_GPU = {"multiprocessors": 2}


def assert_only_checked_kernels_ran(gpu, report):
    """The driver's log gives each launch's compiled source and its number of blocks."""
    assert max(report.errors) < TOLERANCES["float32"] and not report.warnings
    assert all(report.uses_kernels)
    launched = gpu.logged("launches", report.process)
    assert launched and launched <= gpu.logged("launches", *report.checks)
    return launched


@pytest.mark.parametrize("model", ["h100", "l4"])
def test_every_kernel_of_ordinary_programs_was_checked(model, machine):
    gpu = machine(model=model, settings=SMALL_GPU)
    report = gpu.user(*PROGRAMS, hidden=70)
    launched = assert_only_checked_kernels_ran(gpu, report)
    assert len(PROGRAMS) >= 13
    # The test would prove nothing if the trials' own kernels were all that these programs need.
    assert len(launched - gpu.logged("launches", *report.trials)) > 5

    warm = gpu.user(*PROGRAMS, hidden=70)
    assert warm.trials == warm.checks == []
    assert gpu.logged("launches", warm.process) == launched


def test_the_kernels_of_a_batch_on_four_devices_were_checked(machine):
    gpu = machine(gpus=4)
    report = gpu.user("training", "cell_in_a_loop", batch=8, devices=4)
    assert_only_checked_kernels_ran(gpu, report)


class Fault(NamedTuple):
    file: str
    edit: str  # for sed
    program: str
    reason: str  # in the warning
    settings: dict
    model: str = "h100"


def dropping_weights(where):
    """Returns the edit by which the forward kernels load zeros for the weights that C++ picks."""
    return f"s/if (inside && within_edge/& and not (kKind == SweepKind::kForward and {where})/"


FAULTS = {
    "a row of w_hh is dropped": Fault(
        "matrix.h",
        dropping_weights("row + i == 13"),
        "inference",
        "was off by .* in its values",
        {"hidden": 256, "dtype": "bfloat16"},
    ),
    # The trial runs none of the kernels that the other faults are in.
    "one weight is dropped where y is not wanted": Fault(
        "matrix.h",
        dropping_weights(
            "kPlan.variant.absent >> kOutH \\& 1 and at + i * kColumns == 201 * 1024 + 700"
        ),
        "final_state",
        r"was off by .* forward\(z -> \)",
        {"hidden": 256, "dtype": "bfloat16"},
    ),
    "a wrong tile": Fault(
        "buffers.h",
        "s/first_row_ + tile \\* kTileRows/first_row_ + (tile == 3 ? 0 : tile) * kTileRows/",
        "vmap_over_single_sequences",
        "rows=25..32",
        {"hidden": 70},
    ),
    "a stale mailbox in a team's second job": Fault(
        "sweep.h",
        "/messages += a.steps/d",
        "ensemble",
        "groups=3|cuLaunchKernelEx failed",
        {"hidden": 70},
        "l4",
    ),
    "the final state's cotangent is lost": Fault(
        "sweep.h",
        "s/LoadFloats(a.in.h_edge/LoadFloats(!kOnward \\&\\& !a.in.h ? nullptr : a.in.h_edge/",
        "loss_on_the_final_state",
        r"was off by .* adjoint\( -> z\)",
        {},
    ),
    "the tangent kernel hangs": Fault(
        "sweep.h",
        "s/unsigned messages = 0;/& for (volatile bool on = kKind == SweepKind::kTangent; on;) {}/",
        "jvp",
        "hung for 5 s",
        {"hang": 5},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_leaves_the_right_result_and_one_warning(name, machine):
    file, edit, program, reason, settings, model = FAULTS[name]
    is_small = settings.get("hidden") == 70
    gpu = machine(
        model=model,
        sabotage=f"sed -i '{edit}' cuda/kernels/{file}",
        settings=SMALL_GPU if is_small else {},
    )
    report = gpu.user(program, **settings)
    assert report.errors[0] < TOLERANCES[settings.get("dtype", "float32")]
    (warning,) = report.warnings
    assert re.search(f"cuda .*({reason})", warning)
    assert report.implementation != "cuda"
    if "hang" in settings or "one weight" in name:
        return  # The one would never end, and the other's harm is within bfloat16's rounding.

    # The fault must be one that would have reached the user.
    arguments = HERE / "user.py", json.dumps(settings | {"named": "cuda"}), program
    named = gpu.python(*arguments, status=None)
    if "The emulator found" not in named.stderr:
        assert json.loads(named.stdout)["errors"][0] > 2 * report.errors[0]
