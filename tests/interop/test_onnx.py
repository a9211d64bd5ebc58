"""ONNX's operators and models, against its node tests and onnxruntime."""

import importlib
import pickle

import jax
import numpy as np
import pytest
from cases import assert_close
from onnx_models import by_onnxruntime, helper, model_of, numpy_helper, onnx

from jaxrnn.interop import from_onnx, run_onnx_node


def test_the_node_tests():
    # `collect_testcases` would also build every other operator's cases, which takes minutes.
    package = importlib.import_module("onnx.backend.test.case.node")
    for operator in ("lstm", "gru", "rnn"):
        importlib.import_module(f"{package.__name__}.{operator}")
    assert len(package._NodeTestCases) >= 18
    for test in package._NodeTestCases:
        (node,), ((inputs, want),) = test.model.graph.node, test.data_sets
        given = iter(inputs)
        got = jax.jit(lambda *a, node=node: run_onnx_node(node, a))(
            *[next(given) if name else None for name in node.input]
        )
        assert_close([array for name, array in zip(node.output, got, strict=True) if name], want)


def random_node(operator, absent=(), **attributes):
    rng, d = np.random.default_rng(0), 1 + (attributes.get("direction") == "bidirectional")
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator] * 7
    shapes = {
        "X": (5, 3, 4),
        "W": (d, rows, 4),
        "R": (d, rows, 7),
        "B": (d, 2 * rows),
        "lens": (),
        "h": (d, 3, 7),
    }
    shapes |= {"c": (d, 3, 7), "P": (d, 21)} if operator == "LSTM" else {}
    arrays = {
        name: rng.uniform(-0.6, 0.6, shape).astype("float32") for name, shape in shapes.items()
    }
    arrays["lens"] = np.array([5, 0, 2], "int32")
    names = ["" if name in absent else name for name in arrays]
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (operator == "LSTM")]
    node = helper.make_node(operator, names, outputs, hidden_size=7, **attributes)
    return node, {name: arrays[name] for name in names if name}


BOTH = {"direction": "bidirectional"}
REPRESENTABLE = [
    ("LSTM", {"absent": ["P"], **BOTH}),
    ("LSTM", {"direction": "reverse", "clip": 0.5, "input_forget": 1}),
    (
        "LSTM",
        {
            "absent": ["B", "c"],
            "activations": ["HardSigmoid", "Softsign", "Softsign"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
        },
    ),
    ("GRU", {"linear_before_reset": 1, **BOTH}),
    ("GRU", {"absent": ["lens", "h"], "clip": 0.4}),
    ("RNN", {"activations": ["Relu"], "direction": "reverse"}),
]
ONLY_AS_NODES = [
    (
        "LSTM",
        {
            "activations": ["Sigmoid", "Elu", "ScaledTanh"],
            "activation_alpha": [0.7, 1.2],
            "activation_beta": [0.8],
        },
    ),
    ("LSTM", {"activations": ["Softsign", "Tanh", "Tanh"], "input_forget": 1}),
    (
        "GRU",
        {
            "activations": ["Sigmoid", "LeakyRelu", "Affine", "ThresholdedRelu"],
            "activation_alpha": [0.1, 0.3, 0.2],
            "activation_beta": [0.4],
            **BOTH,
        },
    ),
    ("RNN", {"activations": ["Softplus", "Tanh"], "clip": 0.6, **BOTH}),
]


@pytest.mark.parametrize(("operator", "settings"), REPRESENTABLE + ONLY_AS_NODES)
def test_against_onnxruntime(operator, settings):
    node, arrays = random_node(operator, **settings)
    want = by_onnxruntime(node, arrays)
    assert_close(
        jax.jit(lambda a: run_onnx_node(node, [a.get(name) for name in node.input]))(arrays), want
    )

    if (operator, settings) in ONLY_AS_NODES:
        with pytest.raises(ValueError, match=f"{operator} node has .* only run_onnx_node"):
            from_onnx(model_of([node], arrays))
        return
    (rnn,) = pickle.loads(pickle.dumps(from_onnx(model_of([node], arrays))))
    state = [arrays.get(name, np.zeros_like(want[1])) for name in "hc"]
    y, _ = rnn(
        arrays["X"],
        state if operator == "LSTM" else state[0],
        lengths=arrays.get("lens"),
        time_major=True,
    )
    assert_close(y, want[0].swapaxes(1, 2).reshape(5, 3, -1))


def test_the_batch_major_layout():
    node, arrays = random_node("LSTM", absent=["P"], **BOTH)
    y, *state = by_onnxruntime(node, arrays)
    node.attribute.append(helper.make_attribute("layout", 1))
    arrays |= {name: arrays[name].swapaxes(0, 1) for name in "Xhc"}
    got = run_onnx_node(node, [arrays.get(name) for name in node.input])
    assert_close(got, [y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in state)])


def test_subgraphs_and_computed_weights(tmp_path):
    node, arrays = random_node("GRU")
    (want,) = from_onnx(model_of([node], arrays))
    constant = helper.make_node(
        "Constant", [], ["flipped"], value=numpy_helper.from_array(arrays.pop("W").T)
    )
    branch = model_of([helper.make_node("Transpose", ["flipped"], ["W"]), node], {}).graph
    choice = helper.make_node("If", ["flag"], ["Y"], then_branch=branch, else_branch=branch)
    onnx.save(model_of([constant, choice], arrays), tmp_path / "model.onnx")
    assert_close(from_onnx(tmp_path / "model.onnx"), [want, want], 0)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([helper.make_node("Relu", ["X"], ["Y"])], "no recurrent node"),
        (
            [helper.make_node("DynamicQuantizeLSTM", ["X"], ["Y"], domain="com.microsoft")],
            "DynamicQuantizeLSTM",
        ),
        (
            [
                helper.make_node("DequantizeLinear", ["q", "s"], ["V"]),
                helper.make_node("RNN", ["X", "V", "R"], ["Y"]),
            ],
            "W of RNN node comes from DequantizeLinear",
        ),
        ([helper.make_node("RNN", ["X", "W", "given"], ["Y"])], "R of RNN node is not a constant"),
        ([helper.make_node("GRU", ["X", "W", "R"], ["Y"])], "W of GRU node must have shape"),
        (
            [helper.make_node("RNN", ["X", "W", "R"], ["Y"], activations=["Mish"])],
            "unknown activation",
        ),
        ([helper.make_node("RNN", ["X", "W", "R"], ["Y"], input_forget=1)], "unknown attributes"),
    ],
)
def test_refusals(nodes, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model_of(nodes, random_node("RNN")[1]))
