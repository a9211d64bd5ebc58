"""Batches too large for one tile to a team, on every route."""

import emulation
import jax
import numpy as np
import oracle
import pytest
import stand_in
from cases import assert_close, build, case, cast, random_like

# Of 8 rows in each of 4 tiles for each team of two blocks, at 8 blocks on each of 150
# multiprocessors. With more rows than that, every team takes several tiles and several jobs.
# The stand-in runs one block on each of at most 132.
MORE_THAN_THE_GPU_HOLDS = 8 * 4 * (66 if stand_in.IS_IN_USE else 600)


@pytest.mark.parametrize(
    "plan, cell, hidden, blocks, batch, has_flags",
    [
        ("block", "gru", 20, 1, 11, False),
        ("cluster", "gru", 70, 3, 37, False),  # three tiles, the second job's last one empty
        ("memory", "lstm", 44, 2, 29, False),  # four tiles
        ("memory", "gru", 45, 2, 37, True),
        ("memory:24", "tanh", 130, 6, 13, False),  # some threads poll two parts, some one or none
    ],
)
@pytest.mark.slow
def test_several_tiles_and_jobs(plan, cell, hidden, blocks, batch, has_flags, gpu, monkeypatch):
    """The emulator has room for one team. A real GPU gets many copies of the same rows."""
    if plan == "cluster":
        gpu.needs_clusters()
    monkeypatch.setenv("JAXRNN_CUDA_PLAN", plan)
    gpu.pose_as(emulation.H100._replace(multiprocessors=blocks))
    copies = 1 if gpu.fake else MORE_THAN_THE_GPU_HOLDS // batch + 1
    c = case(cell, batch=batch, steps=5, hidden=hidden)
    real, resets = np.random.default_rng(2).random((2, batch, 5)) < [[[0.8]], [[0.25]]]
    flags = (real, resets) if has_flags else (None, None)
    (dy, d_state), dx = random_like((jax.eval_shape(c.rnn, c.x, c.state), c.x))

    def copied(tree, axis=0):
        return jax.tree.map(lambda a: np.concatenate([a] * copies, axis), tree)

    @jax.jit
    def ours(weights, x, state, mask, resets, cotangents, dx):
        def run(weights, x, state):
            options = {"precision": "highest", "implementation": "cuda"}
            return build(cell, weights)(x, state, mask=mask, resets=resets, **options)

        outputs, pull_back = jax.vjp(run, weights, x, state)
        tangent = jax.jvp(lambda x: run(weights, x, state)[0], (x,), (dx,))[1]
        return outputs, pull_back(cotangents), tangent

    def loops(weights, x, state):
        return oracle.run(cell, weights, x, state, *flags)

    arguments = c.weights, copied(c.x), copied(c.state, 1), *copied(flags)
    arguments += (copied(dy), copied(d_state, 1)), copied(dx)
    got = ours(*arguments)
    (weights, x, state), cotangents = cast((c.args, (dy, d_state)), "float64")
    (y, last), (dw, d_x, d_first) = oracle.with_gradients(loops, (weights, x, state), cotangents)
    ahead, behind = (loops(weights, x + step * np.float64(dx), state)[0] for step in (1e-6, -1e-6))
    outputs, (got_dw, *by_row), tangent = got
    want = copied(y), copied(last, 1), copied(d_x), copied(d_first, 1)
    assert_close((outputs, by_row, tangent), (want, copied((ahead - behind) / 2e-6)))
    # A longer sum gathers more rounding.
    assert_close(got_dw, jax.tree.map(lambda a: copies * a, dw), 2e-5 * copies**0.5)
    assert_close(ours(*arguments), got, 0)
    assert gpu.fake is None or gpu.fake["blocks"] == blocks
