from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mutants import FLOATS, with_tangent
from spellings import (
    SPELLINGS,
    UNEQUAL,
    Sizes,
    blank,
    flags,
    gru,
    loop_of,
    lstm,
    pair,
    sequence,
    spelt,
    unroll,
    where,
)
from stepwise import (
    assert_same,
    network_route,
    operand_types,
    random_operands,
    recognise,
    step_by_step,
)

import jaxrnn
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Loop

QUICK = ["reset_and_masked"]


def quick_or_slow(names, quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_recognised_and_has_the_scans_types(name):
    loop = spelt(name)
    route = network_route(loop)
    assert route.reason == f"it is recognised as {SPELLINGS[name][0]}"
    assert jax.make_jaxpr(route.run)(*operand_types(loop)).out_avals == loop.result_types


@pytest.mark.parametrize("name", quick_or_slow(SPELLINGS, QUICK))
def test_a_spelling_keeps_its_values_and_gradients(name):
    assert_same(spelt(name), recognise(spelt(name)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [Sizes(T=1), Sizes(B=1), Sizes(I=1), Sizes(H=1), Sizes(1, 1, 1, 1)]
)
@pytest.mark.parametrize(
    "name", ["reset_and_masked", "joined_with_a_context", "equinox_under_vmap"]
)
def test_a_size_of_one(name, sizes):
    assert_same(spelt(name, sizes), recognise(spelt(name, sizes)))


@pytest.mark.parametrize("name", ["plain_gru", "projected_beforehand", "lengths_by_a_counter"])
def test_symbolic_sizes(name):
    steps, batch = jax.export.symbolic_shape("t, b")
    loop, fixed = loop_of(SPELLINGS[name][1], UNEQUAL._replace(T=steps, B=batch)), spelt(name)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in operand_types(loop)]
    exported, operands = (
        jax.export.export(jax.jit(recognise(loop)))(*shapes),
        random_operands(fixed),
    )
    for got, want in zip(exported.call(*operands), step_by_step(fixed, *operands), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def elman(s, activation=jnp.tanh, before=lambda x: x, wrap=lambda step: step, **options):
    w, u = blank(s.I, s.H), blank(s.H, s.H)
    step = wrap(lambda h, x: activation(before(x) @ w + jnp.dot(h, u, **options)))
    return unroll(step, blank(s.B, s.H), sequence(s))


def output_at_skipped_steps(s):
    step = lstm(s)

    def body(state, now):
        new = step(state, now[0])
        return where(now[1], new, state), new[0]

    return lax.scan(body, pair(s), (sequence(s), flags(s)))


def blended(s, mix):
    step, first = gru(s), blank(s.B, s.H)
    xs = sequence(s), blank(s.T, s.B, s.H)
    return unroll(lambda h, now: mix(now[1], step(h, now[0]), h, first), first, xs)


def with_changed_weights(s, change):
    u = blank(s.H, s.H)
    return unroll(lambda h, x: jnp.tanh(x + h @ change(u)), blank(s.B, s.H), blank(s.T, s.B, s.H))


def differentiated(s):
    return jax.grad(lambda h: unroll(gru(s), h, sequence(s))[1].sum())(blank(s.B, s.H))


def other_generator(x):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), x.argmax())
    return x * jax.random.bernoulli(key, shape=x.shape)


DECLINED = {
    "a maximum, whose slope at 0 is a half": partial(elman, activation=lambda z: jnp.maximum(z, 0)),
    "relu with another rule": partial(
        elman, activation=with_tangent(jax.nn.relu, lambda x, dx: dx)
    ),
    "relu with slope 1 at 0": partial(
        elman, activation=with_tangent(jax.nn.relu, lambda x, dx: jnp.where(x >= 0, dx, 0))
    ),
    "a checkpoint": partial(elman, wrap=jax.checkpoint),
    "a product that rounds": partial(elman, precision="BF16_BF16_F32"),
    "an update gate that weights the candidate": lambda s: unroll(
        gru(s, lambda z, h, n: h + z * (n - h)), blank(s.B, s.H), sequence(s)
    ),
    "terms that cancel": partial(elman, wrap=lambda step: lambda h, x: step(h, x) + h - h),
    "a mask of floats": partial(blended, mix=lambda m, new, h, _: m * new + (1 - m) * h),
    "zoneout": partial(blended, mix=lambda m, new, h, _: jnp.where(m > 0, new, h)),
    "a reset to a given state": partial(
        blended, mix=lambda m, new, h, first: jnp.where(m[:, :1] > 0, new, first)
    ),
    "weights whose gradient each step clips": partial(
        with_changed_weights, change=FLOATS["clipped gradient"]
    ),
    "weights whose gradient each step rounds": partial(
        with_changed_weights, change=FLOATS["rounded"]
    ),
    "an output at skipped steps": output_at_skipped_steps,
    "gates kept for a gradient": differentiated,
}


