"""The CUDA kernels' host side: checks of buffers, the cache, and faults."""

import concurrent.futures
import functools
import shutil
import threading

import _jaxrnn
import emulation
import jax
import numpy as np
import oracle
import posing
import pytest
from cases import assert_close, case, cast
from fakes import ERRORS, Fake

import jaxrnn

CASE = case("tanh", hidden=44)
WANT = oracle.run("tanh", *cast(CASE.args, "float64"))


@jax.jit
def run(x, state):
    return CASE.rnn(x, state, precision="highest", implementation="cuda")


def direct(target="jaxrnn_cuda_forward_v1", results=None, cell="tanh", format="f32", **changes):
    floats = functools.partial(np.zeros, dtype=np.float32)
    operands = {"w_hh": floats((7, 7)), "z": floats((5, 3, 7)) + 1, "h0": floats((3, 7))} | changes
    operands = {name: array for name, array in operands.items() if array is not None}
    results = results or {"h": floats((5, 3, 7))}
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results.values()]
    names = {"operands": " ".join(operands), "results": " ".join(results)}
    call = jax.ffi.ffi_call(target, types)
    return jax.device_get(
        call(*operands.values(), cell=cell, format=format, reverse=False, **names)
    )


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"cell": "elman"}, "cell elman is unknown"),
        ({"format": "f8"}, "format f8 is unknown"),
        ({"format": "bf16"}, "even number of rows"),
        ({"cell": "gru"}, r"w_hh must have shape \[7, 21\], got \[7, 7\]"),
        ({"z": None}, "z is missing"),
        ({"c0": np.zeros((3, 7), "f")}, "c0 is repeated, or no operand"),
        ({"w_hh": np.zeros(7, "f")}, "w_hh must have at least two axes"),
        ({"w_hh": np.zeros((1025, 1025), "f")}, "w_hh must have 1 to 1024 rows"),
        ({"z": np.zeros(7, "f")}, "z must have at least as many axes"),
        ({"z": np.zeros((0, 3, 7), "f")}, "z must have 1 to .* steps"),
        ({"z": np.zeros((5, 3, 7))}, "z must be float32"),
        ({"h0": np.zeros((2, 7), "f")}, r"h0 must have shape \[3, 7\]"),
        ({"flags": np.zeros((5, 3), np.int8)}, "flags must be int32"),
        ({"results": {"h": np.zeros((4, 3, 7), "f")}}, r"h must have shape \[5, 3, 7\]"),
        ({"target": "jaxrnn_cuda_adjoint_v1"}, "z is repeated, or no operand"),
    ],
)
def test_a_direct_call_with_a_wrong_buffer_gets_an_error(changes, message, gpu):
    with pytest.raises(ERRORS, match=f"jaxrnn: .*{message}"):
        direct(**changes)


def test_steps_and_a_batch_that_fits_never_recompile_and_nothing_waits(emulator):
    assert_close(run(CASE.x, CASE.state), WANT)
    counted = "nvrtcCompileProgram", "cuModuleLoadData", "syncs"
    before = [emulator[name] for name in counted]
    other = case("tanh", hidden=44, batch=19, steps=2)
    want = oracle.run("tanh", *cast((CASE.weights, other.x, other.state), "float64"))
    assert_close(run(other.x, other.state), want)
    assert [emulator[name] for name in counted] == before and before[1:] == [1, 0]


def test_every_target_has_an_initialize_stage():
    targets = _jaxrnn.registrations()["CUDA"]
    stages = [set(targets[name]) for name in targets if name.startswith("jaxrnn_cuda_")]
    assert stages and all(found == {"initialize", "execute"} for found in stages)


def test_all_is_loaded_before_the_execute_stage(emulator, monkeypatch):
    """There the emulator's driver refuses to compile or load."""
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", "memory")
    assert_close(run(CASE.x, CASE.state), WANT)
    z, c = np.float32([0.3, -0.2, 0.9, 0.4]), np.float32([0.7])
    assert_close(jaxrnn.cells.lstm(z, c, implementation="cuda"), jaxrnn.cells.lstm(z, c))
    assert emulator["cuModuleLoadData"] == emulator["cuLaunchKernelEx"] == 2


@pytest.mark.parametrize(
    "route, is_side_stream, waits", [("memory", 0, 0), ("memory", 1, 2), ("cluster", 1, 0)]
)
def test_only_mailboxes_on_a_side_stream_cost_a_wait(
    route, is_side_stream, waits, emulator, monkeypatch
):
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", route)
    emulator["side stream"] = is_side_stream
    assert_close(run(CASE.x, CASE.state), WANT)
    assert (emulator["scratch races"], emulator["syncs"]) == (0, waits)


@pytest.mark.parametrize("blocks_each, loads, blocks", [(1, 1, 2), (2, 2, 4)])
def test_the_tiles_follow_the_measured_capacity(blocks_each, loads, blocks, emulator, monkeypatch):
    """Two tiles of rows go to one team of two blocks, or to two teams if those turn out to fit."""
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", "memory")
    emulator["multiprocessors"], emulator["blocks per multiprocessor"] = 2, blocks_each
    c = case("tanh", hidden=44, batch=11, steps=2)
    assert_close(
        run(c.x, c.state), oracle.run("tanh", *cast((CASE.weights, c.x, c.state), "float64"))
    )
    assert (emulator["cuModuleLoadData"], emulator["blocks"]) == (loads, blocks)


