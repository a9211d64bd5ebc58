"""What the code of each released commit stored opens whole, and computes what it did then.

Never write the files in `saved/*/checkpoints` again. `save_release.py` adds a release's.
"""

import dataclasses
import pickle

import haiku as hk
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import assert_close, build, case, random_like
from flax import nnx, serialization
from flax.training.train_state import TrainState
from saved_files import SAVED, write_new, write_orbax

import jaxrnn
import jaxrnn.haiku
import jaxrnn.linen
import jaxrnn.nnx
from jaxrnn.interop._activations import Parametrised

X, LENGTHS, KEY = case("gru").x, np.array([2, 0, 5]), jax.random.key(0)
ADAM = optax.adam(0.1)

pytestmark = [
    pytest.mark.usefixtures("lenient_promotion"),
    pytest.mark.parametrize(
        "folder", sorted(SAVED.glob("*/checkpoints")), ids=lambda path: path.parent.name
    ),
]


def networks(seed):
    """Between them they have every weight, and every option that the release has."""
    lstm = case("lstm", hidden=3, directions=2, proj=2, peepholes=True, seed=seed).weights
    gru = case("gru", hidden=3, layers=2, bias="hh", seed=seed).weights
    simple = case("relu", hidden=3, bias=False, dtype="bfloat16", seed=seed).weights
    gru_options = {"reverse": True, "reset_after": False, "repeat_on_skip": True}
    hard_sigmoid = Parametrised("hardsigmoid", (0.2, 0.5))  # as the importers make it
    return {
        "lstm": build("lstm", lstm, gate_clip=0.5, gate_activation=hard_sigmoid),
        "gru": build("gru", gru, activation=jax.nn.elu, **gru_options),
        "relu": build("relu", simple),
    }


def train_state(seed):
    state = TrainState.create(apply_fn=None, params=networks(seed), tx=ADAM).replace(step=seed)
    return jax.tree.map(np.asarray, state.replace(opt_state=random_like(state.opt_state, seed)))


def linen_layer():
    return jaxrnn.linen.LSTM(3, num_layers=2, proj_size=2, peepholes=True)


def haiku_model():
    return hk.transform(lambda x, **kwargs: jaxrnn.haiku.GRU(3, bidirectional=True)(x, **kwargs))


def outputs(models):
    """Returns the results of the networks and layers that a checkpoint holds."""
    arguments = {"lengths": LENGTHS, "implementation": "reference"}
    return {
        "networks": {name: rnn(X, **arguments) for name, rnn in models["networks"].items()},
        "nnx": models["nnx"](X, **arguments),
        "linen": linen_layer().apply(models["linen"], X, **arguments),
        "haiku": haiku_model().apply(models["haiku"], None, X, **arguments),
    }


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [a.dtype for a in jax.tree.leaves(got)] == [a.dtype for a in jax.tree.leaves(want)]
    assert_close(got, want, 0)


def as_released(folder, tree):
    """Switches `repeat_on_skip` off for the release that did not have it."""
    if folder.parent.name != "ed845a0":
        return tree
    return tree | {"gru": dataclasses.replace(tree["gru"], repeat_on_skip=False)}


def test_pickles_and_flaxs_bytes(folder):
    models = pickle.loads((folder / "models.pickle").read_bytes())
    assert_same(models["networks"], as_released(folder, networks(1)))
    like = jax.eval_shape(linen_layer().init, KEY, X)
    models["linen"] = serialization.from_bytes(like, (folder / "linen.msgpack").read_bytes())
    assert_close(outputs(models), pickle.loads((folder / "outputs.pickle").read_bytes()))

    # Before 0.2.0 a network was a leaf to Flax, so those state dicts hold it whole.
    restored = serialization.from_state_dict(networks(2), models["state_dict"])
    assert_same(restored, models["networks"])


def test_a_train_state_from_orbax(folder):
    assert_same(
        ocp.StandardCheckpointer().restore(folder / "orbax", train_state(2)), train_state(1)
    )


def write(folder):
    layer = jaxrnn.nnx.GRU(4, 3, num_layers=2, reset_after=False, dropout=0.5, rngs=nnx.Rngs(0))
    nnx.update(layer, random_like(nnx.state(layer, nnx.Param)))
    layer.eval()
    models = {
        "networks": networks(1),
        "nnx": layer,
        "haiku": random_like(haiku_model().init(KEY, X)),
    }
    models["state_dict"] = serialization.to_state_dict(models["networks"])
    linen = random_like(linen_layer().init(KEY, X))

    results = jax.device_get(outputs(models | {"linen": linen}))
    write_new(folder / "models.pickle", pickle.dumps(models))
    write_new(folder / "linen.msgpack", serialization.to_bytes(linen))
    write_new(folder / "outputs.pickle", pickle.dumps(results))
    write_orbax(folder / "orbax", train_state(1))
