"""Weights between networks and the layers' parameters."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, case

import jaxrnn
from jaxrnn.interop import from_parameters, to_cudnn, to_parameters, to_torch


@pytest.mark.parametrize("cell", ["lstm", "gru", "relu"])
def test_a_traced_round_trip(cell):
    extras = {"proj": 3, "peepholes": True} if cell == "lstm" else {}
    rnn = case(cell, layers=2, directions=2, **extras).rnn
    options = {"activation": rnn.activation}
    back = jax.jit(lambda rnn: from_parameters(to_parameters(rnn, ignore=[*options]), **options))(
        rnn
    )
    assert jax.tree.structure(back) == jax.tree.structure(rnn)
    assert_close(back, rnn, 0)


@pytest.mark.usefixtures("lenient_promotion")
def test_into_a_linen_layer_which_has_both_biases():
    layer, c = pytest.importorskip("jaxrnn.linen").GRU(7), case("gru", bias="hh")
    assert_close(layer.apply({"params": to_parameters(c.rnn)}, c.x), c.rnn(c.x))


@pytest.mark.usefixtures("lenient_promotion")
def test_out_of_an_nnx_layer():
    nnx, c = pytest.importorskip("flax.nnx"), case("gru")
    initialisers = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nnx.initializers.zeros)
    layer = pytest.importorskip("jaxrnn.nnx").GRU(4, 7, rngs=nnx.Rngs(0), **initialisers)
    nnx.update(layer, to_parameters(c.rnn))
    assert_close(jax.jit(from_parameters)(nnx.state(layer, nnx.Param)), c.rnn, 0)
    for convert in (to_torch, to_cudnn, to_parameters):
        with pytest.raises(TypeError, match=r"got jaxrnn\.nnx\.GRU; interop\.from_parameters"):
            convert(layer)


def test_a_network_without_w_ih():
    ((weights,),) = case("gru").rnn.layers
    rnn = jaxrnn.GRU([[dataclasses.replace(weights, w_ih=None)]])
    assert jax.tree.structure(from_parameters(to_parameters(rnn))) == jax.tree.structure(rnn)
    for convert in (to_torch, to_cudnn):
        with pytest.raises(ValueError, match="w_ih=None"):
            convert(rnn)


@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reverse", True),
        ("activation", "relu"),
        ("gate_activation", jax.nn.hard_sigmoid),
        ("gate_clip", 0.5),
        ("reset_after", False),
        ("repeat_on_skip", True),
    ],
)
def test_an_option_is_refused_unless_the_caller_gives_it_to_the_layer(name, value):
    c, lengths = case("gru"), np.array([2, 0, 5])
    rnn = dataclasses.replace(c.rnn, **{name: value})
    for ignore in ([], ["gate_clip" if name == "reverse" else "reverse"]):
        with pytest.raises(ValueError, match=rf"rnn has {name}=.* ignore=\['{name}'\]"):
            to_parameters(rnn, ignore=ignore)
    layer = pytest.importorskip("jaxrnn.linen").GRU(7, **{name: value})
    variables = {"params": to_parameters(rnn, ignore=[name])}
    assert_close(layer.apply(variables, c.x, lengths=lengths), rnn(c.x, lengths=lengths))


def test_a_default_under_another_name_is_no_option():
    rnn = case("gru").rnn
    same = dataclasses.replace(rnn, activation=jnp.tanh, gate_activation=jax.nn.sigmoid)
    assert_close(to_parameters(same), to_parameters(rnn), 0)
    with pytest.raises(ValueError, match=r"ignore must .* got \['layers'\]"):
        to_parameters(rnn, ignore=["layers"])


@pytest.mark.usefixtures("lenient_promotion")
def test_one_gate_needs_its_activation():
    c, layer = case("tanh"), pytest.importorskip("jaxrnn.linen").SimpleRNN(7, activation="relu")
    parameters = to_parameters(c.rnn)
    with pytest.raises(ValueError, match="activation='tanh' or 'relu'"):
        from_parameters(parameters, gate_clip=None)
    got = from_parameters(parameters, activation="relu")(c.x, c.state)
    assert_close(got, layer.apply({"params": parameters}, c.x, c.state))


def test_refusals():
    parameters = to_parameters(case("lstm", layers=2).rnn)
    for broken, message in [
        ({"params": parameters}, r"try parameters\['params'\]"),
        ({}, "w_ih_l0"),
        (parameters | {"gain_l0": np.ones(7)}, "gain_l0"),
        ({k: v for k, v in parameters.items() if k != "b_hh_l1"}, "lacks b_hh_l1"),
        (parameters | {"w_hh_l0": np.ones((7, 14))}, "w_hh_l0 must hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_parameters(broken)
    with pytest.raises(TypeError, match=r"must be a mapping, got jaxrnn\.GRU"):
        from_parameters(jaxrnn.GRU(()))