def test_a_refused_cluster_gives_way_to_the_next_plan(emulator):
    emulator["largest cluster"] = 2
    c = case("tanh", steps=2, hidden=130)
    got = c.rnn(c.x, c.state, precision="highest", implementation="cuda")
    assert_close(got, oracle.run("tanh", *cast(c.args, "float64")))
    assert emulation.Gpu(emulator).launches() == {"memory": 1}


def test_every_failure_is_reported_and_the_next_call_works(emulator, monkeypatch):
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", "memory")

    def attempt(failing_call):
        # An unknown architecture is compiled for anew, here as PTX.
        emulation.pose_as(emulator, emulation.H100._replace(architecture=200 + failing_call))
        emulator["fail_at_call"] = failing_call
        return jax.block_until_ready(run(CASE.x, CASE.state))

    attempt(-1), attempt(0)  # the first may also load the libraries
    calls = emulator["calls"]
    assert calls > 20
    for failing_call in range(1, calls + 1):
        with pytest.raises(ERRORS, match=r"jaxrnn: (.* failed with|out of memory for \d+ bytes)"):
            attempt(failing_call)
        assert_close(run(CASE.x, CASE.state), WANT)


@pytest.fixture
def fresh(emulator, fake_path, tmp_path, monkeypatch):
    """A copy of the fake that has loaded nothing yet, behind the package's questions."""
    fresh = Fake(shutil.copy(fake_path, tmp_path))
    emulation.pose_as(fresh, emulation.A10)
    posing.pose(monkeypatch, fresh, posing.EmulatedCuda())
    return fresh


@pytest.mark.parametrize(
    "setting, value, message",
    [
        ("no libcuda.so.1", 1, "libcuda.so.1 did not load"),
        ("no libnvrtc", 1, "libnvrtc.so.12 did not load"),
        ("driver version", 11080, "the driver is for CUDA 11.8"),
        ("nvrtc version", 12000, "NVRTC is for CUDA 12.0"),
    ],
)
def test_a_missing_or_old_library(setting, value, message, fresh):
    fresh[setting] = value
    with pytest.raises(jaxrnn.UnsupportedError, match=f"'cuda'.*12.1 or later.*{message}"):
        CASE.rnn(CASE.x, CASE.state, implementation="cuda")
    with pytest.raises(jaxrnn.UnsupportedError, match=message):
        jaxrnn.cells.lstm(np.zeros(8, "f"), np.zeros(2, "f"), implementation="cuda")
    # A program that was exported elsewhere meets the fault only in the handler.
    fresh.register("jaxrnn_cuda_forward_v1", under=f"fresh {setting}")
    with pytest.raises(ERRORS, match=f"a CUDA kernel cannot run.*{message}"):
        direct(f"fresh {setting}")
    assert message in CASE.rnn.explain(np.zeros((9, 4), "f")).passed_over["cuda"]

    fresh[setting] = 0
    assert_close(CASE.rnn(CASE.x, CASE.state, precision="highest", implementation="cuda"), WANT)


def test_what_does_not_fit_is_passed_over_with_a_reason(fresh):
    rnn = jax.eval_shape(lambda: jaxrnn.LSTM.init(jax.random.key(0), 3, 1024))
    x = jax.ShapeDtypeStruct((20, 3), "float32")
    with pytest.raises(jaxrnn.UnsupportedError, match=r"H=1024 do not fit on this GPU's 72"):
        jax.eval_shape(lambda rnn, x: rnn(x, implementation="cuda"), rnn, x)
    assert "do not fit" in rnn.explain(x).passed_over["cuda"]


def test_eight_threads_give_the_bits_of_a_serial_run(gpu, monkeypatch):
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", "memory")
    device, together = jax.config.jax_default_device, threading.Barrier(8)

    def work(n):
        with jax.default_device(device):
            return jax.device_get(run(CASE.x + n, CASE.state))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda n: (together.wait(), work(n))[1], range(8)))
    assert_close(got, [work(n) for n in range(8)], 0)
    assert gpu.fake is None or gpu.fake["cuModuleLoadData"] == 1


SABOTAGES = {
    "a missing barrier": ("product.h", "/^    SyncBlock();/d"),
    "an early read of a copy": ("buffers.h", "s/<kPlan.ahead - 1>/<kPlan.ahead>/"),
    "a stale tag": ("exchange.h", "s|number / 2 % 2|0|"),
    "a row too many": ("buffers.h", "s/a.batch - first_row_/a.batch - first_row_ + 1/"),
}


@pytest.mark.parametrize("sabotage", SABOTAGES)
def test_the_emulator_notices(sabotage, emulator, fake_path, monkeypatch):
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", "memory")
    file, edit = SABOTAGES[sabotage]
    unseen = 500 + list(SABOTAGES).index(sabotage)  # so that nothing comes from the cache
    emulation.pose_as(emulator, emulation.H100._replace(architecture=unseen))
    emulation.configure(emulator, fake_path, f"sed -i '{edit}' cuda/kernels/{file}")
    try:
        with pytest.raises((AssertionError, *ERRORS), match=r"Not equal|cuLaunchKernelEx failed"):
            assert_close(run(CASE.x, CASE.state), WANT)
    finally:
        emulation.configure(emulator, fake_path)
