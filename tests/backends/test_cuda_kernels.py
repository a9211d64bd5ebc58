"""The CUDA kernels on each route by which blocks exchange a step, and at the edges of a plan."""

import functools

import compositions
import jax
import numpy as np
import oracle
import pytest
from cases import CELLS, assert_close, case, cast, random_like
from emulation import A100, H100, ROUTES
from problems import ALL_FLAGS, Problem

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


def graded(cell, grade, **settings):
    """A problem, and the implementation, precision and tolerance to check it with."""
    dtype, precision = ("float32", grade) if grade == "highest" else (grade, None)
    return Problem(cell, ALL_FLAGS, dtype=dtype, **settings), ("cuda", precision, TOLERANCES[grade])


@pytest.mark.parametrize(
    "cell, route, grade",
    [
        # The conformance suite has every cell in one block, at an even width.
        ("gru", "block", "highest"),
        *((cell, route, "highest") for cell in CELLS for route in ROUTES[1:]),
        *(
            pytest.param(
                CELLS[(m + n) % 3], ROUTES[m], TYPES[n], marks=() if m == n else pytest.mark.slow
            )
            for m, n in np.ndindex(3, 3)
        ),
    ],
)
def test_every_sweep_on_every_route(cell, route, grade, gpu, take):
    take(route)
    hidden = WIDTHS[route] + (grade == "highest" and cell in ("gru", "relu"))
    reverse = grade == "highest" and cell in ("gru", "tanh")
    p, how = graded(cell, grade, batch=5, steps=6, hidden=hidden, reverse=reverse)
    p.check(*how)
    p.check_transform(compositions.jvp, *how)
    assert gpu.launches() in (None, {route: 4})


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_team_takes_several_tiles_and_several_jobs(route, gpu, take):
    """Both directions of 37 rows, on a GPU with room for one team."""
    take(route)
    gpu.pose_as(H100._replace(multiprocessors=1 if route == "block" else 3))
    sizes = {"batch": 37, "steps": 3, "hidden": WIDTHS[route], "directions": 2}
    p, how = graded("lstm", "highest", bias="ih", **sizes)
    p.check(*how)
    assert gpu.launches() in (None, {route: 2})


@pytest.mark.parametrize(
    "cell, hidden, grade, model, plan",
    [
        ("gru", 64, "bfloat16", A100, "block"),  # every thread has units
        pytest.param(
            "lstm", 280, "float32", H100, "cluster:40", marks=pytest.mark.slow
        ),  # weights in shared memory
        pytest.param("tanh", 1024, "bfloat16", A100, "memory", marks=pytest.mark.slow),
        ("gru", 1, "bfloat16", H100, "block"),
    ],
)
def test_widths_at_the_edges(cell, hidden, grade, model, plan, gpu, take):
    take(plan)
    gpu.pose_as(model)
    p, how = graded(cell, grade, steps=3, hidden=hidden)
    p.check(*how)


@pytest.mark.parametrize(
    "cell, route, grade",
    [
        ("lstm", "cluster", "highest"),
        pytest.param("gru", "memory", "highest", marks=pytest.mark.slow),
        ("lstm", "block", "bfloat16"),
        pytest.param("gru", "block", "float16", marks=pytest.mark.slow),
    ],
)
def test_a_second_derivative_takes_four_launches(cell, route, grade, gpu, take):
    take(route)
    p, how = graded(
        cell, grade, steps=4, hidden=WIDTHS[route] + ((cell, grade) == ("gru", "highest"))
    )
    p.check_transform(compositions.grad_of_grad, *how)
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


def test_activations_are_accurate_for_any_input(gpu):
    small = np.geomspace(1e-20, 30, 500)
    z = np.float32([*small, *-small, 0, 1e30, -1e30, np.inf, -np.inf])[:, None]
    gates = np.concatenate([np.full_like(z, 99), z, z, z], 1)
    run = jax.jit(functools.partial(jaxrnn.cells.lstm, implementation="cuda"))
    _, tanh = run(gates, np.zeros_like(z))
    np.testing.assert_allclose(tanh, np.tanh(z.astype(float)), rtol=1.5e-6)
    _, sigmoid = run(np.where(np.arange(4) == 2, np.float32(0), gates), np.ones_like(z))
    np.testing.assert_allclose(sigmoid, 0.5 + 0.5 * np.tanh(z.astype(float) / 2), atol=1e-6)


def test_a_float32_state_streams_bfloat16_to_the_bit(take):
    take("memory")
    c = case("lstm", steps=6, hidden=WIDTHS["memory"], dtype="bfloat16")
    run = jax.jit(functools.partial(c.rnn, implementation="cuda"))
    first, state = run(c.x[:, :3], cast(c.state, "float32"))
    second, state = run(c.x[:, 3:], state)
    whole = run(c.x, cast(c.state, "float32"))
    assert_close((np.concatenate([first, second], 1), state), whole, 0)
