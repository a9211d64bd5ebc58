import os
import pathlib
import sys
import types

import numpy as np
import pytest
from cases import assert_close, random_like

from jaxrnn.interop import from_keras, to_torch

os.environ["KERAS_BACKEND"] = "torch"  # eager, and owes nothing to JAX
pytest.importorskip("torch")
keras = pytest.importorskip("keras")
layers = keras.layers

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
        ("SimpleRNN", {"activation": keras.ops.gelu}),
        ("GRU", {"reset_after": False, "activation": "leaky_relu"}),
        ("SimpleRNN", {"use_bias": False, "activation": None}),
    ],
)
def test_one_direction(name, options):
    layer = built(getattr(layers, name)(7, **EVERYTHING, **options))
    first = random_like([X[:, 0, :1].repeat(7, 1)] * (1 + (name == "LSTM")))
    y, *last = as_numpy(layer(X, initial_state=first))
    state = [part[None] for part in first]
    got = from_keras(layer, ignore="go_backwards")(X, state if name == "LSTM" else state[0])
    assert_close(got, [y[:, ::-1] if layer.go_backwards else y, *(part[None] for part in last)])


def test_bidirectional():
    layer = built(layers.Bidirectional(layers.LSTM(7, **EVERYTHING)))
    y, *last = as_numpy(layer(X))
    assert_close(from_keras(layer)(X), [y, np.stack(last[::2]), np.stack(last[1::2])])


@pytest.mark.parametrize("return_sequences", [True, False])
def test_a_backward_layer_is_refused_unless_the_caller_flips_it(return_sequences):
    layer = built(layers.RNN(layers.LSTMCell(7), return_sequences, go_backwards=True))
    for ignore in ([], ["initial_state"]):
        with pytest.raises(ValueError, match=r"ignore=\['go_backwards'\]"):
            from_keras(layer, ignore=ignore)
    y, _ = from_keras(layer, ignore=["go_backwards"])(X)
    assert_close(y[:, ::-1] if return_sequences else y[:, 0], as_numpy([layer(X)]))


STATEFUL = {"stateful": True, "return_sequences": True}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.GRU(7, **STATEFUL),
        lambda: layers.RNN([layers.GRUCell(7), layers.GRUCell(7)], **STATEFUL),
        lambda: layers.Bidirectional(layers.GRU(7, **STATEFUL)),
    ],
    ids=["layer", "stack", "bidirectional"],
)
def test_a_stateful_layer_is_refused_once_any_of_its_state_is_not_zero(make):
    layer = built(make())
    states = keras.tree.flatten(layer.states)
    assert_close(from_keras(layer)(X)[0], as_numpy([layer(X)]))

    for state in states[:-1]:  # which that call has set
        state.assign(np.zeros(state.shape))
    with pytest.raises(ValueError, match=r"stateful .* ignore=\['initial_state'\]"):
        from_keras(layer)
    state = np.stack([state.numpy() for state in states])
    assert_close(from_keras(layer, ignore=["initial_state"])(X, state)[0], as_numpy([layer(X)]))


@pytest.mark.parametrize(
    ("ignore", "error"),
    [
        (["go_backward"], ValueError),
        (["sequence_lens"], ValueError),
        ([["go_backwards"]], ValueError),
        ({"go_backwards": False}, TypeError),
        (True, TypeError),
    ],
)
def test_a_wrong_ignore(ignore, error):
    with pytest.raises(error, match="ignore must"):
        from_keras(built(layers.GRU(2)), ignore=ignore)


def test_an_import_goes_on_to_pytorch():
    assert to_torch(from_keras(built(layers.LSTM(7))))["weight_hh_l0"].shape == (28, 7)


@pytest.mark.parametrize("module", ["tf_keras.src.activations", "keras.src.activations"])
def test_the_hard_sigmoid_of_keras_2(module, monkeypatch):
    def hard_sigmoid(x):
        raise AttributeError("takes only TensorFlow's tensors")

    hard_sigmoid.__module__ = module
    layer = built(layers.LSTM(7))
    layer.cell.recurrent_activation = hard_sigmoid
    if module.startswith("keras."):
        monkeypatch.setitem(sys.modules, "keras", types.SimpleNamespace(__version__="2.15.0"))
    got = from_keras(layer).gate_activation(np.array([-3, 1, 2, 2.6], "float32"))
    assert_close(got, np.array([0, 0.7, 0.9, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 0.5}, "call's dropout argument"),
        ({"recurrent_dropout": 0.25}, "pass recurrent_dropout=0.25"),
    ],
)
def test_dropout_causes_a_warning(options, message):
    layer = built(layers.GRU(2, **options))
    with pytest.warns(UserWarning, match=message) as caught:
        from_keras(layer)
    assert [w.filename for w in caught if w.category is UserWarning] == [__file__]


def test_a_learned_state_kept_on_the_layer_is_not_dropped():
    layer = layers.GRU(2)
    layer.add_weight((3, 2), name="h0")
    with pytest.raises(ValueError, match=r"no standard layer has: \['h0'\]"):
        from_keras(built(layer))


class OwnCell(layers.GRUCell):
    pass


class Subclass(layers.GRU):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Dense(2), r"got keras\..*Dense"),
        (lambda: "model.keras", r"load_model\(path\)"),
        (lambda: pathlib.Path("model.h5"), r"load_model\(path\)"),
        (lambda: keras.Sequential([layers.GRU(2)]), "get_layer"),
        (lambda: Subclass(2), "got .*Subclass"),
        (lambda: built(layers.RNN(OwnCell(2))), "got .*OwnCell"),
        (lambda: built(layers.RNN([layers.GRUCell(2), layers.GRUCell(3)])), "share H"),
        (lambda: built(layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)])), "share one class"),
        (lambda: layers.LSTM(2), "no weights yet"),
        (lambda: built(layers.GRU(2, activation=lambda x: x)), "activation <lambda>"),
        (
            lambda: built(layers.Bidirectional(layers.GRU(2, return_sequences=True, unroll=True))),
            "zeroes the wrong steps .* unroll to False",
        ),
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
