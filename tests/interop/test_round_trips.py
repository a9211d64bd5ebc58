"""Random networks through every format, and back."""

import copy
import dataclasses
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import COMMON_CELLS, assert_close, cast
from hypothesis import given
from hypothesis import strategies as st
from strategies import designs, grids, random_steps, seeds

import jaxrnn
from jaxrnn import interop

TYPES = ("float32", "bfloat16", "float16", "float64")
EVERYTHING = ("proj", "peepholes", "reverse", "reset_after", "gate_clip")


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [a.dtype for a in jax.tree.leaves(got)] == [a.dtype for a in jax.tree.leaves(want)]
    assert_close(got, want, 0)


def with_both_biases_or_none(rnn):
    def fill(w):
        if w.b_ih is None and w.b_hh is None:
            return w
        zeros = np.zeros_like(w.w_hh[0])
        return dataclasses.replace(
            w, **{b: zeros for b in ("b_ih", "b_hh") if getattr(w, b) is None}
        )

    return dataclasses.replace(rnn, layers=[list(map(fill, layer)) for layer in rnn.layers])


def plain_loop(design, c, *steps):
    return oracle.run(design.cell, *cast(c.args, "float64"), *steps, **design.options)


@given(designs(TYPES, variants=["proj"], layers=(1, 2, 3), cells=COMMON_CELLS), seeds)
def test_a_pytorch_module(design, seed):
    torch, c, n = pytest.importorskip("torch"), design.case(seed), design.sizes
    options = {"proj_size": n["proj"]} if "proj" in n else {}
    options |= {"nonlinearity": design.cell} if design.cell in ("tanh", "relu") else {}
    module = getattr(torch.nn, "RNN" if "nonlinearity" in options else design.cell.upper())(
        *(n["inputs"], n["hidden"], n["layers"]),
        bias=bool(n["bias"]),
        bidirectional=n["directions"] == 2,
        batch_first=True,
        dtype=torch.float64,
        **options,
    )
    arrays, x, state = jax.tree.map(
        torch.tensor, cast((interop.to_torch(c.rnn), c.x, c.state), "float64")
    )
    module.requires_grad_(False).load_state_dict(arrays)
    assert_close(jax.tree.map(torch.Tensor.numpy, module(x, state)), plain_loop(design, c), 1e-12)
    back = interop.from_torch(module.to(getattr(torch, n["dtype"])))
    assert_same(back, with_both_biases_or_none(c.rnn))


@given(designs(TYPES, variants=["proj"], layers=(1, 2, 3), cells=COMMON_CELLS), seeds)
def test_cudnns_vector(design, seed):
    rnn, like = design.case(seed).rnn, design.case(seed + 1, dtype="float32").rnn
    assert_same(interop.from_cudnn(jax.jit(interop.to_cudnn)(rnn), like), rnn)


def as_onnx(design, rnn):
    """One layer as a model, by ONNX's specification: its gates are i, o, f, c and z, r, h."""
    onnx = pytest.importorskip("onnx")
    order = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}.get(design.cell, [0])

    def gates(array):
        return np.concatenate(np.array(np.split(array.T, len(order)))[order])

    def inputs(w):
        arrays = {"W": gates(w.w_ih), "R": gates(w.w_hh)}
        arrays |= {} if w.b_ih is None else {"B": np.concatenate([gates(w.b_ih), gates(w.b_hh)])}
        return arrays | ({} if w.peepholes is None else {"P": w.peepholes[[0, 2, 1]].ravel()})

    (layer,) = rnn.layers
    arrays = jax.tree.map(lambda *directions: np.stack(directions), *map(inputs, layer))
    direction = "bidirectional" if len(layer) == 2 else "reverse" if rnn.reverse else "forward"
    attributes = {"direction": direction, "hidden_size": design.sizes["hidden"]}
    attributes |= {"clip": rnn.gate_clip} if rnn.gate_clip else {}
    attributes |= {"linear_before_reset": int(rnn.reset_after)} if design.cell == "gru" else {}
    attributes |= {"activations": ["Relu"] * len(layer)} if design.cell == "relu" else {}
    names = ["X", "W", "R", "B" * ("B" in arrays), *["", "", "", "P"] * ("P" in arrays)]
    operator = design.cell.upper() if len(order) > 1 else "RNN"
    node = onnx.helper.make_node(operator, names, ["Y"], **attributes)
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "graph", [], [], constants))
    return onnx.load_from_string(model.SerializeToString())


