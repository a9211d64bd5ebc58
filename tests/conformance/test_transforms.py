"""vmap, control flow, shard_map and lowering for other platforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import IMPLEMENTATIONS, assert_close, case, score, sweep_counts
from jax.sharding import AxisType, PartitionSpec

import jaxrnn


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def members(cell, axes, count=2):
    """Arguments for `vmap` with these axes, and the arguments of each member."""
    cases = [case(cell, seed=n) for n in range(count)]
    each = [(c.rnn, c.x, np.array([5, n, 2])) for n, c in enumerate(cases)]
    columns = [
        column if axis == 0 else column[:1] * count
        for column, axis in zip(zip(*each, strict=True), axes, strict=True)
    ]
    mapped = [stack(c) if axis == 0 else c[0] for c, axis in zip(columns, axes, strict=True)]
    return mapped, list(zip(*columns, strict=True))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_vmap_of_grad_equals_a_loop(cell, implementation):
    @jax.jit
    @jax.value_and_grad
    def run(differentiated, lengths):
        rnn, x = differentiated
        return score(rnn(x, lengths=lengths, implementation=implementation))

    for axes in [(0, None, None), (None, 0, None), (None, None, 0)]:
        mapped, each = members(cell, axes)
        got = jax.vmap(lambda rnn, x, lengths: run((rnn, x), lengths), axes)(*mapped)
        assert_close(got, stack([run((rnn, x), lengths) for rnn, x, lengths in each]))


@pytest.mark.parametrize("weights_outside", [True, False])
def test_second_derivative_of_nested_vmaps(weights_outside):
    (rnns, xs, _), each = members("lstm", (0, 0, None))

    def loss(rnn, x):
        return score(rnn(x))

    def penalty(losses):
        return jax.grad(lambda rnn, x: jnp.sum(jax.grad(losses, 1)(rnn, x) ** 2))

    def all_pairs(rnns, xs):
        inner, outer = [(None, 0), (0, None)][:: 1 if weights_outside else -1]
        return jax.vmap(jax.vmap(loss, inner), outer)(rnns, xs).sum()

    def one_by_one(rnns, xs):
        def member(tree, n):
            return jax.tree.map(lambda a: a[n], tree)

        pairs = jnp.array(list(np.ndindex(len(each), len(each))))
        return jax.lax.map(lambda pair: loss(member(rnns, pair[0]), xs[pair[1]]), pairs).sum()

    lowered = jax.jit(penalty(all_pairs)).lower(rnns, xs)
    assert sweep_counts(lowered.as_text()) == {"forward": 1, "tangent": 1, "adjoint": 2}
    assert_close(lowered.compile()(rnns, xs), jax.jit(penalty(one_by_one))(rnns, xs))


def test_jacobians_in_the_weights_agree():
    c = case("gru", batch=2, steps=3, inputs=2, hidden=2)

    def run(rnn):
        return rnn(c.x, c.state, lengths=[3, 1])[0]

    assert_close(jax.jit(jax.jacfwd(run))(c.rnn), jax.jit(jax.jacrev(run))(c.rnn))


def test_vmap_over_nothing():
    c = case("lstm")
    gradient = jax.grad(lambda rnn, xs: jax.vmap(rnn)(xs)[0].sum())(c.rnn, c.x[None][:0])
    assert_close(gradient, jax.tree.map(np.zeros_like, c.rnn), 0)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_chunks_in_a_scan_equal_one_call(implementation):
    c = case("lstm", steps=6)

    def chunked(rnn):
        def chunk(state, x):
            y, state = rnn(x, state, implementation=implementation)
            return state, jnp.sum(y**2)

        return jax.lax.scan(chunk, c.state, np.stack(np.split(c.x, 3, axis=1)))[1].sum()

    whole = jax.grad(lambda rnn: jnp.sum(rnn(c.x, c.state)[0] ** 2))
    assert_close(jax.jit(jax.grad(chunked))(c.rnn), jax.jit(whole)(c.rnn))


def test_disable_jit():
    c = case("tanh")
    gradient = jax.grad(lambda rnn: rnn(c.x)[0].sum())
    with jax.disable_jit():
        got = gradient(c.rnn)
    assert_close(got, jax.jit(gradient)(c.rnn))


@pytest.mark.parametrize(
    ("implementation", "weights"), [("cpu", {}), ("reference", {}), (None, {"peepholes": True})]
)
def test_shard_map_sums_weight_gradients(implementation, weights):
    c, lengths = case("lstm", batch=8, **weights), np.arange(8) % 6
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))

    def run(rnn, x, lengths):
        return rnn(x, lengths=lengths, implementation=implementation)[0]

    def penalty_gradient(run):
        slope = jax.grad(lambda *args: score(run(*args)), 1)
        return jax.jit(jax.grad(lambda *args: jnp.sum(slope(*args) ** 2)))(c.rnn, c.x, lengths)

    rows = PartitionSpec("rows")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows)
    assert_close(penalty_gradient(sharded), penalty_gradient(run))


def traced_gradient(implementation):
    c = case("lstm")
    loss = jax.grad(lambda rnn: rnn(c.x, implementation=implementation)[0].sum())
    return jax.jit(loss).trace(c.rnn)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_one_trace_lowers_for_any_platform(platform):
    traced = traced_gradient(None)
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()
    assert sweep_counts(traced.lower(lowering_platforms=("cpu",)).as_text())


def test_a_named_implementation_is_the_one_that_runs():
    assert "custom_call" not in traced_gradient("reference").lower().as_text()
    with pytest.raises(jaxrnn.UnsupportedError, match=r"'cpu'.*platform"):
        traced_gradient("cpu").lower(lowering_platforms=("cuda",))
