"""Values and first-order gradients through the real handlers, against the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import CELLS, assert_close, build, case, cast, random_like
from cudnn_double import DEFAULT_MATH, DOUBLE, FLOAT, FMA_MATH, HALF, PERSIST_STATIC

import jaxrnn
from jaxrnn import _cudnn

pytestmark = pytest.mark.usefixtures("double")

LENGTHS = np.array([2, 0, 5], np.int32)
REAL = np.arange(5) < LENGTHS[:, None]


def check(cell, c, lengths=None, traced=True, reverse=False, tolerance=2e-5):
    """Padding holds NaN, in `x` and in the cotangent of `y`."""
    real = np.ones(c.x.shape[:2], bool) if lengths is None else REAL

    def ours(args, cotangents, traced_lengths):
        def run(w, x, state):
            given = traced_lengths if traced else lengths
            return build(cell, w, reverse=reverse)(x, state, lengths=given, implementation="cudnn")

        outputs, pull_back = jax.vjp(run, *args)
        return outputs, pull_back(cotangents)

    def spoil(sequence):
        return np.where(real[..., None], sequence, np.array(np.nan, sequence.dtype))

    dy, d_state = random_like(jax.eval_shape(c.rnn, c.x, c.state))
    got = jax.jit(ours)((c.weights, spoil(c.x), c.state), (spoil(dy), d_state), lengths)
    want = oracle.with_gradients(
        lambda *args: oracle.run(cell, *args, real, reverse=reverse),
        *cast((c.args, (dy, d_state)), "float64"),
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {c.x.dtype}
    assert_close(got, want, tolerance)


@pytest.mark.parametrize("cell", CELLS)
def test_ragged_bidirectional_stack_is_one_call(cell, double):
    check(cell, case(cell, layers=2, directions=2), LENGTHS)
    assert double["cudnnRNNForward"] == double["cudnnRNNBackwardWeights_v8"] == 1


@pytest.mark.parametrize("cell, bias", [("lstm", False), ("gru", "ih"), ("gru", "hh")])
def test_full_rows_with_absent_biases(cell, bias):
    check(cell, case(cell, bias=bias))


def test_projection():
    check("lstm", case("lstm", layers=2, directions=2, proj=3), LENGTHS, traced=False)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_reverse(lengths):
    check("gru", case("gru"), lengths, reverse=True)


@pytest.mark.parametrize(
    "dtype, tolerance, runs_in",
    [("float64", 1e-12, DOUBLE), ("bfloat16", 2e-2, FLOAT), ("float16", 3e-3, FLOAT)],
)
def test_types(dtype, tolerance, runs_in, double):
    check("lstm", case("lstm", dtype=dtype), tolerance=tolerance)
    assert double["forward type"] == double["backward type"] == runs_in


def test_the_state_of_a_16_bit_network_counts_past_256():
    weights = jaxrnn.Weights(np.zeros((1, 4)), np.zeros((1, 4)), np.full(4, 20.0))
    counter = jaxrnn.LSTM([[cast(weights, "bfloat16")]])
    state = (np.zeros((1, 1), "float32"), np.full((1, 1), 0.25, "float32"))
    y, (_, c) = counter(cast(np.zeros((1001, 1)), "bfloat16"), state, implementation="cudnn")
    assert y.dtype == "bfloat16"
    assert c.item() == pytest.approx(1001.25, abs=1e-3)


def test_wide_float16_stays_float16_unless_asked_for_more(double):
    c = case("gru", batch=2, steps=3, hidden=200, dtype="float16")
    want = oracle.run("gru", *cast(c.args, "float64"))
    assert_close(c.rnn(c.x, c.state, implementation="cudnn"), want, 3e-3)
    assert (double["forward type"], double["forward algorithm"]) == (HALF, PERSIST_STATIC)
    _, h = c.rnn(c.x, c.state.astype("float32"), implementation="cudnn")
    assert_close(h, want[1], 1e-6)
    jax.block_until_ready(c.rnn(c.x, c.state, precision="highest", implementation="cudnn"))
    assert double["forward type"] == FLOAT


@pytest.mark.parametrize("precision, math", [(None, DEFAULT_MATH), ("highest", FMA_MATH)])
def test_precision_reaches_both_calls(precision, math, double):
    c = case("tanh")
    with jax.default_matmul_precision(precision):
        gradient = jax.jit(jax.grad(lambda rnn: rnn(c.x, implementation="cudnn")[0].sum()))
        jax.block_until_ready(gradient(c.rnn))
    assert double["cudnnRNNBackwardWeights_v8"] > 0
    assert double["forward math"] == double["backward math"] == double["weights math"] == math


@pytest.mark.parametrize("traced", [True, False])
def test_chunks_of_a_ragged_bidirectional_stack(traced, monkeypatch, double):
    monkeypatch.setattr(_cudnn, "LIBRARY", dataclasses.replace(_cudnn.LIBRARY, max_steps=3))
    check("lstm", case("lstm", layers=2, directions=2), LENGTHS, traced)
    assert double["cudnnRNNBackwardData_v8"] == 2 * 2 * 2


def test_more_steps_than_cudnn_takes():
    one = np.ones((1, 1), "float32")
    running_sums = jaxrnn.SimpleRNN([[jaxrnn.Weights(one, one)] * 2], activation="relu")
    x, lengths = np.ones((2, 65_600, 1), "float32"), np.array([65_590, 7])
    y, h = running_sums(x, lengths=lengths, implementation="cudnn")
    steps, ends = np.arange(65_600)[None], lengths[:, None]
    want = np.stack([(steps + 1) * (steps < ends), np.maximum(ends - steps, 0)], axis=-1)
    np.testing.assert_array_equal(y, want)
    np.testing.assert_array_equal(h[..., 0], [lengths, lengths])


def test_nan_in_the_state_of_an_empty_row_reaches_no_weight():
    c = case("gru")
    state = np.where((LENGTHS == 0)[None, :, None], np.float32(np.nan), c.state)

    def loss(rnn, state):
        return rnn(c.x, state, lengths=LENGTHS, implementation="cudnn")[0].sum()

    gradient = jax.jit(jax.grad(loss))
    assert_close(gradient(c.rnn, state), gradient(c.rnn, c.state))


def test_dropout_draws_the_same_mask_as_the_reference():
    c = case("tanh", layers=2)
    options = {"dropout": 0.5, "key": jax.random.key(0)}
    got = c.rnn(c.x, implementation="cudnn", **options)
    assert_close(got, c.rnn(c.x, implementation="reference", **options))


def test_only_traced_lengths_cost_a_sync(double):
    c = case("tanh")

    def loss(x, lengths):
        return jnp.sum(c.rnn(x, lengths=lengths, implementation="cudnn")[0] ** 2)

    def run(function, *args):
        jitted = jax.jit(jax.grad(function))
        return double.counting(lambda: jitted(c.x, *args), "cuStreamSynchronize")

    assert run(loss, None)[1] == [0]
    traced, syncs = run(loss, LENGTHS)
    assert syncs == [2]
    for constant in (LENGTHS, jnp.asarray(LENGTHS)):
        known, syncs = run(lambda x, constant=constant: loss(x, constant))
        assert syncs == [0]
        assert_close(known, traced)


def test_eager_calls_compile_once_for_all_lengths(caplog):
    c = case("tanh")

    def run(lengths):
        def call(x):
            return c.rnn(x, c.state, lengths=lengths, implementation="cudnn")[0]

        return call(c.x), jax.vjp(call, c.x)[1](np.ones((3, 5, 7), "float32"))

    run(np.array([1, 4, 3]))
    with jax.log_compiles():
        y, _ = run(LENGTHS)
        run(np.array([5, 5, 5]))
    assert "Compiling" not in caplog.text
    assert_close(y, oracle.run("tanh", *cast(c.args, "float64"), REAL)[0])
