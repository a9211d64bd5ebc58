"""`jaxrnn.activations`: in plain JAX, and through cuDNN's real handlers."""

import functools
import mmap
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in
from cases import assert_close, cast
from fakes import ERRORS, on_cudnn, reaching
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from jaxrnn import activations
from jaxrnn._ops.activation import primitive

PARAMETERS = {
    "relu": {},
    "sigmoid": {},
    "tanh": {},
    "elu": {"alpha": 0.7},
    "clipped_relu": {"ceiling": 1.25},
}
# Each one's value and slope.
NUMPY = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "sigmoid": (lambda x: (1 + np.tanh(x / 2)) / 2, lambda x: 0.25 / np.cosh(x / 2) ** 2),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "elu": (
        lambda x: np.maximum(x, 0) + 0.7 * np.expm1(np.minimum(x, 0)),
        lambda x: np.where(x > 0, 1, 0.7 * np.exp(x)),
    ),
    "clipped_relu": (lambda x: np.clip(x, 0, 1.25), lambda x: (x > 0) & (x < 1.25)),
}
RANKS = [(2, 3, 1, 2, 1, 1, 2, 1, 3)[:rank] for rank in range(10)]
FORWARD, BACKWARD = (f"jaxrnn_cudnn_activation_{d}_v1" for d in ("forward", "backward"))


@pytest.fixture(params=["reference", "cudnn", "cudnn-gpu"])
def implementation(request):
    if request.param == "reference":
        yield request.param
    else:
        with reaching(request) as vendor:
            yield vendor.name


def function(name, implementation):
    return functools.partial(
        getattr(activations, name), implementation=implementation, **PARAMETERS[name]
    )


def draw(shape, seed=0):
    """Values that every type holds exactly, and that keep away from the kinks."""
    return np.asarray((2 * np.random.default_rng(seed).integers(-48, 48, shape) + 1) / 32)


def check(implementation, cases, dtype="float32", tolerance=2e-6):
    """The value, the gradient and the accumulated gradient, for each name and shape."""
    drawn = [(name, [draw(shape, seed) for seed in range(3)]) for name, shape in cases]

    def ours(name, x, dy, total):
        y = function(name, implementation)(x)
        backward = functools.partial(
            activations.backward, implementation=implementation, **PARAMETERS[name]
        )
        return y, backward(name, x, y, dy), backward(name, x, y, dy, accumulate=total)

    def numpy(name, x, dy, total):
        value, slope = NUMPY[name]
        return value(x), dy * slope(x), total + dy * slope(x)

    run = jax.jit(
        lambda arrays: [ours(name, *a) for (name, _), a in zip(cases, arrays, strict=True)]
    )
    got = run(cast([arrays for _, arrays in drawn], dtype))
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {jnp.dtype(dtype)}
    assert_close(got, [numpy(name, *arrays) for name, arrays in drawn], tolerance)


def test_every_rank(implementation):
    check(implementation, list(zip([*NUMPY] * 2, RANKS, strict=True)))


def test_empty_arrays(implementation):
    check(implementation, [("elu", (0,)), ("tanh", (3, 0, 2))])


@pytest.mark.parametrize(
    "dtype, tolerance", [("float64", 1e-13), ("float16", 2e-3), ("bfloat16", 2e-2)]
)
def test_types(dtype, tolerance, implementation):
    check(implementation, [(name, (5, 7)) for name in NUMPY], dtype, tolerance)


def test_extreme_values(implementation):
    x = np.array([np.nan, -np.inf, -1e30, -100, 0, 100, 1e30, np.inf], np.float32)

    @jax.jit
    def run(x):
        return {
            name: jax.jvp(function(name, implementation), (x,), (jnp.ones_like(x),))
            for name in NUMPY
        }

    for name, (y, slope) in run(x).items():
        np.testing.assert_allclose(y, NUMPY[name][0](x), atol=1e-6)
        assert np.isfinite(slope[1:]).all()


def test_kinks_and_defaults():
    x = np.array([-1, 0, 1.25], np.float32)
    for name in ("relu", "elu", "clipped_relu"):
        slope = jax.jit(jax.vmap(jax.grad(function(name, None))))(x)
        assert_close(slope, NUMPY[name][1](x))
    assert_close(activations.elu([-1.0]), np.expm1([-1.0]))
    dx = activations.backward("elu", -1.0, np.float32(np.expm1(-1)), np.float16(2))
    assert dx.dtype == np.float64
    assert_close(dx, 2 * np.exp(-1))


def test_derivatives_to_second_order(implementation):
    @jax.jit
    def everything(arguments):
        x, y, dy, total = arguments
        dx = activations.backward("tanh", x, y, dy, accumulate=total, implementation=implementation)
        return jnp.stack([dx, *(function(name, implementation)(x) for name in NUMPY)])

    check_grads(everything, (draw((4, 16)),), order=2)


def test_a_fourth_derivative_under_vmap(implementation):
    tanh, x = function("tanh", implementation), draw((2, 3))
    fourth = jax.jacfwd(jax.grad(jax.jacfwd(jax.grad(jax.checkpoint(tanh)))))
    t = np.tanh(x)
    assert_close(
        jax.jit(jax.vmap(jax.vmap(fourth), 1))(x), (8 * t * (1 - t**2) * (2 - 3 * t**2)).T, 1e-12
    )


