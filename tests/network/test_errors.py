"""Bad input gets an error that names the argument."""

import dataclasses

import jax
import numpy as np
import pytest
from cases import case

import jaxrnn

LSTM = case("lstm", layers=2)  # B=3, T=5, I=4, H=7
KEY = np.zeros(2, "uint32")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


BAD_ARGUMENTS = {
    "x": [ones(3, 5, 2), ones(4), ones(1, 3, 5, 4), ones(3, 5, 4, dtype=int), None, [[1.0], []]],
    "state": [
        ones(2, 3, 7),
        (ones(2, 3, 7),) * 3,
        (ones(2, 3, 7), ones(2, 1, 7)),
        (ones(3, 7),) * 2,
        (ones(2, 3, 7, dtype="complex64"),) * 2,
        (None, None),
    ],
    "lengths": [
        3,
        [1, 2],
        [1, 2, 6],
        [1, -1, 2],
        [1, 2, 2**32 + 1],
        [1.0, 2, 3],
        [True] * 3,
        "abc",
    ],
    "mask": [ones(5, 3), ones(3, 5, 1), ones(5), ones(3, 5) * 0.5, ones(3, 5) * np.nan],
    "resets": [ones(3), ones(3, 5, dtype=int) * 2, ones(3, 5, dtype="complex64")],
    "time_major": [1, "yes"],
    "dropout": [0.5, -0.1, 1.0, float("nan"), True, "0.1", ones()],
    "key": [0, ones(2), np.zeros((3, 2), "uint32")],
    "precision": ["best", 3, {}],
    "implementation": ["fastest", "CPU", 0, []],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD_ARGUMENTS.items() for value in values]
)
def test_call_arguments(name, value):
    for method in (LSTM.rnn, LSTM.rnn.explain):
        with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
            method(**{"x": LSTM.x, name: value})


def test_an_error_says_what_was_expected_and_what_came():
    with pytest.raises(ValueError, match=r"mask .*\[T, B\] = \(3, 5\), got \(5, 3\)"):
        LSTM.rnn(LSTM.x, mask=ones(5, 3), time_major=True)


def test_concrete_lengths_are_checked_under_jit():
    with pytest.raises(ValueError, match=r"lengths .*0\.\.5, got 6"):
        jax.jit(lambda x: LSTM.rnn(x, lengths=[1, 6, 2]))(LSTM.x)


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        (0, "w_ih", ones(4, 27)),
        (0, "w_ih", ones(0, 28)),
        (1, "w_ih", ones(4, 28)),
        (0, "w_hh", ones(28, 7)),
        (0, "w_hh", None),
        (1, "w_hh", ones(7, 28, dtype=int)),
        (1, "b_ih", ones(1)),
        (0, "b_hh", ones(1, 28)),
        (0, "w_proj", ones(7)),
        (1, "w_proj", ones(7, 3)),
        (0, "peepholes", ones(21)),
    ],
)
def test_weights(layer, name, value):
    layers = list(LSTM.rnn.layers)
    layers[layer] = [dataclasses.replace(layers[layer][0], **{name: value})]
    rnn = jaxrnn.LSTM(layers)  # shapes wait for the call
    with pytest.raises((TypeError, ValueError), match=rf"^layers\[{layer}\]\[0\]\.{name} "):
        rnn(LSTM.x)


def test_only_an_lstm_has_peepholes():
    weights = jaxrnn.Weights(ones(4, 21), ones(7, 21), peepholes=ones(3, 7))
    with pytest.raises(ValueError, match="peepholes must be None"):
        jaxrnn.GRU([[weights]])(LSTM.x)


FIRST = LSTM.rnn.layers[0][0]


@pytest.mark.parametrize(
    "layers", [[], FIRST, [FIRST], [[]], [[FIRST] * 3], [[FIRST], [FIRST] * 2]]
)
def test_layers(layers):
    with pytest.raises((TypeError, ValueError), match=r"^layers must"):
        jaxrnn.LSTM(layers)(LSTM.x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key", 0),
        ("input_size", 0),
        ("hidden_size", 2.0),
        ("num_layers", 0),
        ("bidirectional", 2),
        ("bias", None),
        ("dtype", "int32"),
        ("dtype", "nonsense"),
        ("proj_size", 0),
        ("peepholes", "yes"),
        ("reverse", True),
        ("activation", "tan"),
        ("gate_activation", 1),
        ("gate_clip", 0),
        ("gate_clip", ones()),
    ],
)
def test_init_arguments(name, value):
    good = {"key": KEY, "input_size": 2, "hidden_size": 3, "bidirectional": True}
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        jaxrnn.LSTM.init(**good | {name: value})


def test_an_activation_must_keep_its_shape():
    with pytest.raises(ValueError, match=r"^activation "):
        dataclasses.replace(LSTM.rnn, activation="logsumexp")(LSTM.x)


@pytest.mark.parametrize("name", ["cuda", "cudnn", "miopen"])
def test_a_gpu_implementation_never_falls_back_to_the_cpu(name):
    assert issubclass(jaxrnn.UnsupportedError, NotImplementedError)
    x = jax.device_put(LSTM.x, jax.devices("cpu")[0])
    for method in (LSTM.rnn, LSTM.rnn.explain):
        with pytest.raises(jaxrnn.UnsupportedError, match=name):
            method(x, implementation=name)
