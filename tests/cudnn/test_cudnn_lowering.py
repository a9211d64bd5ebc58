"""The programs that a card would get, and the calls that cuDNN does not serve. No double."""

import re

import jax
import numpy as np
import pytest
from cases import build, case
from cudnn_double import BACKWARD, FORWARD

import jaxrnn
from jaxrnn import _choice, _native
from jaxrnn._cudnn import plan
from jaxrnn._weights import Sizes

CASE = case("lstm", layers=2, directions=2)


def loss(rnn, x, lengths=None, implementation="cudnn"):
    return rnn(x, lengths=lengths, implementation=implementation)[0].sum()


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def targets(program):
    return re.findall(r"custom_call @(\w+)", program)


def test_inference_is_one_call_with_no_reserve():
    program = for_cuda(loss, CASE.rnn, CASE.x)
    assert targets(program) == [FORWARD]
    assert "tensor<0xui8>" in program
    assert 'algorithms = "small_h"' in program


def test_a_gradient_is_the_pair_with_an_aliased_reserve():
    program = for_cuda(jax.grad(loss), CASE.rnn, CASE.x, np.array([1, 2, 3]))
    assert targets(program) == [FORWARD, BACKWARD]
    assert "output_tuple_indices = [4], operand_index = 6" in program
    assert "stablehlo.while" not in program


def test_constant_lengths_become_an_attribute():
    program = for_cuda(lambda rnn, x: loss(rnn, x, [2, 4, 3]), CASE.rnn, CASE.x)
    assert re.search(r"known_lengths = \S*\s?\[?2, 4, 3", program)


def test_none_does_not_pick_cudnn(monkeypatch):
    assert not targets(for_cuda(lambda x: loss(CASE.rnn, x, implementation=None), CASE.x))
    monkeypatch.setattr(_choice, "_platform_of", lambda call: "cuda")
    assert "only when named" in CASE.rnn.explain(CASE.x).passed_over["cudnn"]
    assert CASE.rnn.explain(CASE.x, implementation="cudnn").implementation == "cudnn"


@pytest.mark.parametrize("function", [loss, jax.grad(loss)])
def test_another_platform_is_refused(function):
    with pytest.raises(jaxrnn.UnsupportedError, match=r"'cudnn'.*platform cuda"):
        jax.jit(function).trace(CASE.rnn, CASE.x).lower(lowering_platforms=("cpu",))


def test_a_card_without_the_library_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda platform: ["a card"])
    monkeypatch.setattr(_native, "cudnn_fault", lambda: "libcudnn.so.9 did not load")
    with pytest.raises(jaxrnn.UnsupportedError, match="did not load"):
        loss(CASE.rnn, CASE.x)


def test_the_extension_has_the_handlers():
    assert {FORWARD, BACKWARD} <= _native.module.registrations()["CUDA"].keys()


@pytest.mark.parametrize(
    "reason, rnn, arguments",
    [
        ("mask", CASE.rnn, {"mask": np.ones((3, 5), bool)}),
        ("resets", CASE.rnn, {"resets": np.ones((3, 5), bool)}),
        ("peepholes", case("lstm", peepholes=True).rnn, {}),
        ("below H = 7", case("lstm", proj=7).rnn, {}),
        ("gate_clip", build("lstm", CASE.weights, gate_clip=3.0), {}),
        ("activation", build("lstm", CASE.weights, activation="relu"), {}),
        ("gate_activation", build("lstm", CASE.weights, gate_activation="hard_sigmoid"), {}),
        ("reset_after", build("gru", case("gru").weights, reset_after=False), {}),
    ],
)
def test_what_cudnn_lacks_is_declined(reason, rnn, arguments):
    with pytest.raises(jaxrnn.UnsupportedError, match=reason):
        rnn(CASE.x, implementation="cudnn", **arguments)


@pytest.mark.parametrize("shape, reason", [("b, 5, 4", "symbolic"), (f"{2**27}, 5, 4", "elements")])
def test_shapes_that_cudnn_cannot_take_are_declined(shape, reason):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    with pytest.raises(jaxrnn.UnsupportedError, match=reason):
        jax.eval_shape(loss, CASE.rnn, x)


@pytest.mark.parametrize(
    "cell, batch, hidden, float32, float16",
    [
        ("lstm", 1, 128, "persist_static", "small_h"),
        ("lstm", 16, 64, "small_h", "small_h"),
        ("gru", 256, 128, "small_h", "small_h"),
        ("lstm", 256, 256, None, "persist_static"),
        ("lstm", 32, 256, None, "persist_static"),
        ("lstm", 32, 512, None, "persist_static"),
        ("lstm", 64, 1024, None, "persist_static"),
    ],
)
def test_the_first_choice_on_the_measured_workloads(cell, batch, hidden, float32, float16):
    def first(dtype, output=hidden):
        sizes = Sizes(1, 1, hidden, hidden, output)
        return next(iter(plan.algorithms(cell, sizes, batch, np.dtype(dtype), True)), None)

    assert (first("float32"), first("float16")) == (float32, float16)
    assert first("float64") is first("float32", output=hidden // 2) is None


# What cudnnGetRNNTempSpaceSizes reports in cuDNN 9.19.
@pytest.mark.parametrize(
    "cell, steps, batch, sizes, dtype, reported",
    [
        ("lstm", 1000, 64, Sizes(3, 2, 8, 128, 128), "float32", 1_114_112_256),
        ("lstm", 1000, 64, Sizes(2, 2, 8, 128, 64), "float32", 917_504_256),
        ("lstm", 1000, 3, Sizes(2, 1, 129, 33, 33), "float16", 2_178_272),
        ("lstm", 60_000, 2000, Sizes(1, 1, 3, 512, 512), "float32", 1_228_800_000_256),
        ("gru", 1, 1, Sizes(2, 2, 1024, 127, 127), "float32", 13_472),
        ("tanh", 1000, 3, Sizes(2, 1, 129, 33, 33), "float32", 1_188_256),
    ],
)
def test_the_reserve_is_a_tight_bound(cell, steps, batch, sizes, dtype, reported):
    x = jax.ShapeDtypeStruct((steps, batch, sizes.input), dtype)
    assert reported <= plan.reserve_bytes(cell, sizes, x) <= reported + 4096