def test_vmap_over_some_arguments_leaves_accumulate_unchanged(implementation):
    x, dy, total = draw(3), draw((3, 4), 1), jnp.asarray(draw((4, 3), 2))

    def backward(dy, total):
        return activations.backward(
            "tanh", x, np.tanh(x), dy, accumulate=total, implementation=implementation
        )

    assert_close(jax.vmap(backward, (1, 0))(dy, total), draw((4, 3), 2) + dy.T / np.cosh(x) ** 2)
    assert_close(total, draw((4, 3), 2), 0)


def test_both_modes_and_the_sum_run_on_cudnn(fake):
    x, sigmoid = draw(3), function("sigmoid", "cudnn")
    calls = "cudnnActivationForward", "cudnnActivationBackward"
    for derivative in (jax.jacfwd, jax.jacrev):
        got, counts = fake.counting(functools.partial(jax.jit(derivative(sigmoid)), x), *calls)
        assert_close(got, np.diag(NUMPY["sigmoid"][1](x)))
        assert (counts, fake["beta"]) == ([1, 1], 0)
    jax.block_until_ready(
        activations.backward("relu", x, x, x, accumulate=x, implementation="cudnn")
    )
    assert (fake["beta"], fake["cuMemcpyDtoDAsync_v2"]) == (1, 0)


@on_cudnn
def test_pieces(vendor, monkeypatch):
    monkeypatch.setattr(primitive, "PIECE", 16)
    check("cudnn", [("elu", (11, 3))])
    vendor.assert_ledger({"cudnnActivationForward": 3, "cudnnActivationBackward": 6})


@on_cudnn
def test_more_elements_than_cudnn_takes(vendor):
    if vendor.fake is None and stand_in.IS_IN_USE:
        pytest.skip("the stand-in's cuDNN would take minutes over every element")
    size, ends = 2**31 + 3, [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 2]
    x = np.frombuffer(mmap.mmap(-1, 2 * size), np.float16)  # pages cost nothing until touched
    x[ends] = values = np.arange(1, 7) / 4
    if vendor.fake is not None:
        vendor.fake["ends_only"] = 1
    y = activations.tanh(jax.device_put(x, may_alias=True), implementation="cudnn")
    assert_close(np.asarray(y)[ends], np.tanh(values), 1e-3)
    vendor.assert_ledger({"cudnnActivationForward": 3})


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
def test_shards_are_never_gathered(mode, fake):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
    x, spec, tanh = draw((4, 3, 6)), P("a", None, "b"), function("tanh", "cudnn")

    def run(x):
        dx = jax.grad(lambda x: jnp.sum(tanh(x) * x))(x)
        return activations.backward("relu", x, x, x, accumulate=dx, implementation="cudnn")

    if mode == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        shards = jax.device_put(x, NamedSharding(mesh, spec))
        compiled = jax.jit(run).lower(shards).compile()
        assert_close(compiled(shards), np.tanh(x) + x / np.cosh(x) ** 2 + np.maximum(x, 0))
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    assert fake["cudnnActivationBackward"] == 2 * 4


@pytest.mark.parametrize(
    "name, value",
    [
        ("x", np.zeros(3, np.int32)),
        ("y", np.zeros(4)),
        ("dy", np.zeros(3, np.float32)),
        ("dx", np.zeros((3, 1))),
        ("accumulate", np.zeros(2)),
        ("name", "swish"),
        ("piece", np.int64(0)),
        ("piece", np.int64(2**31)),
    ],
)
def test_a_wrong_direct_call_is_refused(name, value, fake):
    given = dict.fromkeys(("x", "y", "dy", "dx"), np.zeros(3))
    given |= {"name": "relu", "coefficient": np.float64(0), "piece": np.int64(2)} | {name: value}
    attributes = {key: given.pop(key) for key in ("name", "coefficient", "piece")}
    dx = given.pop("dx")
    with pytest.raises(ERRORS, match=f"jaxrnn: {name} must"):
        jax.block_until_ready(jax.ffi.ffi_call(BACKWARD, dx)(*given.values(), **attributes))
    if name in ("x", "y"):
        with pytest.raises(ERRORS, match=f"jaxrnn: {name} must"):
            jax.block_until_ready(jax.ffi.ffi_call(FORWARD, given["y"])(given["x"], **attributes))
    assert fake["cudnnActivationForward"] == fake["cudnnActivationBackward"] == 0


def test_every_failure_is_reported_and_leaks_nothing(fake):
    x = draw(3)
    gradient = jax.jit(jax.grad(lambda x: function("tanh", "cudnn")(x).sum()))
    jax.block_until_ready(gradient(x))
    calls = fake["calls"]
    assert calls > 10
    for failing_call in range(1, calls + 1):
        fake.reset()
        fake["fail_at_call"] = failing_call
        with pytest.raises(ERRORS, match=r"jaxrnn: cudnn\w+ failed.*injected"):
            jax.block_until_ready(gradient(x))
        assert_close(gradient(x), NUMPY["tanh"][1](x))
