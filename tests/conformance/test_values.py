"""Values and first derivatives against the plain loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import CELLS, IMPLEMENTATIONS, assert_close, build, case, cast, random_like

import jaxrnn

every_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)

LENGTHS = np.array([4, 0, 5])
MASK = np.array([[1, 1, 0, 1, 1], [1, 0, 1, 1, 0], [0, 1, 1, 0, 1]], bool)
# Flags fall on first, skipped and last steps.
RESETS = np.array([[1, 0, 1, 1, 1], [0, 0, 1, 0, 0], [1, 0, 1, 0, 1]], bool)
PATTERNS = {
    "full": {},
    "lengths": {"lengths": LENGTHS},
    "resets": {"resets": RESETS},
    "all": {"lengths": LENGTHS, "mask": MASK, "resets": RESETS},
}


def real_steps(lengths=None, mask=True, **_):
    return (np.arange(5) < (np.full(3, 5) if lengths is None else lengths)[:, None]) & mask


def ours(cell, c, implementation, steps, **options):
    def run(steps, *args):
        def network(weights, x, state):
            return build(cell, weights, **options)(x, state, implementation=implementation, **steps)

        outputs, pull_back = jax.vjp(network, *args)
        return outputs, pull_back(random_like(outputs))

    return jax.jit(run)(steps, *c.args)


def loops(cell, c, steps, **options):
    run = functools.partial(
        oracle.run, cell, valid=real_steps(**steps), resets=steps.get("resets"), **options
    )
    args = cast(c.args, "float64")
    return oracle.with_gradients(run, args, random_like(run(*args)))


@pytest.mark.parametrize(
    ("cell", "pattern"), [*((cell, "all") for cell in CELLS), ("lstm", "full"), ("gru", "resets")]
)
def test_bidirectional_stack(cell, pattern):
    c = case(cell, layers=2, directions=2)
    want = loops(cell, c, PATTERNS[pattern])
    for implementation in IMPLEMENTATIONS:
        got = ours(cell, c, implementation, PATTERNS[pattern])
        assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {np.dtype("float32")}
        assert_close(got, want)


@pytest.mark.parametrize(
    ("cell", "bias"), [("lstm", False), ("lstm", "hh"), ("gru", "ih"), ("gru", "hh")]
)
def test_reversed_float64_with_absent_biases(cell, bias):
    c = case(cell, dtype="float64", bias=bias)
    want = loops(cell, c, PATTERNS["all"], reverse=True)
    for implementation in IMPLEMENTATIONS:
        assert_close(ours(cell, c, implementation, PATTERNS["all"], reverse=True), want, 1e-13)


ACTIVATIONS = {
    jnp.sin: oracle.np.sin,
    "hard_sigmoid": lambda z: oracle.np.clip(z / 6 + 0.5, 0, 1),
    "relu": oracle.relu,
    "elu": lambda z: oracle.np.where(z > 0, z, oracle.np.expm1(z)),
}


@pytest.mark.parametrize(
    ("cell", "weights", "options", "named"),
    [
        ("lstm", {"proj": 3, "layers": 2, "directions": 2}, {}, "w_proj"),
        ("lstm", {"peepholes": True}, {"gate_clip": 0.4}, "gate_clip, peepholes"),
        ("lstm", {}, {"activation": jnp.sin, "gate_activation": "hard_sigmoid"}, "activation"),
        ("gru", {}, {"reset_after": False, "reverse": True}, "reset_after"),
        ("gru", {"bias": "ih"}, {"gate_clip": 0.3, "activation": "relu"}, "gate_clip"),
        ("tanh", {}, {"activation": "elu"}, "activation"),
        ("relu", {}, {"gate_clip": 0.5}, "gate_clip"),
    ],
)
def test_rare_formulas(cell, weights, options, named):
    c = case(cell, **weights)
    functions = {name: ACTIVATIONS.get(value, value) for name, value in options.items()}
    want = loops(cell, c, PATTERNS["all"], **functions)
    assert_close(ours(cell, c, None, PATTERNS["all"], **options), want)
    rnn = build(cell, c.weights, **options)
    assert rnn.explain(c.x).implementation == "reference"
    with pytest.raises(jaxrnn.UnsupportedError, match=named):
        rnn(c.x, implementation="cpu")


@pytest.mark.parametrize(
    ("cell", "dtype", "tolerance"), [("lstm", "bfloat16", 2**-8), ("gru", "float16", 2**-11)]
)
def test_sixteen_bits_round_only_once(cell, dtype, tolerance):
    c = case(cell, layers=2, dtype=dtype)
    want = loops(cell, c, {})
    for implementation in IMPLEMENTATIONS:
        got = ours(cell, c, implementation, {})
        assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {jnp.dtype(dtype)}
        assert_close(got, want, tolerance)


@every_implementation
def test_float32_state_streams_a_bfloat16_network_without_loss(implementation):
    c = case("lstm", steps=40, dtype="bfloat16")
    rnn, start = functools.partial(c.rnn, implementation=implementation), cast(c.state, "float32")
    y, whole = rnn(c.x, start)
    streamed, _ = jax.lax.scan(
        lambda state, x: rnn(x[:, None], state)[::-1], start, c.x.swapaxes(0, 1)
    )
    assert (y.dtype, whole[1].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(streamed, whole, 1e-6)


@pytest.mark.parametrize(
    ("weights", "x", "y"),
    [("bfloat16", "float16", "float32"), ("float32", "float64", "float64")],
)
def test_types_promote(weights, x, y):
    c = case("gru", dtype=weights)
    outputs = jax.eval_shape(c.rnn, cast(c.x, x))
    assert [leaf.dtype for leaf in outputs] == [y, y]


def counter(directions=1, **options):
    """Its output is the running sum of its positive inputs."""
    return jaxrnn.SimpleRNN(
        [[jaxrnn.Weights([[1.0]], [[1.0]])] * directions], activation="relu", **options
    )


@every_implementation
def test_worked_examples(implementation):
    def run(rnn, *state, **steps):
        y, h = rnn([[1.0], [10], [100], [1000]], *state, implementation=implementation, **steps)
        return y.T.tolist(), h[:, 0].tolist()

    seeds = [[0.5], [0.25]]
    assert run(counter(2), lengths=2) == ([[1, 11, 0, 0], [11, 10, 0, 0]], [11, 11])
    assert run(counter(reverse=True), mask=[1, 0, 1, 0]) == ([[101, 0, 100, 0]], [101])
    assert run(counter(2), seeds, resets=[1, 0, 0, 1]) == (
        [[1, 11, 111, 1000], [111, 110, 100, 1000.25]],
        [1000, 111],
    )


@every_implementation
def test_seventy_thousand_steps(implementation):
    assert counter()(np.ones((70_000, 1)), implementation=implementation)[1].item() == 70_000


@pytest.mark.parametrize(
    ("cell", "implementation", "options"),
    [
        *((cell, "cpu", {}) for cell in CELLS),
        ("lstm", "reference", {}),
        ("gru", None, {"gate_clip": 9.0}),
    ],
)
def test_nan_is_contained(cell, implementation, options):
    c, real = case(cell, directions=2), real_steps(**PATTERNS["all"])[..., None]
    rnn = build(cell, c.weights, **options)

    @jax.jit
    def run(x, cotangent):
        def outputs(rnn, x):
            return rnn(x, c.state, implementation=implementation, **PATTERNS["all"])[0]

        y, pull_back = jax.vjp(outputs, rnn, x)
        return y, *pull_back(cotangent)

    ones = np.ones((3, 5, 14), "float32")
    clean = y, _, dx = run(c.x, ones)
    assert_close(run(np.where(real, c.x, np.nan), np.where(real, ones, np.inf)), clean, 0)
    assert not np.where(real, 0, y).any() and not np.where(real, 0, dx).any()

    poisoned = np.zeros((3, 5, 1), bool)
    poisoned[2, 2] = True  # an episode of one step, between two others
    spoilt_y, _, spoilt_dx = run(np.where(poisoned, np.nan, c.x), ones)
    assert np.isnan(spoilt_y[2, 2]).all()
    assert_close(*([np.where(poisoned, 0, a) for a in p] for p in [(spoilt_y, spoilt_dx), (y, dx)]))


def test_layouts_agree():
    c = case("lstm", layers=2)
    y, state = c.rnn(c.x, c.state, **PATTERNS["all"])
    flipped = {name: steps.T for name, steps in PATTERNS["all"].items()}
    time_major = c.rnn(c.x.swapaxes(0, 1), c.state, time_major=True, **flipped)
    assert_close(time_major, (y.swapaxes(0, 1), state))
    row = {name: steps[2] for name, steps in PATTERNS["all"].items()}
    alone = c.rnn(c.x[2], [part[:, 2] for part in c.state], **row)
    assert_close(alone, (y[2], [part[:, 2] for part in state]))


def test_lists_and_any_strides_are_accepted():
    c = case("gru", dtype="float64")
    want = c.rnn(c.x, c.state, mask=MASK)
    backwards = c.x[::-1, ::-1].copy()[::-1, ::-1]
    assert_close(c.rnn(backwards, c.state.astype(">f8"), mask=MASK.astype("float32")), want, 0)
    assert_close(c.rnn(c.x.tolist(), c.state.tolist(), mask=(MASK * 1).tolist()), want, 0)


@every_implementation
def test_empty_batch_and_time(implementation):
    c = case("lstm", directions=2)
    rnn = functools.partial(c.rnn, implementation=implementation)
    assert_close(rnn(c.x[:, :0], c.state, lengths=[0, 0, 0]), (np.zeros((3, 0, 14)), c.state))
    y, (h, _) = rnn(c.x[:0], lengths=[])
    assert (y.shape, h.shape) == ((0, 5, 14), (2, 0, 7))


@pytest.mark.parametrize(
    ("dtype", "lengths", "clamped"),
    [
        ("int8", [-128, 127], [0, 127]),
        ("uint32", [2**32 - 1, 3], [200, 3]),
        ("int64", [2**32 + 1, -(2**32) + 1], [200, 0]),
    ],
)
def test_traced_lengths_are_clamped_without_wrapping(dtype, lengths, clamped):
    run = jax.jit(lambda lengths: counter()(np.ones((2, 200, 1)), lengths=lengths)[1])
    assert run(np.array(lengths, dtype)).ravel().tolist() == clamped


def test_one_compilation_serves_all_lengths():
    c = case("gru")
    c.rnn(c.x, lengths=[1, 2, 3])
    with jax.no_tracing(True):
        y, _ = c.rnn(c.x, lengths=[5, 0, 2])
    assert np.any(y, axis=-1).sum(axis=1).tolist() == [5, 0, 2]


def test_dropout_has_one_mask_for_each_key():
    c = case("gru", layers=3)
    run = functools.partial(c.rnn, dropout=0.4, key=jax.random.key(1))
    y, state = run(c.x, implementation="cpu")
    assert_close(run(c.x, implementation="reference"), (y, state))
    assert_close(run(c.x.swapaxes(0, 1), time_major=True), (y.swapaxes(0, 1), state))
    assert np.abs(run(c.x, key=jax.random.key(2), implementation="cpu")[0] - y).max() > 0.01


def test_dropout_acts_between_layers_only():
    copy = [jaxrnn.Weights(np.eye(4), np.zeros((4, 4)))]
    rnn = jaxrnn.SimpleRNN([copy] * 3, activation="relu")
    y, _ = rnn(np.ones((50, 50, 4)), dropout=0.75, key=jax.random.PRNGKey(0))
    assert np.unique(y).tolist() == [0, 16]
    assert np.mean(np.asarray(y) > 0) == pytest.approx(1 / 16, abs=0.01)


@pytest.mark.parametrize("cell", CELLS)
def test_one_small_step_by_default(cell):
    """It runs as plain JAX, with a skipped row of NaN, a reset row and an ordinary one."""
    c = case(cell, steps=1, layers=2, directions=2)
    mask, resets = np.array([[0], [1], [1]], bool), np.array([[1], [1], [0]], bool)
    run = functools.partial(oracle.run, cell, valid=mask, resets=resets)
    args = cast(c.args, "float64")
    want = oracle.with_gradients(run, args, random_like(run(*args)))
    c.x[0] = np.nan
    assert_close(ours(cell, c, None, {"mask": mask, "resets": resets}), want)
