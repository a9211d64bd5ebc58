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


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_a_mapping_with_one_gate_needs_its_activation(nonlinearity):
    module, cell = (make(4, 7, nonlinearity=nonlinearity) for make in (nn.RNN, nn.RNNCell))
    for source in (module.state_dict(), cell.state_dict(), to_torch(from_torch(module))):
        with pytest.raises(ValueError, match="pass activation='tanh' or 'relu'"):
            from_torch(source)
    rnn, h = from_torch(module.state_dict(), activation=nonlinearity), torch.randn(1, 3, 7)
    assert_close(rnn(X.numpy(), h.numpy(), time_major=True), as_numpy(module(X, h)))


def test_bfloat16_is_kept_and_goes_back_through_an_npz_file(tmp_path):
    module, other = nn.GRU(2, 3).bfloat16(), nn.GRU(2, 3).bfloat16()
    rnn = from_torch(module)
    assert {leaf.dtype for leaf in jax.tree.leaves(rnn)} == {jnp.dtype("bfloat16")}
    np.savez(tmp_path / "gru.npz", **to_torch(rnn))
    with np.load(tmp_path / "gru.npz") as arrays:
        other.load_state_dict({name: torch.from_numpy(a) for name, a in arrays.items()})
        assert_close(from_torch(arrays), rnn, 0)
    assert_close(as_numpy(other.state_dict()), as_numpy(module.state_dict()), 0)
    assert to_torch(from_torch(module.half()))["weight_hh_l0"].dtype == np.float16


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNNCell])
def test_a_quantised_module_is_called_that(kind):
    model = nn.ModuleDict({"small": kind(4, 7), "plain": nn.LSTM(4, 7)})
    model = torch.ao.quantization.quantize_dynamic(model, {"small"})
    traced = torch.jit.trace(model.small, X[0] if kind is nn.RNNCell else X)
    for source in (model, model.state_dict()):
        with pytest.raises(ValueError, match="is quantised"):
            from_torch(source, prefix="small")
        assert_close(from_torch(source, prefix="plain"), from_torch(model.plain), 0)
    for source in (model, model.small, model.small.state_dict(), traced):
        with pytest.raises(ValueError, match="is quantised"):
            from_torch(source)


@pytest.mark.filterwarnings("ignore")
def test_static_quantisation_and_quantised_tensors_are_called_that():
    quantization = torch.ao.quantization
    model = nn.Sequential(nn.LSTM(4, 7)).eval()
    model.qconfig = quantization.default_qconfig
    observed = quantization.prepare(model)
    observed(X)
    model = quantization.convert(observed)
    tensors = nn.GRU(4, 7).state_dict()
    tensors["weight_hh_l0"] = torch.quantize_per_tensor(tensors["weight_hh_l0"], 1, 0, torch.qint8)
    for source in (model, model.state_dict(), tensors):
        with pytest.raises(ValueError, match="is quantised"):
            from_torch(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("recorder", ["traced", "scripted"])
def test_a_frozen_module_is_called_that(recorder):
    frozen = torch.jit.freeze(RECORDERS[recorder](Model().eval()))
    for prefix in ("", "relu"):
        with pytest.raises(ValueError, match="Model is frozen"):
            from_torch(frozen, prefix=prefix)
    with pytest.raises(ValueError, match=r"empty, as .* frozen module"):
        from_torch(frozen.state_dict())


def test_a_path_is_told_how_to_load_its_file(tmp_path):
    for path in ("model.pt", tmp_path / "model.safetensors"):
        with pytest.raises(TypeError, match=r"got the path .*torch\.load.*safetensors"):
            from_torch(path)


def test_bare_parameters_do_not_tell_their_nonlinearity():
    bare = nn.ParameterDict(dict(nn.RNN(4, 7).named_parameters()))
    with pytest.raises(ValueError, match="pass activation"):
        from_torch(bare)
    assert from_torch(bare, activation="relu").activation == "relu"


def test_dropout_causes_a_warning():
    module = nn.GRU(4, 7, 2, dropout=0.5)
    with pytest.warns(UserWarning, match=r"pass dropout=0\.5"):
        from_torch(module)


def test_a_learned_state_kept_on_the_module_is_not_dropped():
    module = nn.GRU(4, 7)
    module.h0 = nn.Parameter(torch.randn(1, 3, 7))
    with pytest.raises(ValueError, match=r"\['h0'\].* import a state dict without them"):
        from_torch(module)


def test_a_cell_that_only_has_a_grus_shapes_is_not_exported():
    class Other(jaxrnn.GRU):
        _cell_class = type("OtherCell", (jaxrnn.GRU._cell_class,), {"name": "other"})

    with pytest.raises(ValueError, match="PyTorch has no equivalent of this network's other cell"):
        to_torch(Other(case("gru").rnn.layers))
