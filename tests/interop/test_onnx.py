"""ONNX's operators and models, against its node tests and onnxruntime."""

import importlib
import pickle

import jax
import numpy as np
import pytest
from cases import assert_close
from onnx_models import (
    by_onnxruntime,
    helper,
    model_of,
    numpy_helper,
    onnx,
    onnxruntime,
    random_node,
)

from jaxrnn.interop import from_onnx, run_onnx_node

STORED = ["initial_state", "sequence_lens"]  # as in a model of `random_node`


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
    imported = from_onnx(model_of([node], arrays), return_states=True, ignore=["sequence_lens"])
    ((rnn, state),) = pickle.loads(pickle.dumps(imported))
    y, _ = rnn(arrays["X"], state, lengths=arrays.get("lens"), time_major=True)
    assert_close(y, want[0].swapaxes(1, 2).reshape(5, 3, -1))


def test_the_batch_major_layout():
    node, arrays = random_node("LSTM", absent=["P"], **BOTH)
    y, *state = by_onnxruntime(node, arrays)
    node.attribute.append(helper.make_attribute("layout", 1))
    arrays |= {name: arrays[name].swapaxes(0, 1) for name in "Xhc"}
    got = run_onnx_node(node, [arrays.get(name) for name in node.input])
    assert_close(got, [y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in state)])


def test_subgraphs_and_computed_weights(tmp_path):
    node, arrays = random_node("GRU", absent=["lens", "h"])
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
        ([helper.make_node("RNN", ["X", "W", "R"], ["Y"], clip="high")], "not valid in opset 17"),
        ([helper.make_node("RNN", ["X", "W", "lens"], ["Y"])], "R of RNN node must be float"),
        (
            [
                helper.make_node("Neg", ["V"], ["V"]),
                helper.make_node("RNN", ["X", "V", "R"], ["Y"]),
            ],
            "W of RNN node is computed in a cycle",
        ),
        (
            [
                helper.make_node("Reshape", ["W", "lens"], ["V"]),
                helper.make_node("RNN", ["X", "V", "R"], ["Y"]),
            ],
            "W of RNN node comes from Reshape node, which failed",
        ),
    ],
)
def test_refusals(nodes, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model_of(nodes, random_node("RNN")[1]))


def with_a_state_for_any_batch(first):
    """As PyTorch exports `h0.expand(-1, x.size(1), -1)`."""
    node, arrays = random_node("LSTM", absent=["lens", "c", "P"])
    x, _ = arrays.pop("X"), arrays.pop("h")
    arrays |= {"first": first, "one": np.array([1]), "width": np.array([7])}
    nodes = [
        helper.make_node("Relu", ["input"], ["X"]),
        helper.make_node("Shape", ["X"], ["sizes"]),
        helper.make_node("Gather", ["sizes", "one"], ["batch"]),
        helper.make_node("Concat", ["one", "batch", "width"], ["shape"], axis=0),
        helper.make_node("Expand", ["first", "shape"], ["h"]),
        node,
    ]
    model = model_of(nodes, arrays)
    given = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["T", "B", 4])
    model.graph.input.append(given)
    return model, abs(x)


def test_a_learned_state_for_any_batch():
    model, x = with_a_state_for_any_batch(np.linspace(-1, 1, 7, dtype="float32"))
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input": x})
    ((rnn, state),) = from_onnx(model, return_states=True)
    assert [part.shape for part in state] == [(1, 1, 7)] * 2
    assert_close(rnn(x, [part.repeat(3, 1) for part in state], time_major=True)[0], want[:, 0])
    with pytest.raises(ValueError, match="return_states=True"):
        from_onnx(model)

    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ValueError, match=r"cannot be read .* ignore=\['initial_state'\]"):
        from_onnx(model)
    assert_close(from_onnx(model, ignore=["initial_state"]), [rnn], 0)
    with pytest.raises(ValueError, match="initial_h of LSTM node"):
        from_onnx(model, return_states=True)


