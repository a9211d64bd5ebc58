"""Data parallelism: a check that every back end shares, and a worker for `jax.distributed`."""

import math
import re
import sys

import compositions
import jax
import jax.numpy as jnp
import numpy as np
from cases import assert_close, case
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from problems import transformed_oracle

LENGTHS = np.arange(8) % 6


def elements_summed_over_devices(program):
    results = re.findall(r"= (.*?) all-reduce(?:-start)?\(", program)
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(results))
    return sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def check_data_parallel(problem, implementation, precision, mode, order, devices):
    """A gradient, or a penalty's, on up to four devices. Automatic axes get constant flags."""
    count = math.gcd(4, len(devices))
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((count,), ("rows",), axis_types=(kind,), devices=devices[:count])
    run, rows, states = problem.on(implementation, precision), P("rows"), P(None, "rows")
    specs = P(), rows, states, rows
    if mode == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=(rows, states))
    transform = compositions.gradient if order == 1 else compositions.penalty

    def step(weights, x, state, flags):
        flags = problem.flags if mode == "automatic" else flags
        return transform(compositions.JAX, run, (weights, x, state), flags)

    with jax.set_mesh(mesh):
        args = jax.device_put(
            (*problem.args, problem.flags), tuple(NamedSharding(mesh, spec) for spec in specs)
        )
        compiled = jax.jit(step).lower(*args).compile()
        got = jax.device_get(compiled(*args))
    assert_close(got, transformed_oracle(problem, transform))
    program = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    if order == 1 and count > 1:
        assert 0 < elements_summed_over_devices(program) <= sum(w.size for w in got[0].values())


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
