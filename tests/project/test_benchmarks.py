"""The benchmark's contenders all compute the same thing. Nothing here is timed."""

import sys

import jax
import pytest

from benchmarks import __main__ as command
from benchmarks import contenders, measure
from benchmarks.workloads import Workload

pytest.importorskip("torch")
pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    ("workload", "job", "peers"),
    [
        (Workload("", "LSTM", 4, 2, 3, 5, 2, True), "infer", ["scan", "flax", "onnxruntime"]),
        (Workload("", "GRU", 4, 2, 3, 5), "infer", ["onnxruntime", "torch"]),
        (Workload("", "GRU", 4, 2, 3, 5), "train", ["flax", "torch"]),
        (Workload("", "GRU", 4, 2, 3, 5), "penalty", ["scan", "torch"]),
    ],
)
def test_peers_agree_with_us(workload, job, peers):
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        arguments = *workload.draw("float32"), job
        ours = contenders.ours(None, *arguments)
        for name in peers:
            assert measure.disagreement(contenders.peers("cpu")[name](*arguments), ours, job) < 1e-5


def test_nothing_is_timed_under_the_name_of_a_library_that_is_not_there():
    with pytest.raises(contenders.Unable, match="needs platform rocm"):
        contenders.ours("miopen", *Workload("", "GRU", 4, 2, 3, 5).draw("float32"), "penalty")


def test_a_workload_that_cannot_run_is_skipped_with_its_reason(monkeypatch, capsys):
    def ours(implementation, network, x, job):
        if x.shape[-1] == 4:
            raise contenders.Unable("the weights do not fit")
        return contenders.Entry(lambda: x)

    def run(*workloads):
        options = "--jobs infer --peers scan --rounds 1 --seconds 0.001 --workloads"
        monkeypatch.setattr(sys, "argv", ["benchmarks", *options.split(), *workloads])
        with jax.numpy_rank_promotion("allow"):
            command.main()

    monkeypatch.setattr(contenders, "ours", ours)
    run("narrow", "one-step")
    output = capsys.readouterr().out
    assert "skipped narrow: the weights do not fit" in output
    assert "| one-step |" in output and "| narrow |" not in output
    with pytest.raises(SystemExit, match="no workload could run"):
        run("narrow")
