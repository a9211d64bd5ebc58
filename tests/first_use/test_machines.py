"""Real trials through JAX's CUDA plugin, on the kinds of machine that users have."""

import math
import re

import pytest

TUNE = "-m", "jaxrnn", "tune", "--hidden-size=20", "--batch-size=3"


@pytest.mark.parametrize("winner", ["cuda", "cudnn"])
def test_the_demo_goes_through_a_trial_to_a_falling_loss(winner, machine, tmp_path):
    text = "A short text, over and over.\n" * 30
    (tmp_path / "text").write_text(text)
    gpu = machine(favours=winner)
    done = gpu.python("-m", "jaxrnn.demo", "--text", tmp_path / "text", "--steps", 4)
    assert "running a one-time trial" in done.stderr and "Warning" not in done.stderr
    assert f"implementation: {winner}\n" in done.stdout
    checked = [launch for record in gpu.records() for launch in record["checked"]]
    assert any("adjoint" in launch for launch in checked) == (winner == "cuda")
    at_the_start = math.log(len(set(text)))
    assert float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 0.9 * at_the_start


@pytest.mark.parametrize(
    "variables, device, physical",
    [
        ({}, 2, "2"),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, 1, "1"),
        ({"JAX_CUDA_VISIBLE_DEVICES": "0,1"}, 1, "1"),
    ],
)
def test_a_trial_opens_the_calls_own_gpu_and_no_other(variables, device, physical, machine):
    gpu = machine(gpus=4, variables=variables)
    report = gpu.user("inference", device=device)
    assert report.uses_kernels == [True] and report.errors[0] < 5e-3 and not report.warnings
    assert gpu.logged("opens", *report.trials, *report.checks) == {physical}


def test_in_exclusive_process_mode_tune_makes_the_records(machine):
    gpu = machine(settings={"exclusive": 1})
    before = gpu.user("training")
    (warning,) = before.warnings
    assert re.search("busy or unavailable.*python -m jaxrnn tune", warning)
    assert before.uses_kernels == [False] and gpu.records() == []

    assert "fastest: cuda" in gpu.python(*TUNE).stdout
    programs = "inference", "final_state", "training", "loss_on_the_final_state", "gradient_penalty"
    after = gpu.user(*programs)
    assert all(after.uses_kernels) and after.trials == after.checks == after.warnings == []
    assert max(before.errors + after.errors) < 5e-3


def test_tune_prepares_for_several_devices(machine):
    machine().python(*TUNE[:-1], "--batch-size=8", "--devices=2")
    report = machine(gpus=2).user("training", batch=8, devices=2)
    assert report.uses_kernels == [True] and report.trials == report.checks == []


def test_a_lack_of_memory_is_no_verdict(machine):
    gpu = machine(settings={"free megabytes": 1})
    assert "had no room" in gpu.python(*TUNE, status=1).stdout
    assert gpu.records() == []


def test_wrong_values_from_cudnns_probe_are_a_fault_and_a_refusal_is_none(machine):
    persist_static, small_h = 1, 3
    faults = {f"wrong y {persist_static}": 1, f"refuse backward {small_h}": 1}
    gpu = machine(favours="cudnn", settings=faults)
    report = gpu.user("training")
    (warning,), (record,) = report.warnings, gpu.records()
    assert re.search("cudnn persist_static raised .*y differs", warning)
    assert "small_h" not in warning and record["verdicts"]["cudnn small_h"]["refused"]
    assert report.implementation == "cudnn" and report.errors[0] < 5e-3


def test_a_host_with_another_driver_finds_the_same_record(machine):
    first = machine().user("inference")
    second = machine(settings={"driver version": 13020}).user("inference")
    assert first.trials and second.trials == second.checks == [] and second.uses_kernels == [True]


def test_nvrtc_may_take_longer_than_a_kernel_may_run(machine):
    """The comment keeps kernels that were compiled earlier from serving."""
    report = machine(sabotage=f"sleep 4 && : {machine().folder}").user("inference", hang=3)
    assert report.uses_kernels == [True] and not report.warnings
