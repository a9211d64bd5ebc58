"""JAX's transforms of a loop on the general kernel, and its form on other platforms."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import loops
import numpy as np
import pytest
from cases import assert_close, score
from checks import custom_calls, lowered
from jax import lax
from jax.sharding import AxisType
from jax.test_util import check_grads
from loops import check, gradient, model, with_gradient

import jaxrnn

ARGS = P, FIRST, X = loops.arguments()


def twice(tree):
    return jax.tree.map(lambda a: jnp.stack([a, -a / 2]), tree)


def of_state(transform):
    return lambda f: lambda p, first, x: transform(lambda h: f(p, h, x)[0])(first)


TRANSFORMS = {
    "jacobians": lambda f: (
        lambda *a: (of_state(jax.jacfwd)(f)(*a), jax.jacrev(lambda *a: f(*a)[0])(*a))
    ),
    "hessian": of_state(lambda f: jax.hessian(lambda h: score(f(h)))),
    "third order": lambda f: gradient(gradient(gradient(f))),
    "gradient of an ensemble": lambda f: gradient(
        lambda p, h, x: jax.vmap(f, (0, None, None))(twice(p), h, x)
    ),
    "nested vmap": lambda f: (
        lambda p, h, x: jax.vmap(jax.vmap(gradient(f), (0, None, None)), (None, None, 0))(
            twice(p), h, twice(x)
        )
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "third order")) for n in TRANSFORMS]
)
@pytest.mark.usefixtures("on_the_kernel")
def test_a_transform_leaves_no_loop_to_xla(name):
    assert not check(model, *ARGS, transform=TRANSFORMS[name], tolerance=1e-4)[1]


def test_fuse_outside_a_gradient_sums_through_split_weights():
    def split_weights(p, first, x):
        def body(h, x):
            w = jnp.concatenate(jnp.split(p["w"], 2, 1)[::-1], 1)
            return (loops.step(p | {"w": w, "v": p["v"].T}, h, x),) * 2

        return lax.scan(body, first, x)

    assert check(with_gradient(split_weights), *ARGS, transform=lambda f: f) == (3, False)


def test_finite_differences_agree():
    args = jax.tree.map(jnp.asarray, loops.arguments(steps=3, dtype="float64"))
    check_grads(jax.jit(jaxrnn.fuse(model)), args, order=1)


def test_a_linear_loop_transposes():
    p, first, x = loops.arguments(hidden=20)

    def filtered(x):
        def body(carry, x):
            h, gain = carry
            return (h @ p["v"] * gain + x @ p["w"][:4, :20], gain * 0.9), h

        return lax.scan(body, (jnp.zeros_like(first), np.float32(1)), x)[1]

    def transposed(f):
        return lambda x: jax.linear_transpose(f, x)(jnp.ones((6, 3, 20), x.dtype))

    assert check(filtered, x, transform=transposed)[0] > 0


def test_a_result_that_vmap_does_not_reach_is_not_mapped():
    def function(p, first, x, scale):
        return lax.scan(lambda h, x: (loops.step(p, h, x), h * scale), first, x)

    def mapped(f):
        return jax.vmap(f, (None, None, None, 0), (None, 0))

    check(function, *ARGS, np.float32([1, 2]), transform=mapped)


def test_training_saves_less_than_the_scan():
    args = loops.arguments(steps=200, batch=8, hidden=32)
    ours, theirs = (
        jax.jit(gradient(f)).lower(*args).compile().memory_analysis().temp_size_in_bytes
        for f in (jaxrnn.fuse(model), model)
    )
    assert ours < 0.6 * theirs


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map around", "shard_map within"])
def test_a_sharded_batch_is_never_gathered(mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
    args, specs = loops.arguments(batch=8), (jax.P(), jax.P("rows"), jax.P(None, "rows"))
    by_device = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=specs[1:])
    function = {
        "shard_map around": by_device(jaxrnn.fuse(model)),
        "shard_map within": jaxrnn.fuse(by_device(model)),
    }.get(mode, jaxrnn.fuse(model))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
        compiled = jax.jit(with_gradient(function)).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    assert_close(got, jax.jit(with_gradient(model))(*args))
    assert not re.search(r"all-gather|all-to-all|collective-permute| while\(", compiled.as_text())


def test_an_export_serves_any_batch_and_length():
    t, b = jax.export.symbolic_shape("t, b")
    shapes = P, jax.ShapeDtypeStruct((b, 5), "float32"), jax.ShapeDtypeStruct((t, b, 4), "float32")

    def training(f):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(f(*args)[1] ** 2), (0, 1, 2)))

    ours, plain = (
        export(training(jaxrnn.fuse(model)))(*shapes)
        for export in (jaxrnn.export, jax.export.export)
    )
    assert custom_calls(ours.mlir_module()).count(loops.KERNEL) == 2
    assert loops.KERNEL not in plain.mlir_module()
    for exported, sizes in (ours, (1, 1)), (ours, (40, 7)), (plain, (3, 2)):
        args = P, *loops.arguments(*sizes)[1:]
        assert_close(exported.call(*args), training(model)(*args))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_elsewhere_only_the_recurrent_products_stay_in_an_unrolled_loop(platform):
    args, function = loops.arguments(steps=40), with_gradient(jaxrnn.fuse(model))
    program = lowered(platform, function, *args)
    over_all_steps = re.findall(r"dot_general.*tensor<40x", program)
    assert len(over_all_steps) >= 5  # x's product, its gradient, and three of weights
    assert loops.KERNEL not in program
    exported = jax.export.export(jax.jit(function), platforms=[platform])(*args)
    got = dataclasses.replace(exported, platforms=("cpu",)).call(*args)
    assert_close(got, with_gradient(model)(*args))