def test_a_zero_state_or_an_input_is_no_stored_state():
    zero, _ = with_a_state_for_any_batch(np.zeros(7, "float32"))
    zero.graph.input[0].type.tensor_type.ClearField("shape")
    given, _ = with_a_state_for_any_batch(np.ones(7, "float32"))
    given.graph.node[-2].input[0] = "input"
    for model in (zero, given):
        assert len(from_onnx(model)) == 1
        assert from_onnx(model, return_states=True)[0][1] is None


@pytest.mark.parametrize(
    ("operator", "absent", "name"),
    [
        ("GRU", ["lens"], "initial_state"),
        ("LSTM", ["lens", "h"], "initial_state"),
        ("RNN", ["h"], "sequence_lens"),
    ],
)
def test_what_a_model_stores_is_refused_unless_the_caller_passes_it(operator, absent, name):
    node, arrays = random_node(operator, absent, direction="reverse")
    model = model_of([node], arrays)
    for ignore in ([], set(STORED) - {name}):
        with pytest.raises(ValueError, match=rf"{operator} node stores .* ignore=\['{name}'\]"):
            from_onnx(model, ignore=ignore)
    (rnn,) = from_onnx(model, ignore=[name])
    state = (np.zeros_like(arrays["c"]), arrays["c"]) if "c" in arrays else arrays.get("h")
    y, _ = rnn(arrays["X"], state, lengths=arrays.get("lens"), time_major=True)
    assert_close(y, by_onnxruntime(node, arrays)[0][:, 0])
    with pytest.raises(ValueError, match=r"ignore must .* got \['initial_h'\]"):
        from_onnx(model, ignore=["initial_h"])


def choice_of(name):
    branch = model_of([helper.make_node("Identity", [name], ["chosen"])], {}, ["chosen"]).graph
    return helper.make_node("If", ["input"], ["h"], then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    "maker",
    [
        helper.make_node("Expand", ["first", "input"], ["h"]),
        helper.make_node("Tile", ["first", "input"], ["h"]),
        helper.make_node("CastLike", ["first", "input"], ["h"]),
        choice_of("first"),
    ],
    ids=lambda node: node.op_type,
)
def test_a_state_is_stored_though_an_input_shapes_or_chooses_it(maker):
    node, arrays = random_node("GRU", absent=["lens"])
    first = arrays.pop("h")
    with pytest.raises(ValueError, match="stores an initial state"):
        from_onnx(model_of([maker, node], arrays | {"first": first}))
    for model in (
        model_of([maker, node], arrays | {"first": np.zeros_like(first)}),
        model_of([maker, node], arrays),  # in which "first" is an input
    ):
        assert from_onnx(model, return_states=True)[0][1] is None


def test_a_batch_major_state_and_stored_lengths():
    node, arrays = random_node("GRU", layout=1, **BOTH)
    model = model_of([node], arrays | {"h": arrays["h"].swapaxes(0, 1)})
    with pytest.raises(ValueError, match="sequence_lens, as 'lens'"):
        from_onnx(model, return_states=True)
    assert_close(from_onnx(model, return_states=True, ignore=STORED)[0][1], arrays["h"], 0)


def test_a_file_in_onnxruntimes_own_format(tmp_path):
    node, arrays = random_node("RNN")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model_of([node], arrays).SerializeToString(), options)
    with pytest.raises(ValueError, match=r"ORT format.* pass the \.onnx file"):
        from_onnx(tmp_path / "model.ort")


@pytest.mark.parametrize("name", ["a.onnx", "a.json", "a.textproto", "a.onnxtxt"])
@pytest.mark.parametrize("data", [b"", b'{"hidden_size": 3}', b"PK\3\4\xff"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_file_that_is_no_model(tmp_path, name, data):
    with pytest.raises(FileNotFoundError):
        from_onnx(tmp_path / name)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match="is not an ONNX model"):
        from_onnx(tmp_path / name)


def test_external_data(tmp_path):
    node, arrays = random_node("RNN", absent=["lens", "h"])
    want, path = from_onnx(model := model_of([node], arrays)), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_close(from_onnx(path), want, 0)
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match="external data"):
        from_onnx(path)
    with pytest.raises(ValueError, match="'W', which is unreadable"):
        from_onnx(onnx.load(path, load_external_data=False))
