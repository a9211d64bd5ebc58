"""The whole-sequence layers of the three libraries."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, case, cast
from flax import nnx

import jaxrnn.linen
import jaxrnn.nnx

NAMES = {
    "weight_ih": "w_ih",
    "weight_hh": "w_hh",
    "bias_ih": "b_ih",
    "bias_hh": "b_hh",
    "weight_hr": "w_proj",
}
CLASSES = {"lstm": "LSTM", "gru": "GRU", "relu": "SimpleRNN"}
KEY = jax.random.key(0)

pytestmark = pytest.mark.usefixtures("lenient_promotion")


# Each gives the parameters' shapes by name, and apply(parameters, dropout seed, *arguments).
def in_linen(name, x, **settings):
    layer = getattr(jaxrnn.linen, name)(7, **settings)

    def apply(parameters, seed, *args, **kwargs):
        return layer.apply(
            {"params": parameters}, *args, rngs={"dropout": jax.random.key(seed)}, **kwargs
        )

    return jax.eval_shape(layer.init, KEY, x)["params"], apply


def in_nnx(name, x, **settings):
    layer = nnx.eval_shape(lambda: getattr(jaxrnn.nnx, name)(4, 7, rngs=nnx.Rngs(0), **settings))

    def apply(parameters, seed, *args, **kwargs):
        nnx.update(layer, parameters)
        return layer(*args, rngs=nnx.Rngs(seed), **kwargs)

    return nnx.to_pure_dict(nnx.state(layer, nnx.Param)), apply


def in_haiku(name, x, **settings):
    hk = pytest.importorskip("haiku")
    layer = getattr(importlib.import_module("jaxrnn.haiku"), name)
    model = hk.transform(lambda *args, **kwargs: layer(7, name="rnn", **settings)(*args, **kwargs))

    def apply(parameters, seed, *args, **kwargs):
        return model.apply({"rnn": parameters}, jax.random.key(seed), *args, **kwargs)

    return jax.eval_shape(model.init, KEY, x)["rnn"], apply


every_library = pytest.mark.parametrize("library", [in_linen, in_nnx, in_haiku])


def parameters_of(c):
    def renamed(key):
        stem, mark, rest = key.rpartition("_l")
        return NAMES.get(stem, stem) + mark + rest

    return {renamed(k): v.T if k.startswith("weight") else v for k, v in c.weights.items()}


@every_library
@pytest.mark.parametrize(
    ("cell", "sizes", "settings", "formula"),
    [
        ("lstm", {"layers": 2, "directions": 2}, {"num_layers": 2, "bidirectional": True}, {}),
        ("lstm", {"proj": 3, "peepholes": True}, {"proj_size": 3, "peepholes": True}, {}),
        ("gru", {}, {}, {"reset_after": False, "reverse": True}),
        ("relu", {}, {"activation": "relu"}, {}),
    ],
)
def test_parameters_and_values(library, cell, sizes, settings, formula):
    c, lengths = case(cell, **sizes), np.array([2, 0, 5])
    shapes, apply = library(CLASSES[cell], c.x, **settings, **formula)
    parameters = parameters_of(c)
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, parameters)
    want = oracle.run(cell, *cast(c.args, "float64"), np.arange(5) < lengths[:, None], **formula)
    assert_close(apply(parameters, 0, c.x, c.state, lengths=lengths), want)


@every_library
def test_dropout(library):
    c = case("gru", layers=2)
    _, apply = library("GRU", c.x, num_layers=2, dropout=0.5)
    first, again, other = (apply(parameters_of(c), seed, c.x)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again) and np.abs(first - other).max() > 0.01
    assert_close(apply(parameters_of(c), 1, c.x, deterministic=True), c.rnn(c.x), 0)
    assert_close(apply(parameters_of(c), 1, c.x, key=KEY), c.rnn(c.x, dropout=0.5, key=KEY), 0)


@every_library
def test_recurrent_dropout_on_one_layer(library):
    c = case("gru")
    _, apply = library("GRU", c.x, recurrent_dropout=0.5)
    want = c.rnn(c.x, recurrent_dropout=0.5, key=KEY)
    assert_close(apply(parameters_of(c), 1, c.x, key=KEY), want, 0)
    assert np.abs(apply(parameters_of(c), 1, c.x)[0] - c.rnn(c.x)[0]).max() > 0.01
    assert_close(apply(parameters_of(c), 1, c.x, deterministic=True), c.rnn(c.x), 0)


def test_a_step_from_the_initial_state_in_each_library():
    c, hk = case("lstm", steps=1), pytest.importorskip("haiku")
    parameters, zeros = parameters_of(c), jax.tree.map(np.zeros_like, c.state)
    y, state = oracle.run("lstm", *cast((c.weights, c.x, zeros), "float64"))

    def step(layer):
        return layer.step(c.x[:, 0], layer.initial_state(3))

    in_nnx = jaxrnn.nnx.LSTM(4, 7, rngs=nnx.Rngs(0))
    nnx.update(in_nnx, parameters)
    in_haiku = hk.transform(lambda: step(importlib.import_module("jaxrnn.haiku").LSTM(7, name="a")))
    in_linen = jaxrnn.linen.LSTM(7)
    assert_close(in_linen.initial_state(3), zeros, 0)  # with no parameters
    got = step(in_nnx), in_haiku.apply({"a": parameters}, None)
    got += (in_linen.apply({"params": parameters}, method=step),)
    assert_close(got, [(y[:, 0], state)] * 3)


def test_initialisers_keep_their_sharding_and_draw_each_gate_anew():
    import flax.linen as nn

    whole = nn.initializers.constant(np.arange(21.0))
    boxed = nn.with_partitioning(nn.initializers.orthogonal(), (None, "model"))
    layer = jaxrnn.linen.GRU(7, recurrent_kernel_init=boxed, bias_init=whole)
    parameters = layer.init(KEY, case("gru").x)["params"]
    assert parameters["w_hh_l0"].names == (None, "model")
    gates = np.split(parameters["w_hh_l0"].value, 3, 1)
    assert_close([gate @ gate.T for gate in gates], [np.eye(7)] * 3)
    assert np.abs(gates[0] - gates[1]).max() > 0.1
    assert_close(parameters["b_ih_l0"] + parameters["b_hh_l0"], np.arange(21.0), 0)

    matrix = np.arange(84.0).reshape(4, 21)
    layer = jaxrnn.linen.GRU(7, kernel_init=nn.initializers.constant(matrix))
    assert_close(layer.init(KEY, case("gru").x)["params"]["w_ih_l0"], matrix, 0)

    tagged = nnx.with_metadata(nnx.initializers.ones, tag="kept")
    layer = jaxrnn.nnx.GRU(4, 7, kernel_init=tagged, rngs=nnx.Rngs(0))
    assert (layer.w_ih_l0.tag, layer.w_ih_l0.shape) == ("kept", (4, 21))


def initial_parameters(library, bias_init, **settings):
    """Returns what an LSTM layer of that library starts with. `bias_init` takes no key."""
    x = case("lstm").x
    if library == "haiku":
        hk, layer = pytest.importorskip("haiku"), importlib.import_module("jaxrnn.haiku").LSTM
        model = hk.transform(lambda: layer(7, b_init=bias_init, name="rnn", **settings)(x))
        return jax.jit(model.init)(KEY)["rnn"]
    settings |= {"bias_init": lambda key, shape, dtype: bias_init(shape, dtype)}
    if library == "linen":
        return jax.jit(jaxrnn.linen.LSTM(7, **settings).init)(KEY, x)["params"]
    layer = jaxrnn.nnx.LSTM(4, 7, rngs=nnx.Rngs(0), **settings)
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


@pytest.mark.parametrize("library", ["linen", "nnx", "haiku"])
def test_the_bias_initialiser_gets_the_whole_bias_and_nothing_else(library):
    def open_forget_gate(shape, dtype):
        return jnp.full(shape, 0.25, dtype).at[7:14].set(1)

    parameters = initial_parameters(library, open_forget_gate, bidirectional=True, peepholes=True)
    for suffix in ("_l0", "_l0_reverse"):
        bias = parameters[f"b_ih{suffix}"] + parameters[f"b_hh{suffix}"]
        assert_close(bias, np.repeat([0.25, 1, 0.25, 0.25], 7), 0)
        assert_close(parameters[f"peepholes{suffix}"], np.zeros((3, 7)), 0)


@every_library
def test_types(library):
    c = case("gru")
    shapes, apply = library("GRU", c.x, dtype=jnp.float16, param_dtype=jnp.bfloat16)
    assert {leaf.dtype for leaf in shapes.values()} == {jnp.dtype("bfloat16")}
    y, h = apply(cast(parameters_of(c), "bfloat16"), 0, c.x)
    assert y.dtype == h.dtype == jnp.float16


@every_library
@pytest.mark.parametrize(
    ("name", "value"),
    [("dropout", 1.5), ("num_layers", 0), ("param_dtype", int), ("peepholes", True)],
)
def test_bad_settings(library, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        library("GRU", case("gru").x, **{name: value})


def test_nnx_modes_initialisers_and_key_stream():
    ones = nnx.initializers.ones
    layer = jaxrnn.nnx.GRU(4, 7, num_layers=2, dropout=0.5, bias_init=ones, rngs=nnx.Rngs(0))
    w_hh, x = layer.w_hh_l1[...], case("gru").x
    assert np.all(layer.b_ih_l0[...] + layer.b_hh_l0[...] == 1)
    assert_close([gate @ gate.T for gate in np.split(w_hh, 3, 1)], [np.eye(7)] * 3)
    run = nnx.jit(lambda layer: layer(x)[0])
    assert not np.array_equal(run(layer), run(layer))
    layer.eval()
    assert np.array_equal(run(layer), run(layer))


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [("nnx", "flax", "flax"), ("linen", "flax", "flax"), ("haiku", "haiku", "haiku")],
)
def test_a_missing_library_names_its_extra(module, library, extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"jaxrnn.{module}", raising=False)
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"jaxrnn\[{extra}\]"):
        importlib.import_module(f"jaxrnn.{module}")
