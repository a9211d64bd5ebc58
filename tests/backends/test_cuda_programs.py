"""What a call that may use the CUDA kernels compiles to."""

import functools
import re

import jax
import jax.numpy as jnp
import oracle
import pytest
from cases import assert_close, case, cast, sweep_counts
from checks import lowered
from emulation import lowered_for_a_gpu
from sharded import check_data_parallel

import jaxrnn
from jaxrnn._core.devices import local_devices

CASE = case("lstm", hidden=20, layers=2, directions=2)


def loss(rnn, x, implementation="cuda"):
    return jnp.sum(rnn(x, lengths=[1, 5, 2], implementation=implementation)[0] ** 2)


def penalty(rnn, x, implementation="cuda"):
    return jnp.sum(jax.grad(loss, 1)(rnn, x, implementation) ** 2)


def test_a_layer_takes_one_launch_for_each_sweep():
    jobs = loss, jax.grad(loss), jax.grad(penalty)
    assert [sweep_counts(lowered("cuda", job, CASE.rnn, CASE.x)) for job in jobs] == [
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


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"dtype": "float64"}, "float64"),
        ({"proj": 3}, "w_proj"),
        ({"hidden": 1025, "inputs": 1}, "H of up to 1024, not 1025"),
        ({}, "another platform"),
    ],
)
def test_naming_it_never_falls_back(options, reason):
    c = case("lstm", **options)
    with pytest.raises(jaxrnn.UnsupportedError, match=f"'cuda'.*{reason}"):
        lowered("tpu", functools.partial(c.rnn, implementation="cuda"), c.x)


def test_an_export_serves_any_steps_and_batch(gpu):
    c = case("tanh", hidden=44)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4"), "float32")
    run = jax.jit(lambda x: c.rnn(x, precision="highest", implementation="cuda")[0])
    exported = jaxrnn.export(run, platforms=["cpu" if gpu.fake else "cuda"])(shape)
    want, _ = oracle.run("tanh", *cast((c.weights, c.x, 0 * c.state), "float64"))
    assert_close(jax.export.deserialize(exported.serialize()).call(c.x), want)


@pytest.mark.parametrize("mode", ["automatic", "shard_map"])
def test_a_sharded_batch_stays_sharded(mode, emulator):
    if local_devices("cuda"):
        pytest.skip("the mesh would be of GPUs")
    with jax.default_matmul_precision("highest"):
        check_data_parallel(mode, "cuda", order=1)
