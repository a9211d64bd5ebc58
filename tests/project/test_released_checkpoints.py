"""What the code of each released commit stored opens whole, and computes what it did then.

Never write the files in `saved/*/checkpoints` again. To add a release's, run this file with that
release's package first on the path:

    PYTHONPATH=RELEASE:tests/support python tests/project/test_released_checkpoints.py NAME
"""

import dataclasses
import pickle
import sys
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import assert_close, build, case, random_like
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxrnn
import jaxrnn.haiku
import jaxrnn.linen
import jaxrnn.nnx
from jaxrnn.interop._activations import Parametrised

SAVED = Path(__file__).parents[1] / "saved"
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
    later = {"repeat_on_skip": True} if hasattr(jaxrnn.GRU, "repeat_on_skip") else {}
    hard_sigmoid = Parametrised("hardsigmoid", (0.2, 0.5))  # as the importers make it
    return {
        "lstm": build("lstm", lstm, gate_clip=0.5, gate_activation=hard_sigmoid),
        "gru": build("gru", gru, reverse=True, reset_after=False, activation=jax.nn.elu, **later),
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

    # These releases' networks were leaves to Flax, so its state dicts held them whole.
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

    folder.mkdir(parents=True)
    (folder / "models.pickle").write_bytes(pickle.dumps(models))
    (folder / "linen.msgpack").write_bytes(serialization.to_bytes(linen))
    results = jax.device_get(outputs(models | {"linen": linen}))
    (folder / "outputs.pickle").write_bytes(pickle.dumps(results))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "orbax", train_state(1))
    (folder / "orbax/commit_success.txt").write_text("Committed.\n")  # it held the full path


if __name__ == "__main__":
    write(SAVED / sys.argv[1] / "checkpoints")
