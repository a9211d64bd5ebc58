"""The benchmark's sizes at default precision, to second order, against the float32 reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in

import jaxrnn
from benchmarks.workloads import WORKLOADS

# Of each array's norm.
TOLERANCES = {"float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}


@functools.partial(jax.jit, static_argnums=(0, 1))
def jobs(implementation, precision, rnn, x, lengths, resets):
    options = {"implementation": implementation, "precision": precision, "time_major": True}

    def loss(rnn, x):
        y, _ = rnn(x, lengths=lengths, resets=resets, **options)
        return jnp.sum(y.astype("float32") ** 2) / 8, y  # so that float16 holds the gradients

    def penalty(rnn):
        return jnp.sum(jax.grad(loss, 1, has_aux=True)(rnn, x)[0].astype("float32") ** 2)

    return jax.grad(loss, (0, 1), has_aux=True)(rnn, x), jax.grad(penalty)(rnn)


def compare(workload, dtype):
    rnn, x = workload.draw(dtype)
    rng = np.random.default_rng(0)
    lengths = rng.integers(workload.steps // 2, workload.steps + 1, workload.batch)
    flags = lengths, rng.random(x.shape[:2]) < 0.02
    try:
        got = jobs("cuda", None, rnn, x, *flags)
    except jaxrnn.UnsupportedError as error:
        if "do not fit on this GPU" not in str(error):
            raise
        pytest.skip(str(error))
    wide = jax.tree.map(lambda array: array.astype("float32"), (rnn, x))
    want = jobs("reference", "highest", *wide, *flags)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.float32(a) - b) < TOLERANCES[dtype] * np.linalg.norm(b)


@pytest.mark.parametrize("gpu", ["gpu"], indirect=True)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("workload", WORKLOADS["gpu"], ids=lambda workload: workload.name)
def test_a_workload(workload, dtype, gpu):
    if stand_in.IS_IN_USE:
        workload = dataclasses.replace(workload, steps=3, batch=min(workload.batch, 8), layers=1)
    compare(workload, dtype)


@pytest.mark.slow
def test_a_long_sequence_cut_down_for_the_emulator(emulator):
    compare(dataclasses.replace(WORKLOADS["gpu"][1], steps=24, batch=3, hidden=20), "bfloat16")
