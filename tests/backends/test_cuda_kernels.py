"""The CUDA kernels against the oracle, on the emulator and on a real one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import CELLS, assert_close, build, case, cast, random_like, score
from emulation import A100, H100, ROUTES

import jaxrnn

TYPES = ["bfloat16", "float16", "float32"]
# Widths that take each route with padding in the last block. Odd ones move single floats.
WIDTHS = {"block": 20, "cluster": 70, "memory": 44}
# What rounding the product's operands and the stored values costs, with some room.
TOLERANCES = {"highest": 2e-5, "float32": 3e-3, "float16": 4e-3, "bfloat16": 3e-2}


@pytest.fixture
def take(gpu, monkeypatch):
    def take(plan):
        if plan.startswith("cluster"):
            gpu.needs_clusters()
        monkeypatch.setenv("JAXRNN_CUDA_PLAN", plan)

    return take


def random_flags(c):
    """Real steps and resets, with an empty row."""
    rng = np.random.default_rng(2)
    real, resets = rng.random((2, *c.x.shape[:2])) < [[[0.8]], [[0.25]]]
    real[1:2] = False
    return real, resets


def check(cell, c, grade, reverse=False, tangents=True):
    """Values and both first derivatives, with NaN at skipped steps of `x` and `y`'s cotangent."""
    real, resets = random_flags(c)
    options = {"mask": real, "resets": resets, "implementation": "cuda"}
    options["precision"] = "highest" if grade == "highest" else None

    def spoil(sequence):
        return np.where(real[..., None], sequence, np.array(np.nan, sequence.dtype))

    @jax.jit
    def ours(args, cotangents, direction):
        def run(w, x, state):
            return build(cell, w, reverse=reverse)(x, state, **options)

        outputs, pull_back = jax.vjp(run, *args)
        return outputs, pull_back(cotangents), jax.jvp(run, args, direction)[1] if tangents else ()

    def loops(*args):
        return oracle.run(cell, *args, real, resets, reverse)

    (dy, d_state), direction = random_like((jax.eval_shape(c.rnn, c.x, c.state), c.args))
    got = ours((c.weights, spoil(c.x), c.state), (spoil(dy), d_state), direction)
    args, cotangents, direction = cast((c.args, (dy, d_state), direction), "float64")
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {c.x.dtype}
    assert_close(got[:2], oracle.with_gradients(loops, args, cotangents), TOLERANCES[grade])
    if tangents:
        step = 1e-7
        moved = (jax.tree.map(lambda a, d, s=s: a + s * d, args, direction) for s in (step, -step))
        want = jax.tree.map(lambda a, b: (a - b) / (2 * step), *(loops(*m) for m in moved))
        assert_close(got[2], want, TOLERANCES[grade])


def graded_case(cell, grade, **sizes):
    return case(cell, dtype="float32" if grade == "highest" else grade, **sizes)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_sweep_and_route(cell, route, gpu, take):
    take(route)
    c = case(cell, batch=5, steps=6, hidden=WIDTHS[route] + CELLS.index(cell) % 2)
    check(cell, c, "highest", reverse=CELLS.index(cell) in (1, 2))
    assert gpu.launches() is None or list(gpu.launches()) == [route]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", TYPES)
def test_tensor_cores(dtype, route, take):
    take(route)
    cell = CELLS[(ROUTES.index(route) + TYPES.index(dtype)) % 3]
    check(cell, case(cell, batch=5, steps=5, hidden=WIDTHS[route], dtype=dtype), dtype)


@pytest.mark.parametrize("route", ROUTES)
def test_a_team_takes_several_tiles_and_several_jobs(route, gpu, take):
    """Both directions of 37 rows, on a GPU with room for one team."""
    take(route)
    gpu.pose_as(H100._replace(multiprocessors=1 if route == "block" else 3))
    c = case("lstm", batch=37, steps=3, hidden=WIDTHS[route], directions=2, bias="ih")
    check("lstm", c, "highest", tangents=False)
    assert gpu.launches() in (None, {route: 2})


