import os

import numpy as np
import pytest
from cases import assert_close, random_like

from jaxrnn.interop import from_keras

os.environ["KERAS_BACKEND"] = "torch"  # eager, and owes nothing to JAX
pytest.importorskip("torch")
layers = pytest.importorskip("keras").layers

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
EVERYTHING = {"return_sequences": True, "return_state": True}


def built(layer):
    layer.build(X.shape)
    layer.set_weights([weight / 4 for weight in random_like(layer.get_weights())])
    return layer


def as_numpy(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"recurrent_activation": "hard_sigmoid", "activation": "gelu"}),
        ("GRU", {"go_backwards": True}),
        ("GRU", {"reset_after": False, "activation": "leaky_relu"}),
        ("SimpleRNN", {"use_bias": False, "activation": None}),
    ],
)
def test_one_direction(name, options):
    layer = built(getattr(layers, name)(7, **EVERYTHING, **options))
    first = random_like([X[:, 0, :1].repeat(7, 1)] * (1 + (name == "LSTM")))
    y, *last = as_numpy(layer(X, initial_state=first))
    state = [part[None] for part in first]
    got = from_keras(layer)(X, state if name == "LSTM" else state[0])
    assert_close(got, [y[:, ::-1] if layer.go_backwards else y, *(part[None] for part in last)])


def test_bidirectional():
    layer = built(layers.Bidirectional(layers.LSTM(7, **EVERYTHING)))
    y, *last = as_numpy(layer(X))
    assert_close(from_keras(layer)(X), [y, np.stack(last[::2]), np.stack(last[1::2])])


class Subclass(layers.GRU):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Dense(2), "got Dense"),
        (lambda: Subclass(2), "got Subclass"),
        (lambda: layers.LSTM(2), "no weights yet"),
        (lambda: built(layers.GRU(2, activation=lambda x: x)), "activation <lambda>"),
        (lambda: layers.Bidirectional(layers.GRU(2), merge_mode="sum"), "merge_mode"),
        (
            lambda: built(
                layers.Bidirectional(
                    layers.GRU(2), backward_layer=layers.LSTM(2, go_backwards=True)
                )
            ),
            "one cell and formula",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        from_keras(make())
