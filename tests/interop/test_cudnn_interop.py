"""`to_cudnn` and `from_cudnn`."""

import jax
import numpy as np
import pytest
from cases import assert_close, build, case
from jax.experimental import rnn as jax_rnn

from jaxrnn.interop import from_cudnn, to_cudnn

SUFFIXES = "_l0", "_l0_reverse", "_l1", "_l1_reverse"


# cudnnGetRNNWeightParams's element offsets for I=3, H=5, two layers and both directions.
@pytest.mark.parametrize(
    "cell, proj, size, inputs, recurrents, projections, biases",
    [
        ("lstm", None, 1080, (0, 160, 320, 620), (60, 220, 520, 820), (), (920, 960, 1000, 1040)),
        ("lstm", 2, 640, (0, 110, 220, 350), (60, 170, 300, 430), (100, 210, 340, 470),
         (480, 520, 560, 600)),
        ("gru", None, 810, (0, 120, 240, 465), (45, 165, 390, 615), (), (690, 720, 750, 780)),
        ("tanh", None, 270, (0, 40, 80, 155), (15, 55, 130, 205), (), (230, 240, 250, 260)),
    ],
)  # fmt: skip
def test_offsets(cell, proj, size, inputs, recurrents, projections, biases):
    c, like = (
        case(cell, inputs=3, hidden=5, layers=2, directions=2, proj=proj, seed=seed)
        for seed in (0, 1)
    )
    second_biases = [offset + c.weights["bias_ih_l0"].size for offset in biases]
    names = "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"
    want = np.full(size, np.nan, np.float32)
    places = inputs, recurrents, projections, biases, second_biases
    for name, offsets in zip(names, places, strict=True):
        for suffix, offset in zip(SUFFIXES, offsets, strict=False):
            part = c.weights[name + suffix].ravel()
            want[offset : offset + part.size] = part
    assert_close(jax.jit(to_cudnn)(c.rnn), want, 0)
    back = jax.jit(from_cudnn)(want, like.rnn)
    assert jax.tree.structure(back) == jax.tree.structure(c.rnn)
    assert_close(back, c.rnn, 0)


def test_jax_experimental_rnn_reads_the_same_vector():
    c = case("lstm", inputs=3, hidden=5, layers=2, directions=2)
    unpacked = jax_rnn.unpack_lstm_weights(np.asarray(jax.jit(to_cudnn)(c.rnn)), 3, 5, 2, True)
    for name, passes in zip(
        ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), unpacked, strict=True
    ):
        assert_close(passes, [c.weights[name + suffix] for suffix in SUFFIXES], 0)


def test_absent_biases_options_and_type():
    rnn = case("relu", bias="hh", dtype="bfloat16").rnn
    flat = to_cudnn(rnn)
    assert flat.dtype == "bfloat16"
    assert not np.asarray(flat)[-14:-7].any()
    back = from_cudnn(flat, rnn)
    assert jax.tree.structure(back) == jax.tree.structure(rnn)
    assert_close(back, rnn, 0)
    with pytest.raises(ValueError, match="like has no b_ih"):
        from_cudnn(flat + 1, rnn)


def test_a_traced_vector_keeps_the_biases_that_like_lacks():
    c, like = case("lstm"), case("lstm", bias=False).rnn
    assert_close(jax.jit(from_cudnn)(to_cudnn(c.rnn), like), c.rnn, 0)


def test_a_backward_network_can_be_read_but_not_written():
    c = case("gru")
    backward = build("gru", c.weights, reverse=True)
    with pytest.raises(ValueError, match="rnn's reverse"):
        to_cudnn(backward)
    assert from_cudnn(to_cudnn(c.rnn), like=backward).reverse


def test_bad_arguments_are_named():
    rnn = case("tanh").rnn
    with pytest.raises(TypeError, match="rnn must be a network"):
        to_cudnn({})
    with pytest.raises(ValueError, match="rnn's peepholes"):
        to_cudnn(case("lstm", peepholes=True).rnn)
    with pytest.raises(ValueError, match="like's w_proj"):
        from_cudnn(np.zeros(3), case("lstm", proj=8).rnn)
    with pytest.raises(ValueError, match=r"flat must have shape .*\(91,\), got \(90,\)"):
        from_cudnn(np.zeros(90), rnn)
    with pytest.raises(TypeError, match="flat must be float32"):
        from_cudnn(np.zeros(91, int), rnn)
