"""What a call does before and after its back end: types, layouts, lengths and dropout."""

import functools

import jax
import numpy as np
import pytest
from cases import CELLS, assert_close, case, cast
from problems import ALL_FLAGS, FLAGS, Problem

import jaxrnn


@pytest.mark.parametrize(
    ("weights", "x", "y"),
    [("bfloat16", "float16", "float32"), ("float32", "float64", "float64")],
)
def test_types_promote(weights, x, y):
    c = case("gru", dtype=weights)
    outputs = jax.eval_shape(c.rnn, cast(c.x, x))
    assert [leaf.dtype for leaf in outputs] == [y, y]


def test_layouts_agree():
    c = case("lstm", layers=2)
    y, state = c.rnn(c.x, c.state, **FLAGS)
    flipped = {name: steps.T for name, steps in FLAGS.items()}
    time_major = c.rnn(c.x.swapaxes(0, 1), c.state, time_major=True, **flipped)
    assert_close(time_major, (y.swapaxes(0, 1), state))
    row = {name: steps[2] for name, steps in FLAGS.items()}
    alone = c.rnn(c.x[2], [part[:, 2] for part in c.state], **row)
    assert_close(alone, (y[2], [part[:, 2] for part in state]))


def test_lists_and_any_strides_are_accepted():
    c = case("gru", dtype="float64")
    want = c.rnn(c.x, c.state, mask=FLAGS["mask"])
    backwards = c.x[::-1, ::-1].copy()[::-1, ::-1]
    assert_close(
        c.rnn(backwards, c.state.astype(">f8"), mask=FLAGS["mask"].astype("float32")), want, 0
    )
    assert_close(c.rnn(c.x.tolist(), c.state.tolist(), mask=(FLAGS["mask"] * 1).tolist()), want, 0)


@pytest.mark.parametrize(
    ("dtype", "lengths", "clamped"),
    [
        ("int8", [-128, 127], [0, 127]),
        ("uint32", [2**32 - 1, 3], [200, 3]),
        ("int64", [2**32 + 1, -(2**32) + 1], [200, 0]),
    ],
)
def test_traced_lengths_are_clamped_without_wrapping(dtype, lengths, clamped):
    counter = jaxrnn.SimpleRNN([[jaxrnn.Weights([[1.0]], [[1.0]])]], activation="relu")
    run = jax.jit(lambda lengths: counter(np.ones((2, 200, 1)), lengths=lengths)[1])
    assert run(np.array(lengths, dtype)).ravel().tolist() == clamped


def test_dropout_has_one_mask_for_each_key():
    c = case("gru", layers=3)
    run = functools.partial(c.rnn, dropout=0.4, key=jax.random.key(1))
    y, state = run(c.x)
    assert_close(run(c.x.swapaxes(0, 1), time_major=True), (y.swapaxes(0, 1), state))
    assert np.abs(run(c.x, key=jax.random.key(2))[0] - y).max() > 0.01


def test_dropout_acts_between_layers_only():
    copy = [jaxrnn.Weights(np.eye(4), np.zeros((4, 4)))]
    rnn = jaxrnn.SimpleRNN([copy] * 3, activation="relu")
    y, _ = rnn(np.ones((50, 50, 4)), dropout=0.75, key=jax.random.PRNGKey(0))
    assert np.unique(y).tolist() == [0, 16]
    assert np.mean(np.asarray(y) > 0) == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("cell", CELLS)
def test_one_small_step_by_default(cell):
    """It runs as plain JAX, with a skipped row of NaN, a reset row and an ordinary one."""
    p = Problem(cell, steps=1, directions=2)
    p.flags = {"mask": np.array([[0], [1], [1]], bool), "resets": np.array([[1], [1], [0]], bool)}
    p.check(None, None)


def test_a_cell_variant_contains_nan():
    p = Problem("gru", ALL_FLAGS, gate_clip=9.0)
    assert p.rnn.explain(p.x).implementation == "cpu"
    p.check(None, None)
    x = p.x.copy()
    x[2, 2] = np.nan  # an episode of one step, between two others
    (y, _), (_, dx, _) = p.with_gradients(None, None, (p.weights, x, p.state))
    (want_y, _), (_, want_dx, _) = p.expected
    assert np.isnan(y[2, 2]).all()
    assert_close(
        *(
            [np.where(np.isnan(x[..., :1]), 0, a) for a in pair]
            for pair in [(y, dx), (want_y, want_dx)]
        )
    )
