"""The CPU kernels at the ends of the number line: saturation, tiny values, vanishing slopes."""

import functools

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, build, case, cast, random_like, saturate

import jaxrnn


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_gradients(cell, implementation, *args):
    def network(weights, x, state):
        return build(cell, weights)(x, state, implementation=implementation)

    outputs, pull_back = jax.vjp(network, *args)
    return outputs, pull_back(random_like(outputs))


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [("lstm", "float32"), ("gru", "float32"), ("tanh", "float32"), ("lstm", "float64")],
)
def test_saturated_gates(cell, dtype):
    c, tolerance = case(cell, hidden=37, dtype=dtype), 2e-5 if dtype == "float32" else 1e-13
    for where in ("x", "bias", "c") if cell == "lstm" else ("x", "bias"):
        for size in (88, 1e3, 1e10, 1e30, np.inf):
            args = saturate(c.args, where, size)
            got, want = (with_gradients(cell, name, *args) for name in ("cpu", "reference"))
            if size == np.inf and where != "bias":
                # A slope of 0 times an infinity is NaN, and an infinite `c` may stay so.
                for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
                    np.testing.assert_array_equal(*(np.where(np.isfinite(v), 0, v) for v in (a, b)))
                assert where == "c" or all(np.isfinite(a).all() for a in (got[0][0], got[1][1]))
                got, want = jax.tree.map(lambda a: np.where(np.isfinite(a), a, 0), (got, want))
            assert_close(got, want, tolerance)
            with np.errstate(all="ignore"):
                y, _ = oracle.run(cell, *cast(args, "float64"))
            if where != "c" or size < np.inf:
                assert_close(got[0][0], y, tolerance)


@pytest.mark.parametrize(("dtype", "relative"), [("float32", 1e-6), ("float64", 1e-14)])
def test_tanh_keeps_its_relative_accuracy_down_to_the_smallest_normal(dtype, relative):
    width = 87  # interleaved vectors, single ones and a tail, on every instruction set
    x = np.geomspace(np.finfo(dtype).tiny, 2, 100 * width).astype(dtype).reshape(-1, 1, width)
    x = np.concatenate([x, -x, 0 * x[:1]])
    eye = np.eye(width, dtype=dtype)
    y, _ = jaxrnn.SimpleRNN([[jaxrnn.Weights(eye, 0 * eye)]])(x, implementation="cpu")
    np.testing.assert_allclose(y, np.tanh(x.astype("float64")), rtol=relative, atol=0)


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "float32"), ("gru", "float64")])
def test_a_vanishing_derivative_has_no_subnormals(cell, dtype):
    c = case(cell, batch=8, steps=10_000, inputs=2, hidden=9, dtype=dtype)  # rows for two threads

    def last(x):
        return c.rnn(x, c.state, implementation="cpu")[0][:, -1].sum()

    def outputs(state):
        return c.rnn(c.x, state, implementation="cpu")[0]

    backward = jax.jit(jax.grad(last))(c.x)
    _, forward = jax.jit(lambda state: jax.jvp(outputs, (state,), (state,)))(c.state)
    tiny = np.finfo(dtype).tiny
    for size in np.abs(np.asarray(backward)[:, ::-1]), np.abs(np.asarray(forward)):
        assert size[:, 0].all() and not size[:, -1].any()
        smallest = np.where(size > 0, size, np.inf).min(axis=(1, 2))
        assert np.all((tiny <= smallest) & (smallest < 100 * tiny))  # all of the range, and no more