@pytest.mark.parametrize(
    "cell, hidden, grade, model, plan",
    [
        ("gru", 64, "bfloat16", A100, "block"),  # every thread has units
        ("lstm", 280, "float32", H100, "cluster:40"),  # weights in shared memory
        ("tanh", 1024, "bfloat16", A100, "memory"),
        ("gru", 1, "bfloat16", H100, "block"),
    ],
)
def test_widths_at_the_edges(cell, hidden, grade, model, plan, gpu, take):
    take(plan)
    gpu.pose_as(model)
    check(cell, graded_case(cell, grade, steps=3, hidden=hidden), grade, tangents=False)


@pytest.mark.parametrize(
    "cell, route, grade",
    [
        ("lstm", "cluster", "highest"),
        ("gru", "memory", "highest"),
        ("lstm", "block", "bfloat16"),
        ("gru", "block", "float16"),
    ],
)
def test_second_derivatives_have_no_loop(cell, route, grade, gpu, take):
    take(route)
    c = graded_case(cell, grade, steps=4, hidden=WIDTHS[route])
    real, resets = random_flags(c)
    options = {"mask": real, "resets": resets, "implementation": "cuda"}
    options["precision"] = "highest" if grade == "highest" else None
    direction = random_like(c.args)

    def ours(*args):
        def loss(w, x, state):
            outputs = build(cell, w)(x, state, **options)
            return score(jax.tree.map(lambda a: a.astype("float32"), outputs))

        products = jax.tree.map(jnp.vdot, jax.grad(loss, (0, 1, 2))(*args), direction)
        return sum(jax.tree.leaves(products))

    def loops(*args):
        gradient = oracle.gradient(
            lambda *a: score(oracle.run(cell, *a, real, resets), oracle.np), *args
        )
        return oracle.inner(gradient, cast(direction, "float64"))

    program = jax.jit(jax.grad(ours, (0, 1, 2))).lower(*c.args)
    assert "while" not in program.as_text()
    want = oracle.gradient(loops, *cast(c.args, "float64"))
    assert_close(program.compile()(*c.args), want, TOLERANCES[grade])
    assert gpu.launches() in (None, {route: 4})


