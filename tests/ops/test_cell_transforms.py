"""The single steps' primitives under each transform, against autodiff of the plain formulas."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from cases import IMPLEMENTATIONS, assert_close, score
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxrnn
from benchmarks.cells import JOBS, PLAIN, draw, second_gradient
from jaxrnn import cells
from jaxrnn._core import native


def check(transform, cell, *arguments):
    """`transform(step, *arguments)` is the same for our step as for the plain one."""
    got, want = (
        jax.jit(functools.partial(transform, step))(*arguments)
        for step in (getattr(cells, cell), PLAIN[cell])
    )
    assert_close(got, want, 1e-12)


def every_job(step, *arguments):
    return [job(step, *arguments) for job in JOBS.values()]


def penalty_gradient(step, *inputs):
    def penalty(inputs):
        return score(jax.grad(lambda inputs: score(step(*inputs)))(inputs))

    return jax.grad(penalty)(inputs)


@pytest.mark.parametrize("cell", PLAIN)
def test_third_order(cell):
    def third(step, inputs, cotangents, directions):
        second = functools.partial(second_gradient, step)
        return jax.vjp(second, inputs, cotangents, directions)[1]((directions, cotangents))

    check(third, cell, *draw(cell, (2,), 3, "float64"))


def test_forward_mode():
    def twice(step, inputs, _, directions):
        return jax.jvp(lambda *a: jax.jvp(step, a, directions), inputs, directions)

    check(twice, "lstm", *draw("lstm", (2,), 3, "float64"))


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 2, 2), (0, None, 1)])
def test_vmap(axes):
    def mapped(step, *inputs):
        def one(*inputs):
            return jax.grad(lambda inputs: score(step(*inputs)))(inputs)

        placed = [
            a[0] if n is None else jnp.moveaxis(a, 0, n) for a, n in zip(inputs, axes, strict=True)
        ]
        return jax.vmap(one, axes)(*placed)

    check(mapped, "gru", *draw("gru", (4, 2), 3, "float64")[0])


def decode(step, xs, c):
    def body(state, x):
        h, c = step(x + jnp.tile(state[0], (1, 4)), state[1])
        return (h, c), h

    return lax.scan(body, (c, c), xs)[1]


def test_a_penalty_through_a_scan():
    def penalty(step, *inputs):
        slope = jax.grad(lambda *inputs: jnp.sum(decode(step, *inputs) ** 2))
        return jax.grad(lambda inputs: jnp.sum(slope(*inputs) ** 2))(inputs)

    (xs, cs), *_ = draw("lstm", (4, 2), 3, "float64")
    check(penalty, "lstm", xs, cs[0])


def test_checkpoint():
    def rematerialised(step, *arguments):
        return second_gradient(jax.checkpoint(step), *arguments)

    check(rematerialised, "gru", *draw("gru", (2,), 3, "float64"))


@pytest.mark.parametrize(("batch", "hidden"), [((2, 0), 3), ((2,), 0)])
def test_empty_arrays(batch, hidden):
    check(every_job, "gru", *draw("gru", batch, hidden, "float64"))


unsharded_penalty_gradient = jax.jit(penalty_gradient, static_argnums=0)


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_a_sharded_batch_is_never_gathered(mode):
    """Under `shard_map` the devices share one state, whose gradient then needs a sum."""
    (gates, c_prev), *_ = draw("lstm", (2, 8), 3, "float64")
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh, rows = jax.make_mesh((4,), ("rows",), axis_types=(kind,)), P(None, "rows")
    run = whole = cells.lstm
    arguments, specs = (gates, c_prev), (rows, rows)
    if mode == "shard_map":
        arguments, specs = (gates, c_prev[:, :2]), (rows, P())
        run = jax.shard_map(cells.lstm, mesh=mesh, in_specs=specs, out_specs=rows)

        def whole(gates, c_prev):
            return cells.lstm(gates, jnp.tile(c_prev, (1, 4, 1)))

    want = unsharded_penalty_gradient(whole, *arguments)
    with jax.set_mesh(mesh):
        arguments = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
        compiled = jax.jit(functools.partial(penalty_gradient, run)).lower(*arguments).compile()
        assert_close(compiled(*arguments), want, 1e-12)
    assert "jaxrnn_lstm_step_linear_v1" in compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_units_with_no_mesh_set(kind):
    (gates, c_prev), *_ = draw("lstm", (2,), 4, "float64")
    units = NamedSharding(jax.make_mesh((4,), ("units",), axis_types=(kind,)), P(None, "units"))
    want = cells.lstm(gates, c_prev)
    assert_close(cells.lstm(jax.device_put(gates, units), c_prev), want, 0)
    assert_close(jax.jit(cells.lstm)(jax.device_put(gates, units), c_prev), want, 0)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_an_unsharded_state_beside_sharded_gates(implementation):
    def gradient(*inputs):
        return jax.grad(lambda a: cells.lstm(*a, implementation=implementation)[0].sum())(inputs)

    (gates, c_prev), *_ = draw("lstm", (4,), 3, "float64")
    want = jax.jit(gradient)(gates, c_prev)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))):
        assert_close(jax.jit(gradient)(jax.device_put(gates, P("rows")), c_prev), want, 1e-12)


@pytest.mark.parametrize(
    ("implementation", "export", "platforms"),
    [(None, jax.export.export, ["cpu", "tpu"]), ("cpu", jaxrnn.export, ["cpu"])],
)
def test_export_with_symbolic_shapes(implementation, export, platforms):
    def function(*arguments):
        step = functools.partial(cells.lstm, implementation=implementation)
        return every_job(step, *jax.tree.map(jnp.negative, arguments))

    b, h = jax.export.symbolic_shape("b, h")
    arguments = draw("lstm", (5,), 3, "float32")
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((b, a.shape[1] // 3 * h), a.dtype), arguments
    )
    want = jax.jit(function)(*arguments)
    exported = export(jax.jit(function), platforms=platforms)(*shapes)
    assert ("jaxrnn_lstm_step_linear_v1" in exported.mlir_module()) == (implementation == "cpu")
    assert_close(jax.export.deserialize(exported.serialize()).call(*arguments), want)


def test_only_the_cpu_gets_its_kernels():
    def lowered(implementation, platform):
        step = functools.partial(cells.gru, implementation=implementation)
        traced = jax.jit(functools.partial(every_job, step)).trace(*draw("gru", (2,), 3, "float32"))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "custom_call" not in lowered("reference", "cpu") + lowered(None, "tpu")
    with pytest.raises(jaxrnn.UnsupportedError, match="another platform"):
        lowered("cpu", "tpu")


def test_without_the_extension(monkeypatch):
    monkeypatch.setattr(native, "missing", "it did not load")
    arguments = draw("lstm", (2,), 3, "float64")
    assert "custom_call" not in jax.jit(lambda *a: cells.lstm(*a)).lower(*arguments[0]).as_text()
    check(every_job, "lstm", *arguments)
    with pytest.raises(jaxrnn.UnsupportedError, match="it did not load"):
        cells.lstm(*arguments[0], implementation="cpu")
