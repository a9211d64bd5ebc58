"""Sharded `jit`, with automatic and explicit axes; `shard_map`; and two processes."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sharded
from cases import assert_close, case, child_environment, score
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from problems import Problem


@pytest.mark.parametrize(
    ("mode", "cell", "settings"),
    [("automatic", "gru", {}), ("explicit", "gru", {}), ("shard_map", "tanh", {"gate_clip": 0.9})],
)
def test_a_penalty_on_a_sharded_batch_gathers_nothing(mode, cell, settings):
    p = Problem(cell, ("lengths",), batch=8, steps=3, **settings)
    sharded.check_data_parallel(p, None, None, mode, 2, jax.devices("cpu"))


def placed(mesh, tree, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def square_mesh(kind):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind,) * 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_any_other_sharding_gives_right_results(kind):
    c, mesh = case("tanh", batch=3, steps=4, hidden=6, layers=2), square_mesh(kind)
    resets = np.eye(3, 4, dtype=bool)

    @jax.jit
    @jax.value_and_grad
    def run(args):
        rnn, x, h = args
        return score(rnn(x, h, resets=resets, dropout=0.3, key=jax.random.key(0)))

    want = run((c.rnn, c.x, c.state))
    with jax.set_mesh(mesh):
        rnn = jax.tree.map(lambda w: placed(mesh, w, *[None] * (w.ndim - 1), "b"), c.rnn)
        assert_close(
            run((rnn, placed(mesh, c.x, None, "a", "b"), placed(mesh, c.state, "a"))), want
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_ensemble_and_its_batch_on_two_axes(kind):
    cases, mesh = [case("lstm", batch=4, seed=n) for n in range(2)], square_mesh(kind)
    rnns, x = jax.tree.map(lambda *a: np.stack(a), *[c.rnn for c in cases]), cases[0].x
    run = jax.jit(jax.vmap(jax.grad(lambda rnn, x: jnp.sum(rnn(x)[0] ** 2)), (0, None)))
    want = run(rnns, x)
    with jax.set_mesh(mesh):
        args = placed(mesh, rnns, "a"), placed(mesh, x, "b")
        compiled = run.lower(*args).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*args), want)


def test_explicit_results_are_sharded_like_the_batch():
    c, mesh = case("lstm", steps=4, batch=4, peepholes=True), square_mesh(AxisType.Explicit)
    y, (h, _) = outputs = c.rnn(placed(mesh, c.x, None, ("a", "b")), time_major=True)
    assert y.sharding.spec == h.sharding.spec == P(None, ("a", "b"), None)
    assert_close(outputs, c.rnn(c.x, time_major=True))


@pytest.mark.slow
def test_two_processes_train_like_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, sharded.__file__, address]
    workers = [
        subprocess.Popen([*command, str(n), tmp_path / f"{n}.npz"], env=child_environment())
        for n in range(2)
    ]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    want = sharded.train(lambda array: array)
    for n in range(2):
        assert_close(list(np.load(tmp_path / f"{n}.npz").values()), want)
