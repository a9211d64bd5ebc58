"""The drop-ins against Haiku's own unrolls."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, random_like, score

hk = pytest.importorskip("haiku")
import jaxrnn.haiku  # noqa: E402

X = np.random.default_rng(0).normal(size=(5, 3, 4)).astype("float32")
RESETS = np.eye(5, 3, -1, bool)

pytestmark = pytest.mark.usefixtures("lenient_promotion")


def compare(
    make_core,
    inputs=X,
    runs_on=("cpu",),
    batch=3,
    context=contextlib.nullcontext,
    name="dynamic_unroll",
    dtype="float32",
    **settings,
):
    """In results, gradients, Haiku's state, and the random numbers drawn afterwards."""

    def model(library):
        def forward():
            with context():
                core = make_core()
                state = jax.tree.map(
                    lambda a: np.full(a.shape, 0.5, dtype), core.initial_state(batch)
                )
                hk.set_state("elsewhere", hk.get_state("elsewhere", (), "float32", jnp.ones) + 1)
                results = getattr(library, name)(core, inputs, state, **settings)
                return results, jax.random.normal(hk.next_rng_key())

        return hk.transform_with_state(forward)

    theirs, ours, key = model(hk), model(jaxrnn.haiku), jax.random.key(0)
    shapes = jax.eval_shape(theirs.init, key)
    assert jax.eval_shape(ours.init, key) == shapes
    arguments = *jax.tree.map(lambda a: a / 4, random_like(shapes)), key
    assert jax.eval_shape(ours.apply, *arguments) == jax.eval_shape(theirs.apply, *arguments)
    assert tuple(e.implementation for e in jaxrnn.explain(ours.apply, *arguments)) == runs_on
    got, want = (jax.value_and_grad(lambda *a, m=m: score(m.apply(*a))) for m in (ours, theirs))
    assert_close(jax.jit(got)(*arguments), jax.jit(want)(*arguments))


def test_lstm_batch_major():
    compare(lambda: hk.LSTM(6), X.swapaxes(0, 1), time_major=False)


def test_gru_unbatched_and_reversed():
    compare(lambda: hk.GRU(6), X[:, 0], batch=None, reverse=True, runs_on=("loop",))


def test_resets_around_a_deep_core_in_reverse():
    def core():
        return hk.ResetCore(hk.DeepRNN([hk.LSTM(6), hk.Linear(5), jax.nn.relu, hk.VanillaRNN(2)]))

    compare(core, (X, RESETS), reverse=True)


def test_skip_connections_and_one_reset_for_all_rows():
    def core():
        cores = [hk.VanillaRNN(6, double_bias=False), hk.IdentityCore(), hk.VanillaRNN(2)]
        return hk.ResetCore(hk.deep_rnn_with_skip_connections(cores))

    compare(core, (X, RESETS[:, 1]))


class Subclass(hk.LSTM):
    pass


def halving_getter():
    return hk.custom_getter(lambda next_getter, value, _: next_getter(value) / 2)


class Counting(hk.VanillaRNN):
    def __call__(self, x, state):
        hk.set_state("steps", hk.get_state("steps", (), "float32", jnp.zeros) + 1)
        return super().__call__(x, state)


@pytest.mark.parametrize(
    ("make_core", "options"),
    [
        (lambda: Subclass(6), {"return_all_states": True, "context": halving_getter}),
        (lambda: hk.DeepRNN([hk.VanillaRNN(6), lambda y: y - jnp.mean(y)]), {}),
        (lambda: Counting(6), {}),
        (lambda: hk.LSTM(6), {"name": "static_unroll"}),
    ],
)
def test_other_cores_and_calls(make_core, options):
    compare(make_core, **options)


class Clocked(hk.VanillaRNN):
    steps = 0

    def __call__(self, x, state):
        self.steps += 1
        return super().__call__(x * self.steps, state)


def counting_layer():
    steps = itertools.count(1)

    def layer(x):
        return x * next(steps)

    return layer


@pytest.mark.parametrize(
    "make_core",
    [
        lambda: Clocked(6),
        lambda: hk.DeepRNN([hk.VanillaRNN(6), Clocked(2)]),
        lambda: hk.DeepRNN([hk.Sequential([counting_layer()]), hk.VanillaRNN(6)]),
        lambda: hk.DeepRNN([hk.to_module(counting_layer())(), hk.VanillaRNN(6)]),
        lambda: hk.DeepRNN([hk.BatchApply(counting_layer(), 1), hk.VanillaRNN(6)]),
        lambda: hk.DeepRNN([jax.tree_util.Partial(counting_layer()), hk.VanillaRNN(6)]),
        lambda: hk.DeepRNN([jax.named_call(counting_layer()), hk.VanillaRNN(6)]),
    ],
)
def test_static_unroll_runs_a_users_python_at_every_step(make_core):
    compare(make_core, X[:3], name="static_unroll", runs_on=("scan",))


def test_static_unroll_scans_a_core_made_of_haikus_own():
    def core():
        layers = [hk.LSTM(6), jax.nn.relu, hk.Linear(5), jnp.tanh, hk.VanillaRNN(2)]
        return hk.ResetCore(hk.DeepRNN(layers))

    compare(core, (X, RESETS), name="static_unroll")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs_on"), [("dynamic_unroll", ("cpu",)), ("static_unroll", ("scan",))]
)
def test_a_core_that_draws_random_numbers(name, runs_on):
    def core():
        return hk.DeepRNN([lambda x: hk.dropout(hk.next_rng_key(), 0.5, x), hk.VanillaRNN(6)])

    compare(core, name=name, runs_on=runs_on)


def test_haiku_unrolls_a_state_that_no_scan_could_carry():
    compare(
        lambda: hk.VanillaRNN(2), X[:2], name="static_unroll", dtype="float16", runs_on=("scan",)
    )


def test_a_plain_function_outside_a_transform():
    y, total = jaxrnn.haiku.dynamic_unroll(lambda x, s: (s, s + x), jnp.arange(4.0), 0.0)
    assert (y.tolist(), total) == ([0, 0, 1, 3], 6)


@pytest.mark.parametrize("core", [hk.VanillaRNN, pytest.param(hk.GRU, marks=pytest.mark.slow)])
def test_a_second_eager_call_compiles_nothing(core, caplog):
    model = hk.transform(lambda: jaxrnn.haiku.dynamic_unroll(core(20), X, X[0].repeat(5, 1)))
    parameters = random_like(jax.eval_shape(model.init, jax.random.key(0)))
    with jax.log_compiles():
        model.apply(parameters, None)
        assert "Compiling" in caplog.text
        caplog.clear()
        model.apply(parameters, None)
    assert "Compiling" not in caplog.text
