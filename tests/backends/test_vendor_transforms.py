"""Every transform around the opaque pair. The oracle's own tests vouch for the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, case, random_like, score
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

LENGTHS = np.array([3, 0, 1, 2], np.int32)
CALLS = "forward calls", "backward calls", "weights calls"


def small(cell, **options):
    return case(cell, batch=4, steps=3, inputs=2, hidden=3, **options)


def call(implementation, rnn, x, state, lengths):
    return rnn(x, state, lengths=lengths, implementation=implementation)


def loss_of(run):
    return lambda *args: score(run(*args))


def pair(tree):
    return jax.tree.map(lambda a, b: jnp.stack([a, b]), tree, random_like(tree))


def penalty(run, *args):
    def norm(*args):
        return jnp.sum(jax.grad(loss_of(run), 1)(*args) ** 2)

    return jax.grad(norm, (0, 1, 2))(*args)


def jvp(run, rnn, x, state, lengths):
    primals = rnn, x, state
    return jax.jvp(lambda *args: run(*args, lengths), primals, random_like(primals))


def grad_of_jvp(run, *args):
    return jax.grad(loss_of(functools.partial(jvp, run)), 1)(*args)


def hessian(run, *args):
    return jax.hessian(loss_of(run), 1)(*args)


def checkpoint(run, *args):
    return jax.grad(loss_of(jax.checkpoint(run)), (0, 1, 2))(*args)


def scan(run, rnn, x, state, lengths):
    def loss(rnn):
        return score(lax.scan(lambda s, x: run(rnn, x, s, lengths)[::-1], state, pair(x)))

    return jax.grad(loss)(rnn)


def grad_of_vmap_over_data(run, rnn, x, state, lengths):
    mapped = jax.vmap(run, (None, 0, None, 0))
    both = jnp.stack([lengths, lengths[::-1]])
    return jax.value_and_grad(loss_of(mapped), (0, 1, 2))(rnn, pair(x), state, both)


def vmap_with_known_lengths(run, rnn, x, state, _):
    return jax.vmap(lambda state: run(rnn, x, state, LENGTHS))(pair(state))


def grad_of_vmap_over_weights(run, rnn, *args):
    return jax.grad(loss_of(jax.vmap(run, (0, None, None, None))))(pair(rnn), *args)


def per_example_gradients(run, rnn, x, *args):
    return jax.vmap(lambda x: jax.grad(loss_of(run))(rnn, x, *args))(pair(x))


def many_cotangents(run, rnn, x, *args):
    outputs, pull_back = jax.vjp(lambda x: run(rnn, x, *args), x)
    return pull_back(outputs), jax.vmap(pull_back)(pair(outputs))


def transposed_pull_back(run, rnn, x, *args):
    outputs, pull_back = jax.vjp(lambda x: run(rnn, x, *args), x)
    return jax.linear_transpose(pull_back, outputs)((x,))


def shard_map(run, *args):
    mesh = Mesh(np.array(jax.devices(jax.config.jax_default_device.platform)[:2]), ("rows",))
    rows, states = P("rows"), P(None, "rows")
    sharded = jax.shard_map(
        run, mesh=mesh, in_specs=(P(), rows, states, rows), out_specs=(rows, states)
    )
    return jax.grad(loss_of(sharded), (0, 1, 2))(*args)


def on(name, transform, cell):
    c = small(cell)
    jitted = jax.jit(functools.partial(transform, functools.partial(call, name)))
    return lambda: jitted(c.rnn, c.x, c.state, LENGTHS)


@functools.cache
def expected(transform, cell):
    with jax.default_device(jax.devices("cpu")[0]):
        return on("reference", transform, cell)()


# With the number of calls of each of CALLS.
@pytest.mark.parametrize(
    "transform, cell, counts",
    [
        (penalty, "lstm", [0, 0, 0]),
        (jvp, "gru", [1, 0, 0]),
        (grad_of_jvp, "tanh", [0, 0, 0]),
        (hessian, "tanh", [0, 0, 0]),
        (checkpoint, "tanh", [2, 1, 1]),
        (scan, "tanh", [2, 2, 2]),
        (grad_of_vmap_over_data, "lstm", [1, 1, 1]),
        (vmap_with_known_lengths, "gru", [1, 0, 0]),
        (grad_of_vmap_over_weights, "tanh", [2, 2, 2]),
        (per_example_gradients, "tanh", [2, 2, 2]),
        (many_cotangents, "gru", [1, 3, 0]),
        (transposed_pull_back, "tanh", [0, 0, 0]),
        (shard_map, "gru", [2, 2, 2]),
    ],
)
def test_transform(transform, cell, counts, vendor):
    run = on(vendor.name, transform, cell)
    assert_close(run(), expected(transform, cell))
    if vendor.fake is None:
        return
    _, calls = vendor.fake.counting(run, *CALLS)
    # XLA may merge a checkpoint's two forward calls.
    assert calls == counts or (transform is checkpoint and calls == [1, 1, 1])


def test_one_eager_vjp_serves_many_cotangents(vendor):
    c = small("lstm")
    outputs, pull_back = jax.vjp(lambda x: c.rnn(x, implementation=vendor.name), c.x)
    first = pull_back(outputs)
    assert_close(pull_back(outputs), first, 0)


def test_inference_saves_nothing(faked, fake):
    c = small("lstm")
    with jax.disable_jit():
        got = c.rnn(c.x, implementation=faked.name)
    assert_close(got, c.rnn(c.x, implementation="reference"))
    assert fake["forward calls"] > 0
    assert fake["training"] == 0
