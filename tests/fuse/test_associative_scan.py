"""`jaxrnn.associative_scan` is JAX's function, on the general kernel where that is faster."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close
from checks import custom_calls, lowered
from jax import lax
from loops import gradient, noise

import jaxrnn

pytestmark = pytest.mark.usefixtures("lenient_promotion", "on_the_kernel")
GATED = 1 / (1 + np.exp(noise(5, 37, 96))), noise(5, 37, 96, seed=1)


def affine(early, late):
    return early[0] * late[0], late[0] * early[1] + late[1]


def kernels(function, *arrays):
    return custom_calls(lowered("cpu", function, *arrays))


@pytest.mark.parametrize(("axis", "reverse"), [(1, False), (-2, True), (0, True)])
def test_it_agrees_with_a_plain_loop(axis, reverse):
    def run(elements):
        return jaxrnn.associative_scan(affine, elements, reverse, axis)

    keep, push = (np.moveaxis(x, axis, 0).astype("float64") for x in GATED)
    order = range(len(keep))[:: -1 if reverse else 1]
    for before, now in itertools.pairwise(order):
        keep[now], push[now] = affine((keep[before], push[before]), (keep[now], push[now]))
    assert_close(run(GATED), tuple(np.moveaxis(x, 0, axis) for x in (keep, push)), 1e-5)
    assert kernels(run, GATED)
    assert [entry.implementation for entry in jaxrnn.explain(run, GATED)] == ["loop"]


def test_a_complex_recurrence_with_a_mapped_operator_to_second_order():
    def with_scan(scan):
        def run(angles, x):
            keep = jnp.broadcast_to(jnp.exp(1j * angles - 0.1), x.shape[1:])
            states = jax.vmap(lambda x: scan(jax.vmap(affine), (keep, x * (1 + 2j)))[1])(x)
            return states.real, states.imag

        return lambda *arrays: (run(*arrays), gradient(gradient(run))(*arrays))

    ours, arrays = with_scan(jaxrnn.associative_scan), (noise(96), GATED[1] / 9)
    assert kernels(ours, *arrays)
    assert_close(jax.jit(ours)(*arrays), jax.jit(with_scan(lax.associative_scan))(*arrays), 1e-3)


def test_the_order_of_the_operands_and_a_tree_of_elements():
    def combine(early, late):
        return {"product": early["product"] @ late["product"], "first": early["first"]}

    elements = {
        "product": np.eye(3, dtype="float32") + noise(9, 200, 3, 3) / 4,
        "first": noise(9, 4),
    }
    for reverse in (False, True):
        want = lax.associative_scan(combine, elements, reverse)
        assert_close(jaxrnn.associative_scan(combine, elements, reverse), want, 1e-5)


@pytest.mark.parametrize(("shape", "dtype"), [((600, 300), "bfloat16"), ((20_000, 300), "float32")])
def test_a_long_sum_keeps_the_accuracy_of_the_tree(shape, dtype):
    def run(x):
        return jaxrnn.associative_scan(jnp.add, x)[-1, 0]

    x = jnp.full(shape, 0.1, dtype)
    np.testing.assert_allclose(
        float(jax.jit(run)(x)), shape[0] * float(x[0, 0]), 8 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize("length", [0, 1, 2])
def test_the_shortest_sequences(length):
    x = noise(length, 300)
    np.testing.assert_array_equal(jaxrnn.associative_scan(jnp.add, x), x.cumsum(0))


def test_bad_arguments_get_jaxs_errors():
    with pytest.raises(TypeError, match="fn"):
        jaxrnn.associative_scan(None, GATED)
    with pytest.raises(ValueError, match="same first dimension"):
        jaxrnn.associative_scan(affine, (GATED[0], GATED[1][1:]))
    with pytest.raises(ValueError, match="axis"):
        jaxrnn.associative_scan(affine, GATED, axis=3)


def test_without_the_kernel_it_is_jaxs_own_program():
    def program(scan):
        return str(jax.make_jaxpr(lambda elements: scan(affine, elements, axis=1))(GATED))

    with jaxrnn.default_implementation("reference"):
        assert "scan[" not in program(jaxrnn.associative_scan)
    assert "jaxrnn_loop" in program(jaxrnn.associative_scan)
