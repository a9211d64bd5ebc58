"""What the CPU kernels borrow and must give back: memory, and the floating-point mode."""

import contextlib
import ctypes
import gc
import os
import re
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import _jaxrnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import COMMON_CELLS, case, child_environment

import jaxrnn

SUPPORT = Path(__file__).parents[1] / "support"
LIB = SUPPORT.parents[1] / "lib"
LIBC = ctypes.CDLL(None)


def test_the_sweeps_on_plain_threads(tmp_path):
    """One test, so that the probe is built once."""
    sources = [
        SUPPORT / "sweep_probe.cc",
        LIB / "cpu/sweeps.cc",
        *(LIB / f"runtime/{name}.cc" for name in ("caches", "scratch", "team", "thread_budget")),
    ]
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {os.environ.get('CXXFLAGS', '')}")
    subprocess.run(
        [*compiler, "-std=c++17", "-O0", "-pthread", "-I", LIB, "-x", "c++", "-", "-o", "probe"],
        input="".join(f'#include "{source}"\n' for source in sources),
        text=True,
        cwd=tmp_path,
        check=True,
    )

    def probe(what, groups):
        output = subprocess.check_output([tmp_path / "probe", what, str(groups)], text=True)
        counts = {name: int(count) for name, count in map(str.split, output.splitlines())}
        faults = "unflushed_kernels", "changed_modes", "wrong_outcomes", "leaked_blocks"
        assert {name: counts[name] for name in faults} == dict.fromkeys(faults, 0)
        return counts

    # Threads share one group, but take whole ones, and so allocate, if there are enough.
    assert probe("mode", 1)["helper_kernels"] and probe("mode", 4)["helper_kernels"]
    assert probe("memory", 1)["failures"] > 5 and probe("memory", 4)["failures_on_helpers"]


@pytest.mark.skipif(hasattr(LIBC, "__asan_init"), reason="its guards swell every frame")
def test_a_thread_with_a_small_stack():
    """In a process of its own, which an overflow would end. So short a call runs inline."""
    program = """
import threading, jax, jaxrnn, numpy as np
rnn = jaxrnn.LSTM([[jaxrnn.Weights(*np.ones((2, 5, 20), "float32"))]])
x = jax.device_put(np.ones((9, 3, 5), "float32"))
run = jax.jit(lambda rnn, x: jax.vjp(lambda rnn, x: rnn(x)[0], rnn, x)[1](x))
want = jax.block_until_ready(run(rnn, x))
threading.stack_size(64 << 10)
threading.Thread(target=lambda: print(np.array_equal(run(rnn, x)[1], want[1]))).start()
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=child_environment())
    assert output == b"True\n"


def address_space():
    return 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (address_space() + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_of_memory():
    """Each row takes a cache line of scratch, so 4 MB of input need blocks of 64 MB."""
    rnn = jaxrnn.SimpleRNN([[jaxrnn.Weights(*np.float32([[[2]], [[3]]]))]], activation="relu")
    x = jnp.ones((2**20, 1, 1))
    twins = jax.tree.map(lambda w: np.stack([w, w]), rnn)

    def call(rnn, x):  # only the gradient of a weight needs all rows at once
        return jax.grad(lambda rnn: rnn(x)[0].sum())(rnn).layers[0][0].w_ih

    for run, weights in [(call, rnn), (jax.vmap(call, (0, None)), twins)]:
        compiled = jax.jit(run).lower(weights, x).compile()
        jax.block_until_ready(compiled(weights, x))  # starts every thread
        # JAX raises the second type from a program that has run before.
        with (
            pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as failure,
            room_for(100 << 20),
        ):
            jax.block_until_ready(compiled(weights, x))
        failure.match("RESOURCE_EXHAUSTED: jaxrnn: no memory for a kernel's scratch")
        assert np.all(np.asarray(compiled(weights, x)) == 2**20)


def heap_bytes():
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    LIBC.mallinfo2.restype = Info
    counts = LIBC.mallinfo2().counts
    return counts[4] + counts[7]  # mapped blocks, and the rest


def make_ten_thousand_calls():
    def gradient(rnn, x):
        return jax.grad(lambda rnn: rnn(x, implementation="cpu")[0].sum())(rnn)

    # The last has work for two threads.
    sizes = [(1, 9, 3, 5), (7, 2, 1, 33), (2, 20, 6, 2), (8, 9, 190, 128)]
    cases = [case(cell, *size) for cell, size in zip(COMMON_CELLS, sizes, strict=True)]
    calls = [jax.device_put((c.rnn, c.x)) for c in cases]
    calls = [(jax.jit(gradient).lower(*args).compile(), args) for args in calls]

    def heap_after(count):
        for n in np.random.default_rng(count).choice(4, count, p=[0.32, 0.32, 0.32, 0.04]):
            compiled, args = calls[n]
            jax.block_until_ready(compiled(*args))
        gc.collect()
        return heap_bytes()

    before = heap_after(500)
    growth = heap_after(10_000) - before
    assert growth < 8 * 10_000, f"{growth} bytes"  # less than any block for each call
    assert _jaxrnn.take_peak_scratch_bytes() > 0 == _jaxrnn.take_peak_scratch_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_stays_flat_and_its_lack_is_survived():
    """In a process of its own, whose heap and limits no other test shares."""
    subprocess.run([sys.executable, __file__], env=child_environment(), check=True)


if __name__ == "__main__":
    if hasattr(LIBC, "mallinfo2") and not hasattr(LIBC, "__asan_init"):  # glibc's own heap
        make_ten_thousand_calls()
    run_out_of_memory()
