"""Networks as pytrees, and what the package says about itself."""

import dataclasses
import functools
import itertools
import pickle
import subprocess
import sys

import compositions as of
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, case, sweep_counts
from checks import lowered
from problems import Problem

import jaxrnn
import jaxrnn.__main__


def shapes_only(network, *sizes, **options):
    return jax.eval_shape(lambda: network.init(jax.random.key(0), *sizes, **options))


def test_init_draws_every_weight_on_its_own():
    rnn = jaxrnn.GRU.init(jax.random.key(0), 200, 100, num_layers=2, bidirectional=True)
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(rnn)]
    assert len({leaf[0] for leaf in leaves}) == len(leaves) == 16
    for leaf in leaves:
        assert leaf.dtype == "float32"
        assert -0.1 <= leaf.min() < -0.09 and 0.09 < leaf.max() <= 0.1


def test_checkpoint_paths_and_shapes():
    rnn = shapes_only(
        jaxrnn.LSTM, 3, 5, num_layers=2, bidirectional=True, proj_size=2, peepholes=True
    )
    leaves = {jax.tree_util.keystr(path): a.shape for path, a in jax.tree.leaves_with_path(rnn)}
    assert len(leaves) == 24
    assert list(leaves.items())[-6:] == [
        (".layers[1][1].w_ih", (4, 20)),
        (".layers[1][1].w_hh", (2, 20)),
        (".layers[1][1].b_ih", (20,)),
        (".layers[1][1].b_hh", (20,)),
        (".layers[1][1].w_proj", (5, 2)),
        (".layers[1][1].peepholes", (3, 5)),
    ]


def test_options_are_static_and_survive_a_pickle():
    c = case("gru")
    rnn = dataclasses.replace(c.rnn, reset_after=False, activation="relu")
    copy = pickle.loads(pickle.dumps(jax.tree.map(lambda leaf: leaf, rnn)))
    assert jax.tree.structure(copy) == jax.tree.structure(rnn) != jax.tree.structure(c.rnn)
    assert_close(copy, rnn, 0)


def test_networks_are_immutable():
    rnn = case("tanh").rnn
    assert isinstance(rnn.layers, tuple) and isinstance(rnn.layers[0], tuple)
    for owner, name in [(rnn, "reverse"), (rnn.layers[0][0], "w_ih")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)


def test_repr_is_one_line():
    rnn = shapes_only(jaxrnn.GRU, 3, 5, num_layers=2, bias=False, dtype="bfloat16", gate_clip=2)
    assert repr(rnn) == (
        "GRU(input_size=3, hidden_size=5, num_layers=2, bias=False, dtype=bfloat16, gate_clip=2)"
    )
    assert repr(rnn.layers[0][0]) == "Weights(w_ih=bfloat16[3, 15], w_hh=bfloat16[5, 15])"
    assert "w_ih=0" in repr(jax.tree.map(lambda _: 0, rnn))


def test_initial_state():
    lstm = shapes_only(jaxrnn.LSTM, 3, 5, bidirectional=True, proj_size=2, dtype="float16")
    h, c = lstm.initial_state(7)
    assert (h.shape, c.shape, c.dtype) == ((2, 7, 2), (2, 7, 5), jnp.float16)
    h = case("gru").rnn.initial_state(dtype="float64")
    assert (h.shape, h.dtype, h.any()) == ((1, 7), jnp.float64, False)


def test_explain_needs_only_shapes():
    explanation = shapes_only(jaxrnn.LSTM, 3, 5, activation=jnp.sort).explain(
        jax.ShapeDtypeStruct((2, 9, 3), "float32"), lengths=[9, 1]
    )
    assert explanation.implementation == "reference"
    assert "not cpu: the general kernel has no `sort`" in str(explanation)


@pytest.mark.parametrize("activation", ["tanh", "relu", jnp.tanh, jax.nn.relu])
def test_standard_activations_run_on_kernels(activation):
    c = case("tanh")
    rnn = dataclasses.replace(c.rnn, activation=activation, reverse=True)
    assert rnn.explain(c.x).implementation == "cpu"
    assert rnn.explain(c.x, implementation="reference").implementation == "reference"


@pytest.mark.parametrize("time_major", [False, True])
def test_explain_names_what_runs(time_major):
    rnn, chosen = case("gru").rnn, {}
    for batch, steps in itertools.product([2, 8, 64, 4096], [1, 100]):
        x = jax.ShapeDtypeStruct((steps, batch, 4) if time_major else (batch, steps, 4), "float32")
        chosen[batch, steps] = rnn.explain(x, time_major=time_major).implementation
        program = lowered("cpu", functools.partial(rnn, time_major=time_major), x)
        assert bool(sweep_counts(program)) == (chosen[batch, steps] == "cpu")
    assert set(chosen.values()) == {"cpu"}


@pytest.mark.parametrize(
    ("members", "rows", "hidden", "kernels"),
    [
        (1, 1, 7, set()),
        (1, 2, 7, {"forward", "adjoint"}),
        (1, 1, 200, set()),
        (1, 1, 500, {"forward"}),
        (3, 1, 7, set()),
        (2000, 1, 7, {"forward"}),
    ],
)
def test_one_step_takes_the_kernels_that_pay_after_vmap(members, rows, hidden, kernels):
    rnn, x = case("gru", hidden=hidden).rnn, np.ones((rows, 4), "float32")

    def loss(rnns, x):
        return jax.vmap(lambda rnn: jax.vmap(rnn.step)(x)[0])(rnns).sum()

    rnns = jax.tree.map(lambda w: jax.ShapeDtypeStruct((members, *w.shape), w.dtype), rnn)
    assert set(sweep_counts(lowered("cpu", jax.grad(loss), rnns, x))) == kernels


@pytest.mark.parametrize(
    ("cell", "batch", "transform"),
    [
        *((cell, batch, of.jvp_of_grad) for cell, batch in [("lstm", 1), ("gru", 1), ("lstm", 2)]),
        # A penalty on x gives the state no tangent, and so skips products.
        *((cell, batch, of.penalty) for cell in ("lstm", "gru") for batch in (1, 2)),
        *(("gru", batch, of.grad_of_grad) for batch in (1, 2)),
    ],
)
def test_one_step_has_the_right_derivatives(cell, batch, transform):
    p = Problem(cell, ("mask",), batch=batch, steps=1)
    p.flags["mask"] = np.arange(batch)[:, None] == 0
    p.check_transform(transform, None, None)


def test_naming_the_kernels_holds_for_one_step():
    call = functools.partial(case("gru").rnn, implementation="cpu")
    assert sweep_counts(lowered("cpu", call, np.ones((1, 4), "float32"))) == {"forward": 1}


def test_report(capsys):
    jaxrnn.__main__.main()
    report = " ".join(capsys.readouterr().out.split())
    for part in (
        f"jax {jax.__version__}",
        "instruction set: ",
        "cpu available",
        "miopen unavailable",
    ):
        assert part in report


def test_import_is_light_and_needs_no_extension():
    program = """
import sys
sys.modules["_jaxrnn"] = None
import jax, jaxrnn
jaxrnn.cells, jaxrnn.interop
assert not {"torch", "flax", "optax", "onnx", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
rnn = jaxrnn.SimpleRNN([[jaxrnn.Weights([[2.0]], [[1.0]])]], activation="relu")
print(rnn([[1.0], [3.0]])[1].item(), rnn.explain([[1.0]]))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.startswith("8.0 implementation='reference'")
    assert "extension module did not load" in output
