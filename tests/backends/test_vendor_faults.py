"""A library that is missing, old or failing gives a clear error, and the next call works."""

import concurrent.futures
import functools
import shutil
import threading

import jax
import numpy as np
import oracle
import posing
import pytest
from cases import assert_close, case, cast
from direct import FULL, expected, ffi, train
from fakes import ERRORS, Fake

import jaxrnn

CASE = case("gru")
TITLES = {"cudnn": "cuDNN", "miopen": "MIOpen"}
VERSIONS = {"cudnn": "cuDNN 9.19.0", "miopen": "MIOpen 3.3.0"}


@functools.partial(jax.jit, static_argnums=0)
def step(name, rnn, x, lengths):
    def loss(rnn):
        y, _ = rnn(x, CASE.state, lengths=lengths, implementation=name)
        return y.sum(), y

    return jax.grad(loss, has_aux=True)(rnn)


def assert_works(y):
    assert_close(y, oracle.run("gru", *cast(CASE.args, "float64"))[0])


@pytest.mark.parametrize(
    "name, setting, value, message",
    [
        ("cudnn", "no libcuda.so.1", 1, "cuDNN 9.*libcuda.so.1 did not load"),
        ("cudnn", "no libcudnn.so.9", 1, "cuDNN 9.*libcudnn.so.9 did not load"),
        ("cudnn", "version", 8907, "cuDNN 9.*the installed version is 8907"),
        ("miopen", "no libMIOpen.so.1", 1, "MIOpen 3.*libMIOpen.so.1 did not load"),
        ("miopen", "version", 22000, "MIOpen 3.*the installed version is 2.20.0"),
    ],
)
def test_a_missing_or_old_library(
    name, setting, value, message, fake, fake_path, tmp_path, monkeypatch
):
    fresh = Fake(shutil.copy(fake_path, tmp_path))  # which has loaded nothing yet
    target = f"fresh {name} {setting}"
    fresh.register(f"jaxrnn_{name}_forward_v1", under=target)
    assert fresh["dlopen"] == 0
    posing.pose(monkeypatch, fresh, posing.FakeCudnn(), posing.FakeMiopen())

    fresh[setting] = value
    with pytest.raises(jaxrnn.UnsupportedError, match=f"'{name}'.*{message}"):
        CASE.rnn(CASE.x, CASE.state, implementation=name)
    if name == "cudnn":
        with pytest.raises(jaxrnn.UnsupportedError, match=message):
            jaxrnn.activations.relu(CASE.x, implementation=name)
    # A program that was exported elsewhere meets the fault only in the handler.
    with pytest.raises(ERRORS, match=f"{TITLES[name]} cannot run.*{message}"):
        ffi(name, "forward", target=target)

    assert fresh.versions(name) == ""
    fresh[setting] = 0
    assert fresh.versions(name) == VERSIONS[name]
    assert_close(ffi(name, "forward", target=target)["y"], expected(name)[0])
    assert_works(CASE.rnn(CASE.x, CASE.state, implementation=name)[0])


@pytest.mark.parametrize(
    "failing, message",
    [("{}RNNForward", "RNNForward failed with"), ("allocate", r"out of memory for \d+ bytes")],
)
def test_a_failure_reaches_the_user(failing, message, faked, fake):
    fake["fail " + failing.format(faked.name)] = 1
    with pytest.raises(ERRORS, match=f"jaxrnn: .*{message}"):
        jax.block_until_ready(step(faked.name, CASE.rnn, CASE.x, FULL))
    fake["fail " + failing.format(faked.name)] = 0
    assert_works(step(faked.name, CASE.rnn, CASE.x, FULL)[1])


@pytest.mark.parametrize("extra_reserve_bytes", [0, 1 << 16])
def test_every_failure_is_reported_and_leaks_nothing(extra_reserve_bytes, faked, fake):
    def attempt(failing_call):
        fake.reset()
        fake["fail_at_call"], fake["extra_reserve_bytes"] = failing_call, extra_reserve_bytes
        return train(faked.name, FULL)

    assert not fake.fault(faked.name)  # loading makes calls too, but only once
    attempt(0)
    calls = fake["calls"]
    assert calls > 40
    for failing_call in range(1, calls + 1):
        handles = fake["live handles"]
        with pytest.raises(ERRORS, match=r"jaxrnn: (\w+ failed with|out of memory)"):
            attempt(failing_call)
        assert fake["live descriptors"] == fake["live allocations"] == 0
        assert_close(train(faked.name, FULL), expected(faked.name))
        assert fake["live handles"] == handles + 1  # it went back to the pool


def test_eight_threads_give_the_bits_of_a_serial_run(vendor):
    device, precision = jax.config.jax_default_device, jax.config.jax_default_matmul_precision
    together = threading.Barrier(8)

    def work(n):
        # Those two settings belong to a thread.
        with jax.default_device(device), jax.default_matmul_precision(precision):
            rows = [(CASE.x + k, (np.arange(3, dtype=np.int32) * n + k) % 6) for k in range(8)]
            return jax.device_get([step(vendor.name, CASE.rnn, *row) for row in rows])

    def at_once(n):
        together.wait()
        return work(n)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = list(pool.map(at_once, range(8)))
    assert_close(got, [work(n) for n in range(8)], 0)
    assert vendor.fake is None or 1 <= vendor.fake[f"{vendor.name}Create"] <= 8