def test_an_ensemble_takes_one_launch(gpu):
    members = [case("gru", hidden=21, directions=2, seed=seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *a: np.stack(a), *(c.rnn for c in members))
    c = members[0]
    run = jax.vmap(lambda rnn: rnn(c.x, c.state, precision="highest", implementation="cuda")[0])
    want = [oracle.run("gru", *cast((m.weights, c.x, c.state), "float64"))[0] for m in members]
    assert_close(jax.jit(run)(stacked), np.stack(want))
    assert gpu.launches() in (None, {"block": 1})


@functools.partial(jax.jit, static_argnames="implementation")
def train(rnn, x, state, dy, resets=None, implementation="cuda"):
    def run(x, state):
        return rnn(x, state, resets=resets, implementation=implementation)[0]

    y, pull_back = jax.vjp(run, x, state)
    return y, pull_back(dy)


@pytest.mark.parametrize("route", ROUTES)
def test_nan_stays_in_its_episode_and_runs_repeat_to_the_bit(route, take):
    take(route)
    c = case("lstm", hidden=WIDTHS[route], dtype="bfloat16")
    dy, resets = random_like(jax.eval_shape(c.rnn, c.x)[0]), np.tile(np.arange(5) == 3, (3, 1))
    spoilt = c.x.copy()
    spoilt[1, 1, 2] = np.nan
    clean, again, dirty = (
        cast(train(c.rnn, x, c.state, dy, resets), "float32") for x in (c.x, c.x, spoilt)
    )
    assert_close(again, clean, 0)
    for got, want, first in ((dirty[0], clean[0], 1), (dirty[1][0], clean[1][0], 0)):
        assert np.isnan(got[1, first:3]).all()
        got[1, first:3] = want[1, first:3]
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", TYPES)
def test_tiny_and_huge_cotangents_keep_their_range(dtype, take):
    """Rows of very different sizes share a product. A float32 state carries them in and out."""
    take("memory")
    c = case("lstm", hidden=WIDTHS["memory"], dtype=dtype)
    state = cast(c.state, "float32")
    scales = np.float32([1, 2.0**-90, 2.0**100])[None, :, None]

    @jax.jit
    def pulled(cotangents):
        return jax.vjp(lambda s: c.rnn(c.x, s, implementation="cuda")[1], state)[1](cotangents)[0]

    plain = random_like(state)
    got = pulled(tuple(part * scales for part in plain))
    assert np.abs(pulled(plain)).min() > 0
    assert_close([part / scales for part in got], pulled(plain), 0)


def test_float16_second_derivatives_keep_their_range(take):
    """Moving the weights multiplies the cotangents of the sums outside any kernel."""
    take("block")
    c = case("gru", steps=4, hidden=WIDTHS["block"], dtype="float16")
    state, direction = cast(c.state, "float32"), random_like(c.rnn)
    scales = np.float32([1, 2.0**-60, 2.0**60])[None, :, None]

    @jax.jit
    def moved(cotangent):
        def pulled(rnn):
            return jax.vjp(lambda s: rnn(c.x, s, implementation="cuda")[1], state)[1](cotangent)[0]

        return jax.jvp(pulled, (c.rnn,), (direction,))[1]

    plain = random_like(state)
    assert np.abs(moved(plain)).min() > 0
    assert_close(moved(plain * scales) / scales, moved(plain), 0)


def test_a_float32_state_streams_bfloat16_without_loss(take):
    take("memory")
    c = case("gru", steps=6, hidden=WIDTHS["memory"], dtype="bfloat16")
    run = jax.jit(functools.partial(c.rnn, implementation="cuda"))
    first, state = run(c.x[:, :3], c.state.astype("float32"))
    second, state = run(c.x[:, 3:], state)
    whole = run(c.x, c.state.astype("float32"))
    assert_close((np.concatenate([first, second], 1), state), whole, 0)


def test_activations_are_accurate_for_any_input(gpu):
    small = np.geomspace(1e-20, 30, 500)
    z = np.float32([*small, *-small, 0, 1e30, -1e30, np.inf, -np.inf])[:, None]
    gates = np.concatenate([np.full_like(z, 99), z, z, z], 1)
    run = jax.jit(functools.partial(jaxrnn.cells.lstm, implementation="cuda"))
    _, tanh = run(gates, np.zeros_like(z))
    np.testing.assert_allclose(tanh, np.tanh(z.astype(float)), rtol=1.5e-6)
    _, sigmoid = run(np.where(np.arange(4) == 2, np.float32(0), gates), np.ones_like(z))
    np.testing.assert_allclose(sigmoid, 0.5 + 0.5 * np.tanh(z.astype(float) / 2), atol=1e-6)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_single_steps_to_second_order(cell, dtype, gpu):
    rng = np.random.default_rng(0)
    widths = (4 * 37, 37) if cell == "lstm" else (3 * 37, 3 * 37, 37)
    args = cast([rng.normal(size=(2, 5, width)) for width in widths], dtype)
    outputs = jax.eval_shape(getattr(jaxrnn.cells, cell), *args)
    cotangents, direction = random_like((outputs, tuple(args)))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation, args, cotangents, direction):
        step = functools.partial(getattr(jaxrnn.cells, cell), implementation=implementation)
        gradient, pull_back = jax.vjp(lambda a, d: jax.vjp(step, *a)[1](d), args, cotangents)
        return step(*args), gradient, pull_back(direction)

    got = derivatives("cuda", args, cotangents, direction)
    want = derivatives("reference", *cast((args, cotangents, direction), "float64"))
    assert_close(got, want, {"float32": 2e-6, "bfloat16": 2**-8, "float16": 2**-11}[dtype])
    assert gpu.launches() in (None, {"block": 3})
