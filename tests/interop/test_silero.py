"""A real trained model: the LSTM of the voice detector in the `silero-vad` package."""

import importlib.metadata
import os

import numpy as np
import pytest
from cases import assert_close
from onnx_models import by_onnxruntime, onnx

from jaxrnn.interop import from_onnx, from_torch


@pytest.fixture(scope="module")
def data():
    try:
        return importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data")
    except importlib.metadata.PackageNotFoundError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs silero-vad")


def test_both_files_match_onnxruntime(data):
    from safetensors.numpy import load_file

    path = data / "silero_vad_16k_sequence.onnx"
    graph = onnx.load(path).graph
    (node,) = (node for node in graph.node if node.op_type == "LSTM")
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    arrays = {name: onnx.numpy_helper.to_array(tensors[name]) for name in node.input[1:4]}
    rng = np.random.default_rng(0)
    x, h, c = (rng.uniform(0, 0.5, (n, 3, 128)).astype("float32") for n in (20, 1, 1))
    arrays |= {node.input[0]: x, node.input[5]: h, node.input[6]: c}
    y, *state = by_onnxruntime(node, arrays)

    (from_graph,) = from_onnx(path)
    from_tensors = from_torch(load_file(data / "silero_vad_16k.safetensors"), prefix="lstm_cell.")
    for rnn in (from_graph, from_tensors):
        assert_close(rnn(x, (h, c), time_major=True), [y[:, 0], *state], 1e-5)


def test_the_file_without_an_lstm_node_is_refused(data):
    with pytest.raises(ValueError, match="no recurrent node"):
        from_onnx(data / "silero_vad.onnx")
