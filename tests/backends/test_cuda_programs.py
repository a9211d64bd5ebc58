"""What a call that may use the CUDA kernels compiles to."""

import re

import jax
import jax.numpy as jnp
import pytest
from cases import case, sweep_counts
from checks import MANY_STEPS, has_loop, lowered
from emulation import lowered_for_a_gpu

import jaxrnn

CASE = case("lstm", steps=MANY_STEPS, hidden=20, layers=2, directions=2)


def loss(rnn, x, implementation="cuda"):
    return jnp.sum(rnn(x, lengths=[1, 5, 2], implementation=implementation)[0] ** 2)


def penalty(rnn, x, implementation="cuda"):
    return jnp.sum(jax.grad(loss, 1)(rnn, x, implementation) ** 2)


def test_a_layer_takes_one_launch_for_each_sweep():
    jobs = loss, jax.grad(loss), jax.grad(penalty)
    programs = [lowered("cuda", job, CASE.rnn, CASE.x) for job in jobs]
    assert not any(map(has_loop, programs))
    assert list(map(sweep_counts, programs)) == [
        {"forward": 2},
        {"forward": 2, "adjoint": 2},
        {"forward": 2, "tangent": 2, "adjoint": 4},
    ]


@pytest.mark.parametrize(
    "dtype, hidden, precision, format",
    [
        ("bfloat16", 8, None, "bf16"),
        ("float16", 8, "high", "f16"),
        ("bfloat16", 7, None, "tf32"),
        ("float32", 8, None, "tf32"),
        ("float32", 8, "TF32_TF32_F32", "tf32"),
        ("bfloat16", 8, "highest", "f32"),
        ("float32", 8, ("default", "highest"), "f32"),
        ("float32", 8, "F32_F32_F32", "f32"),
    ],
)
def test_the_format_follows_the_type_and_the_precision(dtype, hidden, precision, format):
    c = case("gru", hidden=hidden, dtype=dtype)
    program = lowered_for_a_gpu(c.rnn, c.x, precision=precision, implementation="cuda")
    assert re.findall(r'format = "(\w+)"', program) == [format]


def test_saved_gates_go_from_kernel_to_kernel_in_sixteen_bits(emulator):
    c = case("lstm", hidden=20, dtype="bfloat16")
    program = jax.jit(jax.grad(loss)).lower(c.rnn, c.x).compile().as_text()
    (gates,) = re.findall(
        r"(%\S+) = f16\[5,3,80\]\S* (?:get-tuple-element|convert|fusion)", program
    )
    assert re.search(re.escape(gates) + r"[,)].*jaxrnn_cuda_adjoint_v1", program)


def test_too_many_units_are_unsupported():
    c = case("tanh", hidden=1025, inputs=1)
    with pytest.raises(jaxrnn.UnsupportedError, match=r"'cuda'.*H of up to 1024, not 1025"):
        lowered_for_a_gpu(c.rnn, c.x, implementation="cuda")
