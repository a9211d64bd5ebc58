"""Small ONNX models, and what onnxruntime makes of them."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper, numpy_helper = onnx.helper, onnx.numpy_helper


def model_of(nodes, arrays, outputs=("Y",), opset=17):
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "graph", [], results, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def by_onnxruntime(node, arrays):
    return onnxruntime.InferenceSession(
        model_of([node], arrays, node.output).SerializeToString()
    ).run(None, {})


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
