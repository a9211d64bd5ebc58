"""A long call on the CPU returns to its caller before it has finished, so that Ctrl-C works.

Each program here ends in a gate, which holds it until the test opens it. So the outcome does not
depend on how fast the kernels are.
"""

import ctypes
import os
import threading

import jax
import loops
import numpy as np
import pytest
from cases import case
from checks import custom_calls
from compilers import HERE
from fakes import compile_source

import jaxrnn


@pytest.fixture(scope="module")
def gate_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "gate.so"
    compile_source((HERE / "gate.cc").read_text(), "-shared", "-fPIC", "-o", path)
    library = ctypes.CDLL(str(path))
    jax.ffi.register_ffi_target("test_gate", jax.ffi.pycapsule(library.Gate), platform="cpu")
    return library


class Gate:
    def __init__(self):
        self.reader, self.writer = os.pipe()

    def open(self):
        os.write(self.writer, b"!")

    def call(self, function, *args):
        """Starts a program of `function` and the gate, whose result is the thread that ran it."""
        wait = jax.ffi.ffi_call("test_gate", jax.ShapeDtypeStruct((), np.uint64))
        program = jax.jit(lambda *args: wait(function(*args), pipe=np.int64(self.reader)))
        # XLA would also leave the caller's thread to wait for an argument.
        args = jax.block_until_ready(jax.device_put(args, jax.devices("cpu")[0]))
        lowered = program.lower(*args)
        assert any(name.startswith("jaxrnn") for name in custom_calls(lowered.as_text()))
        return lowered.compile()(*args)


@pytest.fixture
def gate(gate_library):
    gate = Gate()
    yield gate
    os.close(gate.writer)
    os.close(gate.reader)


def network(steps):
    c = case("lstm", 1, steps, 2, 3)
    return lambda rnn, x: rnn(x, implementation="cpu")[0], c.rnn, c.x


def fused_loop(steps):
    return lambda *args: loops.model(*args, scan=jaxrnn.scan)[0], *loops.arguments(steps)


@pytest.mark.parametrize("program", [network, fused_loop])
def test_a_long_call_returns_before_it_has_finished(program, gate):
    thread = gate.call(*program(100_000))
    assert not thread.is_ready()
    gate.open()
    assert int(thread) != threading.get_ident()


def test_a_short_call_saves_the_cost_of_another_thread(gate):
    """This also shows that it is not the gate that moves the long calls to another thread."""
    gate.open()
    assert int(gate.call(*network(10))) == threading.get_ident()
