"""What a rewrite may do to the user's numbers, on a network and on the general kernel alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from checks import lowered
from jax import lax
from jax.nn import sigmoid

import jaxrnn

T, B, H = 9, 5, 24
on_both = pytest.mark.parametrize(("squash", "runs_on"), [(jnp.tanh, "cpu"), (jnp.sin, "loop")])
pytestmark = pytest.mark.usefixtures("lenient_promotion")


def noise(*shape, scale=1.0, dtype="float32", seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(dtype)


U, FIRST, XS, BIAS = noise(H, H, scale=0.1), noise(B, H), noise(T, B, H), noise(H, scale=0.3)


def unroll(cell, first, xs):
    return lax.scan(lambda h, x: (cell(h, x),) * 2, first, xs)[1]


def both(function, *args, runs_on):
    """Returns the fused and the plain results."""
    fused = jaxrnn.fuse(function)
    assert [entry.implementation for entry in jaxrnn.explain(fused, *args)] == [runs_on]
    return jax.jit(fused)(*args), jax.jit(function)(*args)


SUMS = {
    "a difference first": lambda q, x, far, b: q + (x - far) + b,
    "a sum first": lambda q, x, far, b: q + (x + -far) + b,
    "the offset as the bias": lambda q, x, far, b: q + (x - far),
    "the bias first": lambda q, x, far, b: (b + q) + (x - far),
    "a literal": lambda q, x, far, b: b + (q + (x - 1e6)),
    "a factor": lambda q, x, far, b: (q + (x - far) + b) * 0.3,
}


@on_both
@pytest.mark.parametrize("name", SUMS)
def test_a_large_input_meets_its_offset_as_written(name, squash, runs_on):
    def run(u, b, far, xs):
        return unroll(lambda h, x: squash(SUMS[name](h @ u, x, far, b)), FIRST, xs)

    assert_close(*both(run, U, BIAS, np.full(H, 1e6, "float32"), XS + 1e6, runs_on=runs_on))


@on_both
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_total_adds_its_terms_in_order(squash, runs_on, dtype):
    """The first term cancels the start. In float16 the later ones then stop counting."""

    def run(u, xs, terms):
        def step(carry, now):
            h = squash(carry[0] @ u + now[0])
            return (h, carry[1] + (now[1] + (h * h).mean()).astype(dtype)), None

        return lax.scan(step, (FIRST, -terms[0].astype(dtype)), (xs, terms))[0][1]

    terms = np.float32([2**15 if dtype == "float16" else 2**24, 0, 0, 0, 2048, 0, 0, 0, 0])
    assert_close(*both(run, U, XS, terms, runs_on=runs_on), 1e-6)


@on_both
def test_a_float32_total_of_float16_terms_does_not_overflow(squash, runs_on):
    def run(u, h, xs):
        def step(carry, x):
            h = squash(carry[0] @ u + x)
            return (h, carry[1] + (200 * h * h).sum().astype("float32")), None

        return lax.scan(step, (h, np.float32(0)), xs)[0][1]

    got, want = both(run, *(a.astype("float16") for a in (U, FIRST, XS)), runs_on=runs_on)
    assert 65504 < want < np.inf
    assert_close(got, want, 2e-3)


@on_both
@pytest.mark.parametrize("state_type", ["float16", "float32"])
def test_float32_weights_cast_in_the_step_get_a_float32_gradient(squash, runs_on, state_type):
    """Each step's gradient fits in float16, and their sum does not. The read-out's is alike."""

    def loss(weights, h, xs):
        def step(h, x):
            u, b, v = (w.astype("float16") for w in weights)
            h = squash(h.astype("float16") @ u + x + b)
            return h.astype(state_type), h @ v

        return 256 * lax.scan(step, h, xs)[1].astype("float32").sum()

    weights, xs = (U, BIAS / 9, abs(U)), noise(200, B, H, scale=0.1, dtype="float16") + 0.5
    got, want = both(jax.grad(loss), weights, FIRST.astype(state_type), xs, runs_on=runs_on)
    assert all(65504 < abs(gradient).max() < np.inf for gradient in want)
    assert_close(got, want, 5e-3)


@on_both
def test_a_factor_is_not_folded_into_float16_weights(squash, runs_on):
    def run(u, h, xs):
        return unroll(lambda h, x: squash(x + (h @ u) * 1000), h, xs)

    u = np.zeros_like(U)
    u[0, 1] = 100  # of a unit that stays zero
    arrays = (a.astype("float16") for a in (u, 0 * FIRST, XS * (np.arange(H) > 0)))
    assert_close(*both(run, *arrays, runs_on=runs_on), 2e-3)


@on_both
def test_the_steps_rounding_of_weights_and_inputs_is_kept(squash, runs_on):
    """Both lie halfway between what bfloat16 holds, so without the casts the sums are far off."""

    def run(u, xs, far):
        def cell(h, x):
            h, w, x = (a.astype("bfloat16") for a in (h, u, x))
            return squash(h @ w + (x - far)).astype("float32")

        return unroll(cell, np.ones_like(FIRST), xs)

    u = np.zeros_like(U)
    u[:2] = [[64.2], [-64]]
    xs = np.full_like(XS, 256.9)
    assert_close(*both(run, u, xs, jnp.full(H, 256, "bfloat16"), runs_on=runs_on), 1e-2, floor=1)


@pytest.mark.parametrize(("platform", "element"), [("cpu", "f32"), ("tpu", "bf16")])
def test_mixed_precision_is_a_network_in_the_type_that_pays(monkeypatch, platform, element):
    nn = pytest.importorskip("flax.linen")
    model = nn.RNN(nn.LSTMCell(H, dtype=jnp.bfloat16), time_major=True)
    shapes = jax.eval_shape(model.init, jax.random.key(0), XS)
    parameters = jax.tree.map(lambda a: noise(*a.shape, scale=0.2), shapes)
    jax.clear_caches()  # which know nothing of a pretended platform
    monkeypatch.setattr(jaxrnn._choice.choose, "platform_of", lambda _: platform)
    got, want = both(model.apply, parameters, XS, runs_on={"tpu": "reference"}.get(platform, "cpu"))
    assert got.dtype == want.dtype == np.float32
    assert_close(got, want, 2e-2)
    program = lowered("cpu", jaxrnn.fuse(model.apply), parameters, XS)
    assert f"@execute(%arg0: tensor<{H}x{4 * H}x{element}>" in program


@pytest.mark.parametrize(
    ("mix", "bias", "runs_on"),
    [
        (lambda z, h, n: (1 - z) * h + z * n, -15, "loop"),
        (lambda z, h, n: h + z * (n - h), -15, "loop"),
        (lambda z, h, n: (1 - z) * n + z * h, 1, "cpu"),
    ],
)
def test_a_small_gate_keeps_its_digits(mix, bias, runs_on):
    def run(u, xs):
        def cell(h, x):
            q = jnp.split(h @ u, 3, -1)
            r, z = sigmoid(x + q[0]), sigmoid(q[1] - x + bias)
            return mix(z, h, jnp.tanh(x + r * q[2]))

        return unroll(cell, 0 * FIRST, xs)

    assert_close(*both(run, noise(H, 3 * H, scale=0.1), XS, runs_on=runs_on))


@pytest.mark.parametrize("bits", [(5, 10), (8, 7)])
def test_reduce_precision_flushes_what_xla_flushes(bits):
    def run(u, xs):
        return unroll(lambda h, x: jnp.sin(h @ u + 1e4 * lax.reduce_precision(x, *bits)), FIRST, xs)

    assert_close(*both(run, U, XS * 1e-4, runs_on="loop"))


@pytest.mark.parametrize("exponent", [2.0, -1.0, 0.5, -0.5, 1.5])
def test_a_float_exponent(exponent):
    def run(u, xs):
        return unroll(
            lambda h, x: jnp.sin(h @ u + x) / (h * h + 1) ** exponent / 4, FIRST, xs
        ).sum()

    assert_close(*both(jax.value_and_grad(run), U, XS, runs_on="loop"), 1e-4)
    (call,) = jax.make_jaxpr(jaxrnn.fuse(lambda: run(U, XS)))().eqns[:1]
    (loop,) = (e.params["loop"] for e in call.params["jaxpr"].eqns if "loop" in e.params)
    assert any(op.name == "pow" for op in loop.ops) == (exponent == 1.5)


def masked(real, new, h):
    return jnp.where(real, new, h)


CELLS = {
    "a reset by product beside a mask": (
        lambda cell, h, done, real: (masked(real, cell(h * (1 - done)), h),) * 2,
        "loop",
    ),
    "a reset by product": (lambda cell, h, done, real: (cell(h * (1 - done)),) * 2, "cpu"),
    "an output times the mask": (
        lambda cell, h, done, real: (masked(real, cell(h), h), cell(h) * real),
        "cpu",
    ),
}


@pytest.mark.parametrize("name", CELLS)
def test_no_nan_vanishes(name):
    body, runs_on = CELLS[name]
    steps = np.arange(T)[:, None, None]

    def run(u, w, h, xs):
        def step(h, now):
            return body(lambda h: jnp.tanh(h @ u + now[0] @ w), h, *now[1:])

        return lax.scan(step, h, (xs, steps == 5, steps != 2))

    xs, first = XS.copy(), FIRST.copy()
    xs[2, 0, 3] = xs[3, 1, 3] = first[2, 3] = np.nan
    got, want = both(run, U, U.T, first, xs, runs_on=runs_on)
    assert np.isnan(want[0][1:3]).all() and np.isfinite(want[0][3:]).all()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)
