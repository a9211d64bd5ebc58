"""A source that is changed at random is imported right, or refused with a `ValueError`.

The caller makes up for nothing, and a warning excuses nothing: an import that warns must be shown
to be right.
"""

import collections
import contextlib
import os
import random
import warnings

import jax
import numpy as np
import pytest
from cases import assert_close
from onnx_models import helper, model_of, onnxruntime, random_node

from jaxrnn.interop import from_keras, from_onnx, from_torch

os.environ["KERAS_BACKEND"] = "torch"
torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")  # [T, B, I]
NAMES = ["gain", "bias", "bias_n", "weight_ih", "bias_hh", "weight_hr_l0", "weight_hh_l0_raw"]
NAMES += ["bias_ih_l0", "bias_hh_l1", "weight_ih_l2", "weight_hh_l0_reverse"]


def torch_module(rng):
    torch.manual_seed(rng.randrange(2**32))
    return rng.choice([
        lambda: torch.nn.LSTM(4, 7, proj_size=3),
        lambda: torch.nn.GRU(4, 7, 2, bias=False),
        lambda: torch.nn.RNN(4, 7, bidirectional=True),
        lambda: torch.nn.RNN(4, 7, nonlinearity="relu"),
        lambda: torch.nn.RNNCell(4, 7),
    ])().requires_grad_(False)  # fmt: skip


def by_torch(module):
    if not isinstance(module, torch.nn.RNNCell):
        return module(torch.from_numpy(X))[0].numpy()
    h = None
    return np.stack([h := module(x, h) for x in torch.from_numpy(X)])


def change_a_tensor(rng, tensors):
    """Adds, drops or renames one."""
    old, new = rng.choice(sorted(tensors)), rng.choice([n for n in NAMES if n not in tensors])
    kind = rng.choice(["add", "drop", "rename"])
    tensor = tensors[old] if kind == "add" else tensors.pop(old)
    if kind != "drop":
        tensors[new] = tensor
    return kind, old, new


def a_state_dict(rng):
    module = torch_module(rng)
    tensors = module.state_dict()
    change = change_a_tensor(rng, tensors) if rng.random() < 0.8 else None
    return change, lambda: by_torch(module), lambda: (from_torch(tensors), None)


def a_module(rng):
    module = torch_module(rng)
    forward = module.forward
    name, value = change = rng.choice([
        *[("tensor", None)] * 6,
        ("hook", lambda _, arguments: (2 * arguments[0], *arguments[1:])),
        ("forward", lambda x, *state: forward(-x, *state)),
        ("nonlinearity", "relu"),
        ("mode", "RNN_RELU"),
        ("bias", False),
        ("bias_hh", None),
        ("bidirectional", False),
        ("num_layers", 1),
        ("dropout", 0.5),
    ])  # fmt: skip
    if name == "tensor":
        tensors = dict(module.named_parameters())
        change = kind, old, new = change_a_tensor(rng, tensors)
        if kind != "add":
            delattr(module, old)
        if kind != "drop":
            setattr(module, new, tensors[new])
    elif name == "hook":
        module.register_forward_pre_hook(value)
    else:
        setattr(module, name, value)
    return change, lambda: by_torch(module.eval()), lambda: (from_torch(module), None)


def an_onnx_model(rng):
    """Its W comes from operators whose spelling changes with the opset."""
    absent = ["P", *rng.choice([["lens", "h", "c"], ["lens"], ["lens", "h"], ["h", "c"]])]
    node, arrays = random_node(rng.choice(["LSTM", "RNN"]), absent)
    arrays |= {"V": arrays.pop("W")[0], "axes": np.array([0])}
    opset = rng.randrange(7, 23)
    is_old = (opset < 13) != (rng.random() < 0.1)
    inputs, axes = (["V"], {"axes": [0]}) if is_old else (["V", "axes"], {})
    nodes = [helper.make_node("Unsqueeze", inputs, ["U"], **axes), node]
    nodes.insert(1, helper.make_node(rng.choice(["Neg", "Neg", "Softmax"]), ["U"], ["W"]))
    kind = change = rng.choice(["tensor", "attribute", "input", "nothing"])
    if kind == "tensor":
        change = change_a_tensor(rng, arrays)
    elif kind == "input":
        node.input[rng.randrange(1, len(node.input))] = rng.choice(["", "B", "h"])
    elif kind == "attribute":
        settings = [("clip", 0.5), ("clip", 1), ("direction", "reverse"), ("gain", 2.0)]
        change = rng.choice([*settings, ("direction", "bidirectional"), ("input_forget", 1)])
        node.attribute.append(helper.make_attribute(*change))
    model = model_of(nodes, arrays | {"X": X}, opset=opset)

    def by_onnxruntime():
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return session.run(None, {})[0][:, 0]

    change = opset, absent, nodes[1].op_type, change
    if rng.random() < 0.5:
        return change, by_onnxruntime, lambda: from_onnx(model, return_states=True)[0]
    return change, by_onnxruntime, lambda: (from_onnx(model)[0], None)


def a_keras_layer(rng):
    cell = rng.choice([keras.layers.GRUCell, keras.layers.SimpleRNNCell])(7)
    layer = keras.layers.RNN(cell, return_sequences=True, stateful=rng.random() < 0.2)
    x = X.swapaxes(0, 1)
    layer.build(x.shape)
    draws = np.random.default_rng(rng.randrange(2**32))
    layer.set_weights([draws.uniform(-0.6, 0.6, w.shape) for w in layer.weights])
    call = cell.call
    change = rng.choice([
        (layer, "go_backwards", True),
        (layer, "unroll", True),
        (cell, "activation", keras.activations.relu),
        (cell, "activation", keras.ops.sin),
        (cell, "call", lambda x, state, training=False: call(-x, state)),
        (cell, "kernel", 2 * cell.kernel.value.detach()),
        (cell, "bias", None),
        (cell, "use_bias", False),
        (cell, "reset_after", False),
        (cell, "recurrent_dropout", 0.5),
        (cell, "gain", cell.kernel.value.detach()),
    ])  # fmt: skip
    object.__setattr__(*change)

    def by_keras():
        return layer(x).detach().numpy().swapaxes(0, 1)

    return change, by_keras, lambda: (from_keras(layer), None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "count"),
    [(a_state_dict, 200), (a_module, 200), (an_onnx_model, 100), (a_keras_layer, 60)],
)
def test_right_or_refused(changed, count):
    outcomes = collections.Counter()
    for seed in range(count):
        change, run_source, do_import = changed(random.Random(seed))
        try:
            with warnings.catch_warnings(
                record=True, action="always", category=UserWarning
            ) as told:
                rnn, state = do_import()
        except ValueError:
            outcomes["refused"] += 1
            continue
        want = None
        with contextlib.suppress(Exception):  # a broken source has no output to differ from
            want = run_source()
        try:
            if want is None:
                assert not told, f"{told[0].message}, and nothing shows the result to be right"
            else:
                outcomes["right"] += 1
                assert_close(jax.jit(call)(rnn, state), want)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {change}")
            raise
    assert outcomes["refused"] and outcomes["right"], outcomes


def call(rnn, state):
    return rnn(X, state, time_major=True)[0]
