"""Loops that work unfused and are hard to fuse: they work fused too, in bounded memory."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from checks import lowered, temporary_bytes
from jax import lax
from loops import check, gradient, with_gradient

import jaxrnn
from jaxrnn._fuse import routes

B, H = 8, 24
on_both = pytest.mark.parametrize("squash", [jnp.tanh, jnp.sin], ids=["network", "general"])
pytestmark = pytest.mark.usefixtures("lenient_promotion")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32") / 2


U, FIRST, XS = noise(H, H) / 3, noise(B, H), noise(5, B, H)


def values(function):
    return function


def runs_on(function, *args):
    return [entry.implementation for entry in jaxrnn.explain(jaxrnn.fuse(function), *args)]


@on_both
@pytest.mark.parametrize(
    "term",
    [
        lambda h: h[:, :4] @ h[:, 4:8].T,
        lambda h: h @ h.T @ h[:, :B],
        lambda h: h[:, :B].T @ h[:, -B:],
    ],
    ids=["rows by rows", "three factors", "units by units"],
)
def test_a_total_of_products(squash, term):
    def run(u, xs):
        def step(carry, x):
            h = squash(carry[0] @ u + x)
            return (h, carry[1] + term(h / 4)), None

        return lax.scan(step, (FIRST, noise(B, B)), xs)[0]

    assert runs_on(run, U, XS) != ["scan"]
    check(run, U, XS)


@pytest.mark.parametrize("wrap", [values, jax.jit, jax.checkpoint])
def test_a_rule_that_scans_states_and_tangents_together_has_a_gradient(wrap):
    def plain(h):
        return lax.scan(lambda h, x: (jnp.sin(h @ U + x), None), h, XS)[0]

    def step(carry, x):
        z = carry[0] @ U + x
        return (jnp.sin(z), jnp.cos(z) * (carry[1] @ U)), None

    last = jax.custom_jvp(plain)
    last.defjvp(lambda h, dh: jaxrnn.scan(step, (*h, *dh), XS)[0])
    assert_close(jax.jit(gradient(wrap(last)))(FIRST), gradient(plain)(FIRST))


@on_both
def test_a_local_enable_x64(squash):
    @jax.jit
    def run(u, xs):
        with jax.enable_x64(True):
            u, xs = u.astype("float64"), xs.astype("float64")
            ys = lax.scan(lambda h, x: (squash(h @ u + (x + 1e9 - 1e9)),) * 2, xs[0], xs)[1]
            return ys.astype("float32")

    with jax.enable_x64(False):
        assert runs_on(run, U, XS) != ["scan"]
        check(run, U, XS, transform=values, tolerance=1e-6)


def test_a_rule_may_close_over_a_computed_array():
    def loss(u):
        limit = jnp.sqrt(jnp.float32(0.1))
        clipped = jax.custom_vjp(lambda h: h)
        clipped.defvjp(lambda h: (h, None), lambda _, g: (jnp.clip(g, -limit, limit),))
        return lax.scan(lambda h, x: (jnp.sin(clipped(h) @ u + x),) * 2, FIRST, XS)[1].sum()

    assert_close(jax.grad(jaxrnn.fuse(loss))(U), jax.grad(loss)(U))


@on_both
def test_a_jvp_rule_may_close_over_a_tracer(squash):
    def run(u, xs):
        gain, scaled = jnp.sqrt(xs.var()), jax.custom_jvp(lambda h: h)
        scaled.defjvp(lambda h, dh: (h[0], dh[0] * gain))
        return lax.scan(lambda h, x: (squash(h @ u + scaled(x * u[0])),) * 2, FIRST, xs)[1].sum()

    try:
        jax.jit(jax.grad(run)).lower(U, XS)
    except jax.errors.UnexpectedTracerError:
        pytest.skip("this JAX forbids it unfused too")
    assert runs_on(run, U, XS) != ["scan"]
    check(run, U, XS, transform=jax.grad)


def test_a_rule_may_have_an_effect():
    seen = []
    watched = jax.custom_vjp(lambda h: h)
    watched.defvjp(lambda h: (h, None), lambda _, g: (jax.debug.callback(seen.append, g) or g,))

    def run(u):
        return lax.scan(lambda h, x: (jnp.sin(watched(h @ u) + x),) * 2, FIRST, XS)[1]

    got = jax.jit(jaxrnn.fuse(gradient(run)))(U)
    jax.effects_barrier()
    assert len(seen) == len(XS)
    assert_close(got, gradient(run)(U))


@on_both
@pytest.mark.parametrize("steps", [5, 128], ids=["whole", "in chunks"])
def test_a_cell_and_its_read_outs_in_a_shard_map(monkeypatch, squash, steps):
    def run(u, h, xs):
        def step(carry, x):
            h = squash(carry[0] @ u + x)
            return (h, jnp.maximum(carry[1], h), carry[2] + 1), h @ u * (carry[2] % 3)

        (_, pooled, _), ys = lax.scan(step, (h, h, np.int32(0)), xs)
        return pooled, ys @ u

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = jax.P(), jax.P("rows"), jax.P(None, "rows")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[1:])
    monkeypatch.setattr(routes, "ON_A_CPU", 1)
    args = U, FIRST, noise(steps, B, H)
    assert runs_on(sharded, *args) == ["cpu" if squash is jnp.tanh else "loop"]
    check(sharded, *args, tolerance=1e-4)
    assert "jaxrnn_" not in lowered("tpu", gradient(jaxrnn.fuse(sharded)), *args)


@pytest.mark.parametrize(
    "network",
    [
        functools.partial(jaxrnn.LSTM.init, num_layers=2),
        functools.partial(jaxrnn.GRU.init, reset_after=False),
    ],
    ids=["a stack", "a variant"],
)
def test_a_networks_step_in_a_loop_is_fused(network):
    def run(rnn, xs):
        return lax.scan(lambda state, x: rnn.step(x, state)[::-1], rnn.initial_state(B), xs)[::-1]

    rnn = network(jax.random.key(0), H, 20)
    assert runs_on(run, rnn, XS) == ["loop"]
    assert not check(run, rnn, XS)[1]
    assert_close(jaxrnn.fuse(run)(rnn, XS), rnn(XS, time_major=True, implementation="reference"))


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (lambda x: 1.5 * x - 0.5 * (x @ x.T) @ x, (256, 256)),
        (lambda x: x / jnp.linalg.norm(x) + jnp.sin(x), (2048, 2048)),
        (lambda x: jnp.sin(x) - 0.1 * jnp.roll(x, 1), (1 << 22,)),
    ],
    ids=["products", "one sum of all", "one long row"],
)
def test_declining_a_large_loop_takes_little_memory(step, shape):
    fused = jaxrnn.fuse(lambda x: lax.fori_loop(0, 5, lambda _, x: step(x), x))
    tracemalloc.start()
    try:
        traced = jax.make_jaxpr(fused)(jax.ShapeDtypeStruct(shape, "float32"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5e6 and "scan" in [equation.primitive.name for equation in traced.eqns]


def encoder(squash, has_outputs=False, reverse=False):
    def encode(u, table, tokens):
        def step(carry, token):
            h = jnp.where(
                token[:, None] > 0, squash(carry[0] @ u + jnp.asarray(table)[token]), carry[0]
            )
            return (h, carry[1] + h.mean()), h if has_outputs else None

        return lax.scan(step, (FIRST, np.float32(0)), tokens, reverse=reverse)

    return encode


@on_both
@pytest.mark.parametrize("has_outputs", [False, True])
def test_inference_that_keeps_only_its_last_state_does_not_grow_with_time(squash, has_outputs):
    last = jaxrnn.fuse(lambda *args: encoder(squash, has_outputs)(*args)[0])
    tokens = (jax.ShapeDtypeStruct((steps, B), "int32") for steps in (100_000, 1_000_000))
    short, long = (temporary_bytes(last, U, U, each) for each in tokens)
    assert long < 2 * short < 30e6
    assert runs_on(last, U, U, np.ones((100_000, B), "int32")) != ["scan"]


@on_both
@pytest.mark.parametrize(("steps", "reverse"), [(128, False), (131, True)])
def test_chunks_give_the_same_results_and_derivatives(monkeypatch, squash, steps, reverse):
    monkeypatch.setattr(routes, "ON_A_CPU", 1)
    tokens = np.random.default_rng(0).integers(H, size=(steps, B))

    def run(u, table):
        return encoder(squash, has_outputs=True, reverse=reverse)(u, table, tokens)

    program = jax.jit(jaxrnn.fuse(run)).lower(U, U.T).as_text()
    assert f"<{steps // 2 if steps == 128 else 64}x{B}x{H}x" in program
    assert runs_on(gradient(run), U, U.T) == ["cpu" if squash is jnp.tanh else "loop"]
    check(run, U, U.T, transform=with_gradient, tolerance=2e-4)


@on_both
def test_a_total_after_the_kernel_does_not_copy_its_weights_for_each_step(squash):
    def run(u, xs):
        def step(carry, x):
            h = squash(carry[0] @ u + x)
            return (h, carry[1] + jnp.cumsum(h, -1) @ u), None

        return lax.scan(step, (xs[0], xs[0]), xs)[0]

    xs = noise(500, 2, 96)
    assert temporary_bytes(jaxrnn.fuse(run), noise(96, 96), xs) < 8 * xs.nbytes


@pytest.mark.usefixtures("on_the_kernel")
def test_a_complex_exponential_has_its_slope_on_the_real_axis():
    def run(sizes, angles):
        def step(h, x):
            return h / 2 + jnp.exp(lax.complex(*x)), h.imag

        return lax.scan(step, jnp.zeros((B, H), "complex64"), (sizes, angles))[1]

    assert check(run, XS, np.zeros_like(XS)) == (3, False)


def test_outputs_that_are_written_into_the_carry_are_not_copied_for_each_step():
    def run(u, xs):
        def step(carry, now):
            h = jnp.sin(carry[0] @ u + now[1])
            return (h, carry[1].at[now[0]].set(h)), None

        return lax.scan(step, (FIRST, jnp.zeros_like(xs)), (jnp.arange(len(xs)), xs))[0][1]

    xs = noise(100, B, H)
    assert temporary_bytes(jaxrnn.fuse(gradient(run)), U, xs) < 20 * xs.nbytes
    check(run, U, xs, tolerance=1e-4)