@given(designs(TYPES, variants=EVERYTHING[1:], layers=[1], cells=COMMON_CELLS), seeds)
def test_an_onnx_model(design, seed):
    rnn = with_both_biases_or_none(design.case(seed).rnn)
    (back,) = interop.from_onnx(as_onnx(design, rnn))
    assert_same(back, rnn)


@pytest.mark.slow
@given(
    designs(["float32"], variants=["reverse", "reset_after"], layers=[1], cells=COMMON_CELLS), seeds
)
def test_a_keras_layer(design, seed):
    os.environ["KERAS_BACKEND"] = "torch"
    pytest.importorskip("torch")
    layers, n = pytest.importorskip("keras").layers, design.sizes
    c = design.case(seed)
    rnn = with_both_biases_or_none(c.rnn)
    options = {"use_bias": bool(n["bias"]), "go_backwards": rnn.reverse, "return_sequences": True}
    if design.cell == "gru":
        layer = layers.GRU(n["hidden"], reset_after=rnn.reset_after, **options)
    elif design.cell == "lstm":
        layer = layers.LSTM(n["hidden"], **options)
    else:
        layer = layers.SimpleRNN(n["hidden"], activation=design.cell, **options)
    layer = layers.Bidirectional(layer) if n["directions"] == 2 else layer

    def in_keras_order(w):
        arrays = [w.w_ih, w.w_hh]
        if n["bias"]:
            apart = design.cell == "gru" and rnn.reset_after
            arrays.append(np.stack([w.b_ih, w.b_hh]) if apart else w.b_ih + w.b_hh)
        if design.cell != "gru":
            return arrays
        return [np.concatenate([z, r, h], -1) for r, z, h in (np.split(a, 3, -1) for a in arrays)]

    layer.build(c.x.shape)
    layer.set_weights([array for w in rnn.layers[0] for array in in_keras_order(w)])
    want, _ = plain_loop(design, c._replace(state=jax.tree.map(np.zeros_like, c.state)))
    assert_close(layer(c.x).detach().numpy(), want[:, ::-1] if rnn.reverse else want)
    assert_close(interop.from_keras(layer, ignore=["go_backwards"])(c.x)[0], want)


@pytest.mark.parametrize("activation", ["elu", jnp.tanh, jax.nn.relu, jax.nn.gelu])
@given(designs(TYPES, variants=EVERYTHING), st.integers(2, pickle.HIGHEST_PROTOCOL), seeds)
def test_a_pickle(activation, design, protocol, seed):
    rnn = dataclasses.replace(design.case(seed).rnn, activation=activation)
    assert_same(pickle.loads(pickle.dumps(rnn, protocol)), rnn)
    assert_same(copy.deepcopy(copy.copy(rnn)), rnn)


@pytest.mark.slow
@given(designs(variants=["proj", "reverse"], layers=[1]), grids(30), seeds)
def test_an_exported_program(design, grid, seed):
    pytest.importorskip("flatbuffers")
    c, (b, t) = design.case(seed, batch=grid[0], steps=grid[1]), jax.export.symbolic_shape("b, t")
    steps, real = random_steps({"lengths", "mask", "resets"}, *grid, seed)

    def symbolic(array, *leading):
        return jax.ShapeDtypeStruct(leading + array.shape[len(leading) :], array.dtype)

    exported = jaxrnn.export(jax.jit(lambda x, state, steps: c.rnn(x, state, **steps)))(
        symbolic(c.x, b, t),
        jax.tree.map(lambda part: symbolic(part, len(part), b), c.state),
        {name: symbolic(array, *(b, t)[: array.ndim]) for name, array in steps.items()},
    )
    got = jax.export.deserialize(exported.serialize()).call(c.x, c.state, steps)
    tolerance = 2e-5 if design.sizes["dtype"] == "float32" else 1e-12
    assert_close(got, plain_loop(design, c, real, steps["resets"]), tolerance)
