"""Conversions to and from PyTorch, and agreement with `torch.nn`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, build, case

import jaxrnn
from jaxrnn.interop import from_torch, to_torch

torch = pytest.importorskip("torch")
nn = torch.nn


def as_numpy(tree):
    return jax.tree.map(lambda tensor: tensor.detach().double().numpy(), tree)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"proj_size": 3}),
        ("GRU", {"num_layers": 2}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True, "bias": False}),
        ("RNN", {}),
    ],
)
def test_packed_sequences_and_gradients_agree(name, options):
    torch.manual_seed(0)
    module, lengths = getattr(nn, name)(4, 7, **options).double(), [2, 5, 3]
    rnn = from_torch(module)
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    state = jax.tree.map(lambda a: torch.randn(a.shape).double(), rnn.initial_state(3))
    y, final = module(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    outputs = nn.utils.rnn.pad_packed_sequence(y)[0], final
    sum(part.sin().sum() for part in jax.tree.leaves(outputs)).backward()

    def loss(rnn):
        outputs = rnn(*as_numpy((x, state)), lengths=lengths, time_major=True)
        return sum(jnp.sin(part).sum() for part in jax.tree.leaves(outputs)), outputs

    gradient, got = jax.jit(jax.grad(loss, has_aux=True))(rnn)
    assert_close(got, as_numpy(outputs), 1e-12)
    want = as_numpy({key: weight.grad for key, weight in module.named_parameters()})
    assert list(to_torch(gradient)) == list(module.state_dict())
    assert_close(to_torch(gradient), want, 1e-12)


def test_a_cell_inside_a_model():
    model = nn.ModuleDict({"head": nn.Linear(7, 2), "step": nn.RNNCell(4, 7, nonlinearity="relu")})
    x, h = torch.randn(3, 4), torch.randn(3, 7)
    y, _ = from_torch(model, prefix="step.")(x.numpy()[:, None], h.numpy()[None])
    assert_close(y[:, 0], as_numpy(model["step"](x, h)))
    with pytest.raises(ValueError, match=r"try prefix='step\.'"):
        from_torch(model.state_dict())


def test_options_reach_the_network():
    assert from_torch(nn.RNN(2, 3).state_dict(), activation="relu").activation == "relu"


def test_bfloat16_is_kept():
    module = nn.GRU(2, 3).bfloat16()
    w_hh = from_torch(module).layers[0][0].w_hh
    assert w_hh.dtype == jnp.bfloat16
    assert_close(w_hh.T, as_numpy(module.weight_hh_l0), 0)


def test_both_directions_copy():
    weights = case("lstm").weights
    rnn, before = from_torch(weights), jax.tree.map(np.copy, weights)
    for array in (*weights.values(), *to_torch(rnn).values()):
        array[...] = 0
    assert_close(to_torch(rnn), before, 0)


def test_an_absent_bias_becomes_zeros():
    c, module = case("gru", bias="hh"), nn.GRU(4, 7, batch_first=True)
    module.load_state_dict(jax.tree.map(torch.from_numpy, to_torch(c.rnn)))
    assert_close(c.rnn(c.x), as_numpy(module(torch.from_numpy(c.x))))


@pytest.mark.parametrize(
    ("name", "value"), [("reverse", True), ("reset_after", False), ("activation", "relu")]
)
def test_to_torch_refuses_what_pytorch_lacks(name, value):
    with pytest.raises(ValueError, match=name):
        to_torch(build("gru", case("gru").weights, **{name: value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh_l1": None}, "lacks weight_hh_l1"),
        ({"bias_hh_l1": None}, "lacks bias_hh_l1"),
        ({"bias_hh_l0": None, "bias_hh_l1": None}, "lacks bias_hh_l0"),
        ({"norm.weight": np.ones(21)}, "norm.weight"),
        ({"gain": [0.5, 2.0]}, "gain"),
        ({"weight_ih": np.ones((21, 4))}, "both weight_ih_l0 and weight_ih"),
        ({"bias_ih_l3": np.ones(21)}, "lacks weight_ih_l2"),
        ({"bias_hh_l0": None, "bias_hh_l0_orig": np.ones(21)}, "bias_hh_l0_orig"),
        ({"weight_hh_l0": np.ones((14, 7))}, "weight_hh"),
        ({"weight_ih_l0": np.ones(21)}, "weight_ih_l0"),
        ({"weight_ih_l0": np.ones((21, 4), "int8")}, "weight_ih_l0"),
    ],
)
def test_from_torch_refuses_a_broken_mapping(changes, message):
    weights = case("gru", layers=2).weights | changes
    with pytest.raises(ValueError, match=message):
        from_torch({name: array for name, array in weights.items() if array is not None})


def test_a_checkpoint_gets_a_hint():
    weights = {f"rnn.{name}": array for name, array in case("gru").weights.items()}
    with pytest.raises(ValueError, match=r"try source\['model'\] with prefix='rnn\.'"):
        from_torch({"epoch": 3, "model": weights})


def test_weight_drop_above_the_prefix_is_noticed():
    wrapper = nn.ModuleDict({"module": nn.GRU(4, 7)})
    wrapper.weight_hh_l0_raw = nn.Parameter(torch.randn(21, 7))
    for source in (wrapper, wrapper.state_dict()):
        with pytest.raises(ValueError, match="weight_hh_l0_raw"):
            from_torch(source, prefix="module")


X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
RECORDERS = {
    "eager": lambda module: module,
    "traced": lambda module: torch.jit.trace(module, X),
    "scripted": torch.jit.script,
    "exported": lambda module: torch.export.export(module, (X,)),
}


class Renamed(nn.RNN):
    pass


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.tanh = nn.RNN(4, 4, nonlinearity="relu"), nn.RNN(4, 4)
        self.cell = nn.RNNCell(4, 7, nonlinearity="relu")

    def forward(self, x):
        return self.cell(self.tanh(self.relu(x)[0])[0][0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", ["traced", "scripted", "exported"])
def test_a_recording_keeps_each_nonlinearity(recorder):
    model = Model()
    recording = RECORDERS[recorder](model)
    for name in ("relu", "tanh", "cell"):
        y, _ = from_torch(recording, prefix=name)(X.numpy(), time_major=True)
        want = model.cell(X[0]) if name == "cell" else getattr(model, name)(X)[0][0]
        assert_close(y[0], as_numpy(want))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", ["eager", "traced", "exported"])
def test_a_subclass_must_keep_the_forward(recorder):
    record = RECORDERS[recorder]
    assert from_torch(record(Renamed(4, 7, nonlinearity="relu"))).activation == "relu"
    with pytest.raises(ValueError, match=r"Doubled has .*forward"):
        from_torch(record(Doubled(4, 7)))


def test_bare_parameters_do_not_tell_their_nonlinearity():
    bare = nn.ParameterDict(dict(nn.RNN(4, 7).named_parameters()))
    with pytest.raises(ValueError, match="pass activation"):
        from_torch(bare)
    assert from_torch(bare, activation="relu").activation == "relu"


def test_what_a_module_leaves_behind_causes_a_warning():
    module = nn.GRU(4, 7, 2, dropout=0.5)
    with pytest.warns(UserWarning, match=r"pass dropout=0\.5"):
        from_torch(module)
    module.eval().register_buffer("h0", torch.ones(7))
    with pytest.warns(UserWarning, match="'h0'"):
        from_torch(module)


def test_a_cell_that_only_has_a_grus_shapes_is_not_exported():
    class Other(jaxrnn.GRU):
        _cell_class = type("OtherCell", (jaxrnn.GRU._cell_class,), {"name": "other"})

    with pytest.raises(ValueError, match="PyTorch has no equivalent of this network's other cell"):
        to_torch(Other(case("gru").rnn.layers))
