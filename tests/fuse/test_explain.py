"""`explain` names what the compiled program runs, the user's line, and the real obstacle."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import loops
import numpy as np
import pytest
from cases import assert_close
from checks import custom_calls
from jax import lax
from loops import gradient, model

import jaxrnn

ARGS = loops.arguments()
XS = np.random.default_rng(0).normal(size=(6, 4, 20)).astype("float32")
U = XS.reshape(-1, 20)[:20] / 6
GRU = jaxrnn.GRU.init(jax.random.key(0), 20, 20)
pytestmark = pytest.mark.usefixtures("lenient_promotion")


def explained(function, *args):
    return jaxrnn.explain(jaxrnn.fuse(function), *args)


def scanning(cell):
    return lambda xs: lax.scan(lambda h, x: (cell(h, x),) * 2, xs[0], xs)[1]


SINE = scanning(lambda h, x: jnp.sin(h @ U[: len(h.T), : len(h.T)] + x))


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (SINE, (6, 4, 20), "loop"),
        (jax.vmap(SINE), (3, 6, 4, 20), "loop"),
        (jax.vmap(SINE), (900, 6, 4, 8), "loop"),
        (jax.vmap(scanning(lambda h, x: jnp.sin(h @ x))), (2, 6, 200, 200), "scan"),
        (lambda x: GRU.step(x), (64, 20), "cpu"),
        (lambda x: GRU.step(x), (1, 20), "reference"),
    ],
)
def test_it_names_what_the_program_runs(function, shape, expected):
    x = np.ones(shape, "float32")
    (entry,) = explained(function, x)
    program = jax.jit(jaxrnn.fuse(function)).lower(x).as_text()
    assert entry.implementation == expected
    assert bool(custom_calls(program)) == (expected in ("loop", "cpu"))


@pytest.mark.parametrize(
    "transform",
    [gradient, lambda f: gradient(gradient(jax.jit(f))), lambda f: gradient(jax.checkpoint(f))],
    ids=["gradient", "second order", "checkpoint"],
)
def test_a_derivative_has_no_entry_of_its_own(transform):
    def function(xs):
        xs = scanning(lambda h, x: jnp.tanh(h @ U + x))(SINE(xs))
        return GRU(scanning(lambda h, x: jnp.sort(h + x))(xs))[0]

    entries = explained(transform(function), XS)
    assert [entry.implementation for entry in entries] == ["loop", "cpu", "scan", "cpu"]


def test_a_scan_written_in_a_backward_rule_has_an_entry():
    ruled = jax.custom_vjp(lambda xs: xs)
    ruled.defvjp(lambda xs: (xs, None), lambda _, cotangent: (SINE(cotangent),))
    assert [entry.implementation for entry in explained(gradient(ruled), XS)] == ["loop"]


def test_it_lists_loops_that_are_no_scans():
    def function(xs):
        xs = lax.associative_scan(jnp.add, xs)
        return lax.while_loop(lambda h: h.sum() < 9, lambda h: h @ U + 1, xs[0])

    tree, loop = explained(function, XS)
    first = function.__code__.co_firstlineno
    assert tree.implementation == loop.implementation == "scan"
    assert "`associative_scan`" in tree.reason and f"{__file__}:{first + 1}:" in tree.source
    assert "`while_loop`" in loop.reason and f"{__file__}:{first + 2}:" in loop.source


def test_it_lists_a_recurrence_within_a_fused_one():
    inner = jax.jit(lambda x: GRU(x[None])[0][0])
    entries = explained(scanning(lambda h, x: jnp.tanh(h @ U + inner(x))), XS)
    assert [entry.reason for entry in entries] == [
        "it is recognised as SimpleRNN",
        "it is a network",
    ]


OBSTACLES = {
    "a wide state": (lambda h, x: jax.nn.softmax(h + x), (2, 1 << 20), "numbers in each row"),
    "a tiny step": (lambda h, x: jnp.sin(h[::-1] + x) * jnp.cos(h), (2, 1), "so small"),
    "two changing factors": (
        lambda h, x: jnp.sin(h @ x),
        (200, 200),
        "both of whose factors change",
    ),
    "an inner network": (lambda h, x: GRU(h[None] + x)[0][0], (4, 20), "the inner recurrence at"),
    "an inner loop": (
        lambda h, x: lax.while_loop(lambda h: h.sum() > 9, jnp.sin, h @ U + x),
        (4, 20),
        "cannot run `while_loop` at",
    ),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_it_names_the_real_obstacle_and_nothing_internal(name):
    cell, shape, words = OBSTACLES[name]
    entry = explained(scanning(cell), np.ones((3, *shape), "float32"))[0]
    assert entry.implementation == "scan" and re.search(words, entry.reason)
    assert not re.search(r"jaxrnn[_/]|site-packages|narrow", entry.reason)


def test_it_points_at_the_users_line_through_a_library_and_names_no_gpu_on_a_cpu():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.GRUCell(20))(x)
            return nn.RNN(nn.MGUCell(20))(x)

    entries = explained(Model().init, jax.random.key(0), XS)
    first = Model.__call__.__wrapped__.__code__.co_firstlineno
    assert [e.source.split(":")[:2] for e in entries] == [
        [__file__, f"{first + n}"] for n in (2, 3)
    ]
    assert not re.search("cuda|cudnn|miopen|site-packages", str(entries))


def test_it_points_at_the_users_line_through_a_librarys_own_jit():
    nn = pytest.importorskip("flax.linen")
    compiled = jax.jit(nn.RNN(nn.MGUCell(20)).init)

    def function(xs):
        return compiled(jax.random.key(0), xs)

    (entry,) = explained(function, XS)
    assert entry.source.startswith(f"{__file__}:{function.__code__.co_firstlineno + 1}:")
    assert "site-packages" not in entry.reason


def test_it_names_a_checkpoint_that_hides_a_standard_cell():
    (entry,) = explained(scanning(jax.checkpoint(lambda h, x: jnp.tanh(h @ U + x))), XS)
    assert entry.implementation == "loop" and "`checkpoint` at" in entry.reason


def test_it_leaves_an_nnx_module_as_it_was():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Counting(nnx.Module):
        def __init__(self):
            self.dropout, self.calls = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), 0

        def __call__(self, x):
            self.calls += 1
            return model(*ARGS[:2], self.dropout(x))[1] * self.calls

    ours = Counting()
    for call in ours, ours.__call__, functools.partial(Counting.__call__, ours):
        assert [entry.implementation for entry in explained(call, ARGS[2])] == ["loop"]
    assert_close(ours(ARGS[2]), Counting()(ARGS[2]))


def test_it_leaves_a_keras_layer_as_it_was():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "jax":
        pytest.skip("Keras is not on JAX in this process: run tests/fuse alone")
    layer = keras.layers.GRU(20, stateful=True, dropout=0.5)
    layer.build(XS.shape)
    before = [np.array(variable) for variable in layer.variables]
    (entry,) = explained(functools.partial(layer, training=True), XS)
    assert entry.implementation == "cpu"
    jax.tree.map(np.testing.assert_array_equal, list(map(np.array, layer.variables)), before)
