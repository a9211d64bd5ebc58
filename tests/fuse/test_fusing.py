"""`fusing` and `fuse` catch each scan as it was written, and leave the rest of a call alone."""

import dataclasses
import logging
import os
import threading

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
from jaxrnn._fuse import routes
from jaxrnn._ops.loop import primitive

ARGS = P, FIRST, X = loops.arguments()
U = np.random.default_rng(1).normal(size=(20, 20)).astype("float32") / 6
XS = np.random.default_rng(2).normal(size=(6, 3, 20)).astype("float32")


def elman(u, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ u + x),) * 2, xs[0], xs)[1]


def kernels(function, *args):
    calls = custom_calls(jax.jit(lambda *args: function(*args)).lower(*args).as_text())
    return sorted(name.removeprefix("jaxrnn_").rpartition("_v")[0] for name in calls)


def decisions(caplog, function, *args):
    caplog.clear()
    with caplog.at_level(logging.INFO, "jaxrnn"):
        jax.jit(lambda *args: function(*args)).lower(*args)
    return [record.getMessage() for record in caplog.records if record.name == "jaxrnn"]


def test_around_a_compiled_training_step_a_standard_cell_is_a_network():
    step = jax.jit(gradient(elman))
    want = step(U, XS)
    assert kernels(jaxrnn.fuse(step), U, XS) == ["tanh_adjoint", "tanh_forward"]
    assert_close(jaxrnn.fuse(step)(U, XS), want)
    assert kernels(step, U, XS) == []


def test_around_vmap_a_small_cell_counts_with_all_its_rows():
    us, xs = np.stack([U[:5, :5], -U[:5, :5]]), np.tile(XS[..., :5], (1, 40, 1))
    ensemble = jax.vmap(jax.vmap(elman, (None, 1)), (0, None))
    assert kernels(jaxrnn.fuse(elman), us[0], xs[:, 0]) == []
    assert kernels(jaxrnn.fuse(ensemble), us, xs) == ["loop"]
    assert_close(jaxrnn.fuse(ensemble)(us, xs), ensemble(us, xs))


def test_a_scan_under_fusing_false_is_not_caught_as_its_derivative():
    opted_out = jax.jit(jaxrnn.fusing(False)(model))
    assert kernels(jaxrnn.fuse(gradient(opted_out)), *ARGS) == []
    with pytest.raises(TypeError, match="enabled must be True or False"), jaxrnn.fusing(model):
        pass


def test_the_setting_belongs_to_the_thread():
    found = []
    with jaxrnn.fusing():
        thread = threading.Thread(target=lambda: found.append(kernels(model, *ARGS)))
        thread.start()
        thread.join()
        assert (found, kernels(model, *ARGS)) == ([[]], ["loop"])


def test_each_decision_is_logged_once_with_the_users_line(caplog):
    def three_scans(u, xs):
        ys = elman(u, xs)
        ys = lax.scan(lambda h, y: (jnp.sin(h @ u + y),) * 2, xs[0], ys)[1]
        return lax.scan(lambda h, y: (jnp.sort(h @ u + y),) * 2, xs[0], ys)[1]

    lines = decisions(caplog, jaxrnn.fuse(gradient(gradient(jax.jit(three_scans)))), U, XS)
    assert len(lines) == 3 and all(line.startswith(__file__) for line in lines)
    assert "SimpleRNN" in lines[0] and "`sin`" in lines[1] and "`sort`" in lines[2]


@pytest.mark.parametrize("options", [{}, {"gate_clip": 3.0}])
def test_our_own_scans_are_not_caught(caplog, options):
    gru = jaxrnn.GRU.init(jax.random.key(0), 20, 16, **options)
    step = jax.grad(lambda x: gru(x, implementation="reference")[0].sum())
    with jaxrnn.fusing():
        assert (decisions(caplog, step, XS), kernels(step, XS)) == ([], [])


def test_nor_are_those_of_jaxs_lowerings(caplog):
    with jaxrnn.fusing():  # on a CPU, the rounds of its generator are a loop
        assert decisions(caplog, lambda key: jax.random.normal(key, (7,)), jax.random.key(0)) == []


def test_the_function_runs_once_on_its_own_objects():
    result_class, batches = dataclasses.make_dataclass("Result", ["ys"]), iter([XS, -XS, XS])

    def evaluate(buffer):
        results = {}
        for name in ("second", "first"):
            buffer[:] = next(batches)
            ys = elman(U, buffer)
            results[name] = result_class(ys) if jnp.isfinite(ys).all() else None
        return results

    got = jaxrnn.fuse(evaluate)(np.empty_like(XS))
    assert list(got) == ["second", "first"] and len(list(batches)) == 1
    assert_close([result.ys for result in got.values()], [elman(U, XS), elman(U, -XS)])


def test_disable_jit_shows_the_step_real_values():
    seen = []
    with jax.disable_jit():
        jaxrnn.scan(lambda h, x: (seen.append(h) or jnp.sin(h @ U + x), None), XS[0], XS)
    assert len(seen) == len(XS) and not any(isinstance(h, jax.core.Tracer) for h in seen)


@pytest.mark.usefixtures("lenient_promotion")
def test_an_nnx_module_keeps_the_changes_to_its_attributes():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    got = jaxrnn.fuse(lambda module: module.eval() or module(elman(U, XS)))(dropout)
    assert dropout.deterministic
    assert_close(got, elman(U, XS))


@pytest.mark.usefixtures("lenient_promotion")
def test_keras_trains_the_same_inside_fusing(caplog):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "jax":
        pytest.skip("Keras is not on JAX in this process: run tests/fuse alone")

    def losses(enabled):
        keras.utils.set_random_seed(0)
        network = keras.Sequential([keras.Input(XS.shape[1:]), keras.layers.GRU(20, dropout=0.2)])
        network.compile("sgd", "mse")
        with jaxrnn.fusing(enabled):
            history = network.fit(XS, XS[:, 0], epochs=3, verbose=0, shuffle=False).history
        return np.float32(history["loss"]), network(XS)

    with caplog.at_level(logging.INFO, "jaxrnn"), jax.enable_x64(False):
        assert_close(losses(True), losses(False))
    assert "recognised as GRU" in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "loops_left"),
    [
        (routes, "fastest", 2),
        (primitive, "bind", 2),
        (primitive, "_saving_less", 2),
        (jaxrnn._backends.general_kernel, "_call", 2),
    ],
    ids=["deciding", "tracing", "deriving", "lowering"],
)
def test_a_bug_of_ours_leaves_the_scan_with_a_warning(monkeypatch, owner, name, loops_left):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    args = loops.arguments(hidden=7, steps=len(name) + 2)  # which no cache has seen
    with pytest.warns(RuntimeWarning, match="jaxrnn left a loop.*ZeroDivisionError"):
        lowered = jax.jit(jaxrnn.fuse(gradient(model))).lower(*args)
    assert lowered.as_text().count("stablehlo.while") == loops_left
    assert_close(lowered.compile()(*args), jax.jit(gradient(model))(*args))