BESIDE = {
    "a loop within": lambda x: lax.map(jnp.sin, x),
    "draws that vmap would change": other_generator,
    "a large value at each step": lambda x: jnp.tile(x, (1 << 20, 1, 1)).max(0),
}


@pytest.mark.parametrize("name", BESIDE)
def test_what_cannot_run_for_all_steps_at_once_stays_a_scan_beside_the_network(name):
    loop = loop_of(partial(elman, before=BESIDE[name]), UNEQUAL)
    operands = random_operands(loop)
    traced = jax.make_jaxpr(recognise(loop))(*operands)
    assert [op.params["length"] for op in ops_of(traced) if op.name == "scan"] == [loop.length]
    np.testing.assert_allclose(
        jax.jit(recognise(loop))(*operands)[1], jax.jit(loop.as_scan)(*operands)[1], atol=1e-5
    )


def test_what_the_declined_cells_differ_from_is_recognised():
    assert recognise(loop_of(elman, UNEQUAL))
    assert recognise(loop_of(with_changed_weights, UNEQUAL, jnp.sin))
    assert recognise(
        loop_of(blended, UNEQUAL, lambda m, new, h, _: jnp.where(m[:, :1] > 0, new, h))
    )


@pytest.mark.parametrize("name", DECLINED)
def test_declined(name):
    assert recognise(loop_of(DECLINED[name], UNEQUAL)) is None


@pytest.mark.parametrize(("name", "wanted"), [("plain_gru", "HIGHEST"), ("plain_lstm", "DEFAULT")])
def test_the_precision_is_the_loops_own(name, wanted):
    loop = spelt(name)
    with jax.default_matmul_precision("high"):
        call = jax.make_jaxpr(recognise(loop))(*random_operands(loop))
    found = {op.params["call"].precision for op in ops_of(call) if "call" in op.params}
    assert found == {(lax.Precision[wanted],) * 2}


def ops_of(jaxpr):
    return graph.inlined(graph.read(jaxpr)).ops


