"""The drop-ins against Flax's own `RNN` and `Bidirectional`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, random_like, score, sweep_counts
from flax import nnx

import jaxrnn.linen
import jaxrnn.nnx

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
LENGTHS = np.array([2, 5, 1])
REAL = (np.arange(5) < LENGTHS[:, None])[..., None]

pytestmark = pytest.mark.usefixtures("lenient_promotion")


def shaken(parameters):
    """Biases start at zero, which would hide mistakes."""
    return jax.tree.map(lambda a: a / 4, random_like(parameters))


def is_fused(function, *args):
    program = jax.jit(function).lower(*args).as_text()
    assert bool(sweep_counts(program)) != ("stablehlo.while" in program)
    return bool(sweep_counts(program))


def compare_linen(make, fused=True, x=X, real=True, tolerance=2e-5, **call):
    """`make` builds a model from a module that has `RNN` and `Bidirectional`."""
    theirs, ours = make(nn), make(jaxrnn.linen)
    key = jax.random.key(0)
    parameters = shaken(jax.eval_shape(theirs.init, key, x))

    def results(model, parameters):
        carry, y = model.apply(parameters, x, return_carry=True, **call)
        return carry, jnp.where(real, y, 0)

    assert jax.eval_shape(ours.init, key, x) == jax.eval_shape(theirs.init, key, x)
    assert is_fused(lambda p: results(ours, p), parameters) == fused
    got, want = (jax.jit(results, static_argnums=0)(m, parameters) for m in (ours, theirs))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, tolerance)


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        (nn.LSTMCell(6), {"reverse": True}),
        (nn.OptimizedLSTMCell(6, carry_init=nn.initializers.constant(0.5)), {}),
        (nn.GRUCell(6), {"reverse": True, "keep_order": True}),
        (nn.SimpleCell(6, activation_fn=nn.relu, residual=True), {}),
        (nn.SimpleCell(6, kernel_init=nn.with_partitioning(nn.zeros, (None, "model"))), {}),
    ],
)
def test_linen_cells(cell, settings):
    compare_linen(lambda m: m.RNN(cell, **settings), real=REAL, seq_lengths=LENGTHS)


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
            return score(both(x, seq_lengths=LENGTHS) * REAL)

    theirs, ours, key = Model(nn), Model(jaxrnn.linen), jax.random.key(0)
    shapes = jax.eval_shape(theirs.init, key, X)
    assert jax.eval_shape(ours.init, key, X) == shapes and is_fused(ours.apply, shaken(shapes), X)
    assert_close(*(jax.jit(jax.grad(m.apply))(shaken(shapes), X) for m in (ours, theirs)))


class Halved(nn.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry / 2, x)


@pytest.mark.parametrize(
    "cell", [Halved(6), nn.MGUCell(6), nn.SimpleCell(6, activation_fn=jnp.sin)]
)
def test_linen_leaves_other_cells_to_flax(cell):
    compare_linen(lambda m: m.RNN(cell), fused=False)


def test_linen_leaves_intercepted_cells_to_flax():
    def doubled(call, args, kwargs, context):
        return (
            call(*args, **kwargs) * 2
            if isinstance(context.module, nn.Dense) and args
            else call(*args, **kwargs)
        )

    with nn.intercept_methods(doubled):
        compare_linen(lambda m: m.RNN(nn.SimpleCell(6)), fused=False)


def test_padding_is_zero_and_an_empty_row_keeps_its_carry():
    model, carry = jaxrnn.linen.RNN(nn.GRUCell(6), return_carry=True), np.ones((3, 6), "float32")
    parameters = shaken(jax.eval_shape(model.init, jax.random.key(0), X))
    final, y = model.apply(parameters, X, initial_carry=carry, seq_lengths=[0, 5, 2])
    assert np.any(y, axis=-1).sum(axis=1).tolist() == [0, 5, 2] and np.all(final[0] == 1)


def compare_nnx(make, fused=True, **call):
    def results(library, parameters):
        model = make(library)
        nnx.update(model, parameters)
        carry, y = model(X, seq_lengths=LENGTHS, return_carry=True, **call)
        return score((carry, y * REAL)), nnx.state(model, nnx.RngCount)

    parameters = shaken(jax.eval_shape(lambda: nnx.state(make(nnx), nnx.Param)))
    assert is_fused(lambda p: results(jaxrnn.nnx, p), parameters) == fused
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


def test_nnx_leaves_an_adapted_cell_to_flax():
    def make(library):
        cell = nnx_cell("SimpleCell")
        cell.dense_h = nnx.LoRALinear(6, 6, lora_rank=2, rngs=nnx.Rngs(0))
        return library.RNN(cell)

    compare_nnx(make, fused=False)
