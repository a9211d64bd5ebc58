"""Export, checkpoints and the compilation cache.

The files in `saved/` stand for what users have stored. Never write them again: every release must
open them. `save_release.py` adds a release's.
"""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import orbax.checkpoint as ocp
import pytest
from cases import (
    COMMON_CELLS,
    assert_close,
    build,
    case,
    cast,
    child_environment,
    random_like,
    sweep_counts,
)
from flax import serialization
from flax.training.train_state import TrainState
from saved_files import SAVED, write_new, write_orbax

import jaxrnn

ADAM = optax.adam(0.1)
every_release = pytest.mark.parametrize(
    "folder", sorted(p.parent for p in SAVED.glob("*/networks.pickle")), ids=lambda path: path.name
)


def one_of_each():
    return {
        cell: case(cell, hidden=3, directions=1 + (cell == "lstm")).rnn for cell in COMMON_CELLS
    }


def program(networks, x, lengths):
    """Values and first and second derivatives, which between them call every CPU kernel."""

    def loss(networks, x):
        return sum(jnp.sum(rnn(x, lengths=lengths)[0] ** 2) for rnn in networks)

    def penalty(networks):
        return jnp.sum(jax.grad(loss, 1)(networks, x) ** 2)

    return loss(networks, x), jax.tree.leaves(jax.grad(penalty)(networks))


def export_program():
    b, t = jax.export.symbolic_shape("b, t")
    run = jax.jit(lambda x, lengths: program(list(one_of_each().values()), x, lengths))
    return jaxrnn.export(run, platforms=["cpu"])(
        jax.ShapeDtypeStruct((b, t, 4), "float32"), jax.ShapeDtypeStruct((b,), "int32")
    )


def program_by_the_oracle(networks, x, lengths):
    named = {cell: cast(jaxrnn.interop.to_torch(rnn), "float64") for cell, rnn in networks.items()}
    real = np.arange(x.shape[1]) < lengths[:, None]

    def loss(named, x):
        states = {cell: cast(networks[cell].initial_state(len(x)), "float64") for cell in named}
        return sum((oracle.run(k, w, x, states[k], real)[0] ** 2).sum() for k, w in named.items())

    (gradient,) = oracle.gradient(lambda w: (oracle.gradient(loss, w, x)[1] ** 2).sum(), named)
    return loss(named, x), [build(cell, gradient[cell]) for cell in COMMON_CELLS]


@every_release
def test_stored_files_open_and_mean_the_same(folder):
    networks = pickle.loads((folder / "networks.pickle").read_bytes())
    like = jax.tree.map(np.zeros_like, one_of_each())
    assert jax.tree.structure(networks) == jax.tree.structure(like)
    assert_close(ocp.StandardCheckpointer().restore(folder / "orbax", like), networks, 0)

    exported = jax.export.deserialize(bytearray((folder / "program.jaxexport").read_bytes()))
    x, lengths = random_like(np.empty((2, 3, 4), "float32")), np.array([3, 2], "int32")
    assert_close(
        exported.call(x, lengths), program_by_the_oracle(networks, cast(x, "float64"), lengths)
    )


def test_an_orbax_round_trip(tmp_path):
    rnn = case("lstm", layers=2, proj=3, peepholes=True, bias="ih").rnn
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "rnn", rnn)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "rnn", jax.tree.map(np.zeros_like, rnn))
    assert jax.tree.structure(restored) == jax.tree.structure(rnn)
    assert_close(restored, rnn, 0)


def train_state(seed):
    """Holds every class of network, absent weights, and networks as the optimiser's moments."""
    params = {
        "lstm": case("lstm", layers=2, directions=2, proj=3, peepholes=True, seed=seed).rnn,
        "gru": case("gru", bias="hh", dtype="bfloat16", seed=seed).rnn,
        "relu": case("relu", bias=False, seed=seed).rnn,
    }
    return TrainState.create(apply_fn=None, params=params, tx=ADAM)


@pytest.mark.usefixtures("lenient_promotion")
def test_a_train_state_goes_through_flaxs_bytes():
    saved = jax.jit(lambda state: state.apply_gradients(grads=state.params))(train_state(0))
    restored = serialization.from_bytes(train_state(1), serialization.to_bytes(saved))
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert [a.dtype for a in jax.tree.leaves(restored)] == [a.dtype for a in jax.tree.leaves(saved)]
    assert_close(restored, saved, 0)


