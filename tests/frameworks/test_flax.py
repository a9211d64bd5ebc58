"""The drop-ins against Flax's own `RNN` and `Bidirectional`."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, random_like, score
from flax import nnx

import jaxrnn.linen
import jaxrnn.nnx

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
LENGTHS = np.array([2, 5, 0])

pytestmark = pytest.mark.usefixtures("lenient_promotion")


def shaken(parameters):
    """Biases start at zero, which would hide mistakes."""
    return jax.tree.map(lambda a: a / 4, random_like(parameters))


def runs_on(function, *args):
    return {entry.implementation for entry in jaxrnn.explain(function, *args)}


def compare_linen(make, on="cpu", x=X, tolerance=2e-5, **call):
    """`make` builds a model from a module that has `RNN` and `Bidirectional`."""
    theirs, ours = make(nn), make(jaxrnn.linen)
    key = jax.random.key(0)
    parameters = shaken(jax.eval_shape(theirs.init, key, x))

    def results(model, parameters):
        return model.apply(parameters, x, return_carry=True, **call)

    assert jax.eval_shape(ours.init, key, x) == jax.eval_shape(theirs.init, key, x)
    assert runs_on(lambda p: results(ours, p), parameters) == {on}
    got, want = (jax.jit(results, static_argnums=0)(m, parameters) for m in (ours, theirs))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, tolerance)


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        (nn.LSTMCell(6), {"reverse": True}),
        (nn.OptimizedLSTMCell(6, carry_init=nn.initializers.constant(0.5)), {}),
        (nn.GRUCell(6), {"reverse": True, "keep_order": True}),
        (nn.SimpleCell(6, activation_fn=nn.relu), {}),
        (nn.SimpleCell(6, kernel_init=nn.with_partitioning(nn.zeros, (None, "model"))), {}),
    ],
)
def test_linen_cells(cell, settings):
    compare_linen(lambda m: m.RNN(cell, **settings), seq_lengths=LENGTHS)


@pytest.mark.parametrize(
    ("shape", "time_major"), [((5, 4), False), ((2, 3, 5, 4), False), ((5, 2, 3, 4), True)]
)
def test_linen_layouts(shape, time_major):
    x = np.random.default_rng(1).integers(-2, 3, shape).astype("int32")
    carry = np.full((*(shape[1:-1] if time_major else shape[:-2]), 6), 0.5, "float32")
    call = {"time_major": time_major, "reverse": True, "initial_carry": carry}
    compare_linen(lambda m: m.RNN(nn.GRUCell(6)), x=x, tolerance=1e-4, **call)


def test_linen_mixed_precision():
    compare_linen(lambda m: m.RNN(nn.LSTMCell(6, dtype=jnp.bfloat16)), tolerance=3e-2)


def test_a_compact_linen_model_keeps_its_parameters_and_gradients():
    class Model(nn.Module):
        library: object

        @nn.compact
        def __call__(self, x):
            halves = [self.library.RNN(nn.GRUCell(6)) for _ in range(2)]
            both = self.library.Bidirectional(*halves, merge_fn=jnp.subtract)
            return score(both(x, seq_lengths=LENGTHS))

    theirs, ours, key = Model(nn), Model(jaxrnn.linen), jax.random.key(0)
    shapes = jax.eval_shape(theirs.init, key, X)
    assert jax.eval_shape(ours.init, key, X) == shapes
    assert runs_on(ours.apply, shaken(shapes), X) == {"cpu"}
    assert_close(*(jax.jit(jax.grad(m.apply))(shaken(shapes), X) for m in (ours, theirs)))


class Halved(nn.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry / 2, x)


@pytest.mark.parametrize(
    "cell",
    [
        Halved(6),
        nn.MGUCell(6),
        nn.SimpleCell(6, activation_fn=jnp.sin),
        nn.SimpleCell(6, residual=True),
    ],
)
def test_other_linen_cells_reach_the_general_kernel(cell):
    compare_linen(lambda m: m.RNN(cell), on="loop")


def test_linen_heeds_an_interceptor():
    def doubled(call, args, kwargs, context):
        return (
            call(*args, **kwargs) * 2
            if isinstance(context.module, nn.Dense) and args
            else call(*args, **kwargs)
        )

    with nn.intercept_methods(doubled):
        compare_linen(lambda m: m.RNN(nn.SimpleCell(6)))


def test_a_bidirectional_fuses_halves_that_are_flaxs_own():
    compare_linen(lambda m: m.Bidirectional(nn.RNN(nn.GRUCell(6)), nn.RNN(nn.LSTMCell(6))))


def compare_nnx(make, on="cpu", **call):
    def results(library, parameters):
        model = make(library)
        nnx.update(model, parameters)
        carry, y = model(X, seq_lengths=LENGTHS, return_carry=True, **call)
        return score((carry, y)), nnx.state(model, nnx.RngCount)

    parameters = shaken(jax.eval_shape(lambda: nnx.state(make(nnx), nnx.Param)))
    assert runs_on(lambda p: results(jaxrnn.nnx, p), parameters) == {on}
    run = jax.jit(jax.value_and_grad(results, 1, has_aux=True), static_argnums=0)
    assert_close(run(jaxrnn.nnx, parameters), run(nnx, parameters))


def nnx_cell(name, **options):
    zeros = {"kernel_init": nnx.initializers.zeros, "recurrent_kernel_init": nnx.initializers.zeros}
    return getattr(nnx, name)(4, 6, rngs=nnx.Rngs(0), **zeros, **options)


@pytest.mark.parametrize(("name", "reverse"), [("LSTMCell", False), ("OptimizedLSTMCell", True)])
def test_nnx_cells(name, reverse):
    compare_nnx(lambda m: m.RNN(nnx_cell(name)), reverse=reverse)


def test_nnx_bidirectional():
    compare_nnx(
        lambda m: m.Bidirectional(m.RNN(nnx_cell("GRUCell")), m.RNN(nnx_cell("SimpleCell")))
    )


def test_an_adapted_nnx_cell_reaches_the_general_kernel():
    def make(library):
        cell = nnx_cell("SimpleCell")
        cell.dense_h = nnx.LoRALinear(6, 6, lora_rank=2, rngs=nnx.Rngs(0))
        return library.RNN(cell)

    compare_nnx(make, on="loop")


@pytest.mark.parametrize(("ours", "theirs"), [(jaxrnn.linen, nn), (jaxrnn.nnx, nnx)])
def test_the_call_shows_flaxs_arguments(ours, theirs):
    assert inspect.signature(ours.RNN.__call__) == inspect.signature(theirs.RNN.__call__)


def outcome(function, *args, **kwargs):
    """Its results, or the class of its error."""
    try:
        return jax.jit(lambda: function(*args, **kwargs))()
    except Exception as error:
        return type(error)


def assert_same_outcome(cell, parameters, is_refused, **call):
    got, want = (outcome(m.RNN(cell).apply, parameters, X, **call) for m in (jaxrnn.linen, nn))
    assert isinstance(want, type) == is_refused
    if is_refused:
        assert got is want
    else:
        assert_close(got, want)


def simple_parameters():
    return shaken(jax.eval_shape(nn.RNN(nn.SimpleCell(6)).init, jax.random.key(0), X))


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        (lambda cell: cell["h"].update(bias=cell["i"]["bias"]), False),
        (lambda cell: cell["i"].pop("bias"), True),
        (lambda cell: cell.pop("h"), True),
        (lambda cell: cell["i"].update(bias=cell["i"]["bias"][:1]), True),
        (lambda cell: cell["i"].update(kernel=cell["h"]["kernel"]), True),
    ],
)
def test_linen_reads_and_refuses_the_parameters_that_flax_does(change, is_refused):
    parameters = simple_parameters()
    change(parameters["params"]["cell"])
    assert_same_outcome(nn.SimpleCell(6), parameters, is_refused)


def test_linen_refuses_the_parameters_of_another_width():
    assert_same_outcome(nn.SimpleCell(5), simple_parameters(), is_refused=True)


@pytest.mark.parametrize(
    ("call", "is_refused"),
    [
        ({"seq_lengths": LENGTHS * 1.0}, False),
        ({"seq_lengths": LENGTHS * 1.0, "return_carry": True}, True),
        ({"seq_lengths": jnp.array([7, 5, -1]), "return_carry": True, "reverse": True}, False),
        ({"lengths": LENGTHS}, True),
    ],
)
def test_linen_takes_and_refuses_the_arguments_that_flax_does(call, is_refused):
    assert_same_outcome(nn.SimpleCell(6), simple_parameters(), is_refused, **call)


def test_a_parameter_that_a_later_flax_adds_is_not_lost(monkeypatch):
    step = nnx.SimpleCell.__call__
    monkeypatch.setattr(nnx.SimpleCell, "__call__", lambda s, h, x: step(s, h, x * s.gain[...]))

    def make(library):
        cell = nnx_cell("SimpleCell")
        cell.gain = nnx.Param(jnp.ones(4, "float32"))
        return library.RNN(cell)

    compare_nnx(make)


class Shared(nn.RNNCellBase):
    """It is used outside the loop too, and has an array from `setup`."""

    num_feature_axes = 1

    def setup(self):
        self.dense, self.gain = nn.Dense(4), jnp.arange(4, dtype="float32")

    def __call__(self, h, x):
        return (jnp.sin(self.dense(h) + x * self.gain),) * 2

    def initialize_carry(self, key, shape):
        return jnp.zeros(shape, "float32")


def test_no_tracer_stays_in_a_linen_module():
    class Model(nn.Module):
        library: object

        @nn.compact
        def __call__(self, x):
            cell = Shared()
            return cell(self.library.RNN(cell)(x)[:, -1], x[:, 0])

    parameters = shaken(jax.eval_shape(Model(nn).init, jax.random.key(0), X))
    got, want = (
        outcome(Model(m).apply, parameters, X, capture_intermediates=True)
        for m in (jaxrnn.linen, nn)
    )
    assert not isinstance(want, type)
    assert_close(got, want)


@pytest.mark.parametrize(
    "case", ["weights", pytest.param("two batch axes", marks=pytest.mark.slow), "lengths"]
)
def test_explicit_mesh_axes(case):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    batch = {"weights": (), "two batch axes": ("a", "b"), "lengths": ("a",)}[case]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 4, 5, 4) if case == "two batch axes" else (4, 5, 4)).astype("float32")
    lengths = rng.integers(1, 6, x.shape[:-2])
    parameters = shaken(jax.eval_shape(nn.RNN(nn.GRUCell(6)).init, jax.random.key(0), x))

    def results(library, parameters, x, lengths):
        first = jnp.zeros_like(x[..., 0, :1].repeat(6, -1))  # sharded as the batch is
        y = library.RNN(nn.GRUCell(6)).apply(
            parameters, x, initial_carry=first, seq_lengths=lengths
        )
        return jnp.sin(y).sum(), y

    run = jax.jit(jax.grad(results, (1, 2), has_aux=True), static_argnums=0)
    want = run(nn, parameters, x, lengths)
    with jax.set_mesh(mesh):
        rows = jax.P("b") if case == "weights" else jax.P()
        placed = jax.tree.map(
            lambda a: jax.device_put(a, rows if a.ndim == 2 else jax.P()), parameters
        )
        got = run(jaxrnn.linen, placed, *jax.device_put((x, lengths), jax.P(*batch)))
    assert tuple(jax.typeof(got[1]).sharding.spec) == (*batch, *[None] * (x.ndim - len(batch)))
    assert_close(got, want)
