"""The drop-in against Haiku's own `dynamic_unroll`."""

import contextlib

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


def compare(make_core, inputs=X, fused=True, batch=3, context=contextlib.nullcontext, **settings):
    def model(unroll):
        def forward():
            with context():
                core = make_core()
                state = jax.tree.map(
                    lambda a: np.full(a.shape, 0.5, "float32"), core.initial_state(batch)
                )
                return unroll(core, inputs, state, **settings)

        return hk.without_apply_rng(hk.transform(forward))

    theirs, ours, key = (
        model(hk.dynamic_unroll),
        model(jaxrnn.haiku.dynamic_unroll),
        jax.random.key(0),
    )
    shapes = jax.eval_shape(theirs.init, key)
    assert jax.eval_shape(ours.init, key) == shapes
    parameters = jax.tree.map(lambda a: a / 4, random_like(shapes))
    assert jax.eval_shape(ours.apply, parameters) == jax.eval_shape(theirs.apply, parameters)
    assert ("@execute" in jax.jit(ours.apply).lower(parameters).as_text()) == fused
    got, want = (jax.value_and_grad(lambda p, m=m: score(m.apply(p))) for m in (ours, theirs))
    assert_close(jax.jit(got)(parameters), jax.jit(want)(parameters))


def test_lstm_batch_major():
    compare(lambda: hk.LSTM(6), X.swapaxes(0, 1), time_major=False)


def test_gru_unbatched_and_reversed():
    compare(lambda: hk.GRU(6), X[:, 0], batch=None, reverse=True)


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


def passive_interceptor():
    return hk.intercept_methods(lambda call, args, kwargs, _: call(*args, **kwargs))


@pytest.mark.parametrize(
    ("make_core", "options"),
    [
        (lambda: Subclass(6), {}),
        (lambda: hk.DeepRNN([hk.LSTM(6), lambda y: y - jnp.mean(y)]), {}),
        (lambda: hk.LSTM(6), {"return_all_states": True}),
        (lambda: hk.LSTM(6), {"context": halving_getter}),
        (lambda: hk.LSTM(6), {"context": passive_interceptor}),
    ],
)
def test_anything_else_is_left_to_haiku(make_core, options):
    compare(make_core, fused=False, **options)


def test_a_plain_function_outside_a_transform():
    y, total = jaxrnn.haiku.dynamic_unroll(lambda x, s: (s, s + x), jnp.arange(4.0), 0.0)
    assert (y.tolist(), total) == ([0, 0, 1, 3], 6)