def test_flax_restores_a_whole_network_or_refuses():
    saved = case("gru", layers=2).rnn
    state = serialization.to_state_dict(saved)
    without_biases = case("gru", layers=2, bias=False, seed=1).rnn
    assert_close(serialization.from_state_dict(without_biases, state), saved, 0)
    for like in (case("gru").rnn, case("gru", layers=2, directions=2).rnn):
        with pytest.raises(ValueError, match="do not match"):
            serialization.from_state_dict(like, state)
    state["layers"]["1"]["0"]["gain"] = np.ones(7)
    with pytest.raises(ValueError, match=r"Weights must have .*'gain'.* at path .*layers/1/0"):
        serialization.from_state_dict(saved, state)


@pytest.mark.slow
def test_flax_learns_of_networks_whichever_is_imported_first():
    script = """
import importlib.util, sys, jaxrnn
rnn = jaxrnn.SimpleRNN([[jaxrnn.Weights(2.0, 3.0)]])
assert "flax" not in sys.modules and importlib.util.find_spec("flax")
from flax import serialization
print(serialization.from_bytes(rnn, serialization.to_bytes(rnn)).layers[0][0].w_hh)
assert "def to_bytes" in serialization.__loader__.get_source(serialization.__name__)

for name in [name for name in sys.modules if name.startswith("jaxrnn")]:
    del sys.modules[name]
import jaxrnn
print(serialization.to_state_dict(jaxrnn.Weights(2.0, 5.0))["w_hh"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert output.split() == [b"3.0", b"5.0"]


@pytest.mark.parametrize(("weights", "on_kernels"), [({}, True), ({"peepholes": True}, False)])
def test_symbolic_batch_and_time(weights, on_kernels):
    c, (b, t) = case("lstm", layers=2, directions=2, **weights), jax.export.symbolic_shape("b, t")

    @jax.jit
    def run(x, lengths, resets):
        return c.rnn(x, lengths=lengths, resets=resets, dropout=0.2, key=jax.random.key(0))

    shapes = map(jax.ShapeDtypeStruct, [(b, t, 4), (b,), (b, t)], ["float32", "int64", bool])
    exported = jaxrnn.export(run, platforms=["cpu", "cuda"])(*shapes)
    assert bool(sweep_counts(exported.mlir_module())) == on_kernels
    args = c.x, np.array([2, 0, 5]), np.eye(3, 5, 1, bool)
    assert_close(exported.call(*args), run(*args))


@pytest.mark.slow
def test_a_fresh_process_runs_an_export_and_hits_the_compilation_cache(tmp_path):
    c, (b, t) = case("gru"), jax.export.symbolic_shape("b, t")
    exported = jaxrnn.export(jax.jit(lambda x: c.rnn(x)[0]))(
        jax.ShapeDtypeStruct((b, t, 4), "float32")
    )
    (tmp_path / "program").write_bytes(exported.serialize(vjp_order=1))
    (tmp_path / "case").write_bytes(pickle.dumps((c.rnn, c.x)))
    script = """
import pathlib, pickle, sys, jax, jaxrnn, numpy
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
rnn, x = pickle.loads(pathlib.Path("case").read_bytes())
loaded = jax.export.deserialize(bytearray(pathlib.Path("program").read_bytes())).call
slopes = [jax.jit(jax.grad(lambda x: f(x).sum()))(x) for f in (loaded, lambda x: rnn(x)[0])]
pickle.dump((numpy.array(slopes), events.count("cache_hits")), sys.stdout.buffer)
"""
    want = jax.jit(jax.grad(lambda x: c.rnn(x)[0].sum()))(c.x)
    for expected_hits in (0, 2):
        output = subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, env=child_environment()
        )
        slopes, hits = pickle.loads(output)
        assert_close(list(slopes), [want, want])
        assert hits == expected_hits


def write(folder):
    """Writes the three files that `test_stored_files_open_and_mean_the_same` reads."""
    program = export_program().serialize()
    write_orbax(folder / "orbax", one_of_each())
    write_new(folder / "program.jaxexport", program)
    write_new(folder / "networks.pickle", pickle.dumps(one_of_each()))
