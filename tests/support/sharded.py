"""Data parallelism: a check that every back end shares, and a worker for `jax.distributed`."""

import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from cases import assert_close, case
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

LENGTHS = np.arange(8) % 6


def elements_summed_over_devices(program):
    results = re.findall(r"= (.*?) all-reduce(?:-start)?\(", program)
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(results))
    return sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def check_data_parallel(mode, implementation, order, traced_lengths=True):
    c = case("gru", batch=8, directions=2)
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))

    def plain(rnn, x, lengths):
        return rnn(
            x, lengths=lengths if traced_lengths else LENGTHS, implementation=implementation
        )[0]

    def gradient(run):
        def loss(*args):
            return jnp.sum(jnp.sin(run(*args)))

        def penalty(*args):
            return jnp.sum(jax.grad(loss, 1)(*args) ** 2)

        return jax.jit(jax.grad(loss if order == 1 else penalty, (0, 1)))

    want, run = gradient(plain)(c.rnn, c.x, LENGTHS), plain
    if mode == "shard_map":
        run = jax.shard_map(
            plain, mesh=mesh, in_specs=(P(), P("rows"), P("rows")), out_specs=P("rows")
        )
    with jax.set_mesh(mesh):
        rnn = jax.device_put(c.rnn, NamedSharding(mesh, P()))
        rows = jax.device_put((c.x, LENGTHS), NamedSharding(mesh, P("rows")))
        compiled = gradient(run).lower(rnn, *rows).compile()
        assert_close(compiled(rnn, *rows), want)
    program = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    if order == 1:
        assert elements_summed_over_devices(program) == sum(w.size for w in jax.tree.leaves(c.rnn))


def train(distribute):
    c = case("lstm", batch=8)

    @jax.jit
    def update(rnn, x, lengths):
        gradient = jax.grad(lambda rnn: jnp.mean((rnn(x, lengths=lengths)[0] - 1) ** 2))(rnn)
        return jax.tree.map(jnp.subtract, rnn, gradient)

    rnn, batch = c.rnn, (distribute(c.x), distribute(LENGTHS))
    for _ in range(3):
        rnn = update(rnn, *batch)
    return rnn


if __name__ == "__main__":
    address, process, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rows = NamedSharding(jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,)), P("rows"))
    trained = train(lambda a: jax.make_array_from_process_local_data(rows, np.split(a, 2)[process]))
    np.savez(path, *(leaf.addressable_data(0) for leaf in jax.tree.leaves(trained)))