def test_weights_and_inputs_that_lie_as_a_networks_are_not_cut():
    def run(s):
        u = blank(s.H, 4 * s.H)

        def step(state, from_x):
            i, f, g, o = jnp.split(from_x + state[0] @ u, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return jax.nn.sigmoid(o) * jnp.tanh(c), c

        return unroll(step, pair(s), blank(s.T, s.B, 4 * s.H))

    loop = loop_of(run, UNEQUAL)
    equations = jax.make_jaxpr(recognise(loop))(*random_operands(loop)).eqns
    assert {e.primitive.name for e in equations} <= {"broadcast_in_dim", "squeeze", "slice", "jit"}
    cuts = [e for e in equations if e.primitive.name == "slice"]
    assert all(e.invars[0].aval.shape == e.outvars[0].aval.shape for e in cuts)


@pytest.mark.parametrize(
    "name",
    quick_or_slow(
        [
            *("reset_and_masked", "reset_by_multiplying_backwards", "masked_by_multiplying"),
            "lengths_by_a_counter",
        ],
        [*QUICK, "lengths_by_a_counter"],
    ),
)
def test_nan_reaches_what_it_reaches_in_the_scan(name):
    loop = spelt(name)
    for step in range(loop.length):
        operands = random_operands(loop)
        place = loop.arguments.index(loop.inputs[0])
        operands[place] = operands[place].at[step, :2, 0].set(jnp.nan)
        pairs = zip(recognise(loop)(*operands), step_by_step(loop, *operands), strict=True)
        for got, want in pairs:
            np.testing.assert_allclose(got, want, atol=1e-5, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float64", 1e-12)])
def test_other_types(dtype, tolerance):
    def run(h, w, u, xs):
        return unroll(lambda h, x: jnp.tanh(x @ w + h @ u), h, xs)

    shapes = [jax.ShapeDtypeStruct(s, dtype) for s in ((3, 4), (2, 4), (4, 4), (5, 3, 2))]
    loop = Loop.of_scan(jax.make_jaxpr(run)(*shapes).eqns[-1].params)
    assert_same(loop, recognise(loop), tolerance=tolerance)


@pytest.mark.parametrize(("fill", "implementation"), [(0.0, "cpu"), (0.5, "loop")])
def test_only_a_reset_to_zero_is_a_networks(fill, implementation):
    def run(u, xs):
        def step(h, x):
            return jnp.tanh(x + jnp.where(x[:, :1] > 0, jnp.full_like(h, fill), h) @ u)

        return unroll(step, xs[0], xs)[1]

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("float32") / 4 for shape in ((20, 20), (5, 3, 20))]
    assert jaxrnn.explain(jaxrnn.fuse(run), *arrays)[0].implementation == implementation
    np.testing.assert_allclose(jax.jit(jaxrnn.fuse(run))(*arrays), jax.jit(run)(*arrays), atol=1e-5)


def test_fuse_clips_the_gradient_of_weights_at_each_step():
    def run(u, xs):
        def step(h, x):
            return jnp.tanh(x + h @ FLOATS["clipped gradient"](u))

        return unroll(step, xs[0], xs)[1].sum()

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("float32") / 4 for shape in ((20, 20), (5, 3, 20))]
    got, want = (jax.jit(jax.grad(f))(*arrays) for f in (jaxrnn.fuse(run), run))
    np.testing.assert_allclose(got, want, atol=1e-6)


def masked_gru(w, u, h, xs, real):
    def body(carry, now):
        h, t = carry
        x, q = jnp.split(now[0] @ w, 3, -1), jnp.split(h @ u, 3, -1)
        r, z = (jax.nn.sigmoid(x[n] + q[n]) for n in (1, 0))
        new = z * h + (1 - z) * jnp.tanh(x[2] + r * q[2])
        return (jnp.where(now[1][..., None], new, h), t + 1), h

    (h, _), ys = lax.scan(body, (h, 0), (xs, real))
    return [h, ys]


@pytest.mark.parametrize("mode", quick_or_slow(["explicit", "manual"], ["explicit"]))
def test_on_a_mesh(mode):
    kind = jax.sharding.AxisType.Explicit if mode == "explicit" else jax.sharding.AxisType.Auto
    mesh, rng = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2), np.random.default_rng(0)
    rows, steps = jax.P("a", "b"), jax.P(None, "a", "b")
    specs = jax.P(), jax.P(), rows, steps, steps
    arrays = [rng.normal(size=shape) for shape in ((3, 15), (5, 15), (2, 4, 5), (6, 2, 4, 3))]
    arrays.append(rng.random((6, 2, 4)) < 0.7)

    def gradients(function, implementation):
        if mode == "manual":
            function = jax.shard_map(function, in_specs=specs, out_specs=[rows, steps])
        score = jax.value_and_grad(lambda *a: sum(jnp.sin(r).sum() for r in function(*a)), range(4))
        with jax.set_mesh(mesh):
            placed = list(map(jax.device_put, arrays, specs))
            assert [e.implementation for e in jaxrnn.explain(function, *placed)] == [implementation]
            return jax.tree.leaves(jax.jit(score)(*placed))

    fused, plain = gradients(jaxrnn.fuse(masked_gru), "cpu"), gradients(masked_gru, "scan")
    for got, want in zip(fused, plain, strict=True):
        assert jax.typeof(got) == jax.typeof(want)
        np.testing.assert_allclose(got, want, atol=1e-11)
