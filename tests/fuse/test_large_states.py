"""A derivative saves a large state only every few steps, whatever runs the loop."""

import functools

import jax
import jax.numpy as jnp
import pytest
from cases import assert_close
from checks import custom_calls, lowered, temporary_bytes
from jax import lax
from loops import check, gradient, noise, with_gradient

import jaxrnn

pytestmark = pytest.mark.usefixtures("lenient_promotion")


def linear_attention(first, q, k, v, decay, reverse=False, squash=lambda state: state):
    def step(state, now):
        q, k, v, decay = now
        state = jax.nn.sigmoid(decay)[:, None, None] * squash(state) + k[:, :, None] * v[:, None]
        return state, jnp.einsum("bk,bkv->bv", q, state)

    return lax.scan(step, first, (q, k, v, decay), reverse=reverse)


def arguments(steps, batch=3, keys=64, values=80):
    sizes = (keys,), (keys,), (values,), ()
    return noise(batch, keys, values), *(
        noise(steps, batch, *size, seed=n) for n, size in enumerate(sizes)
    )


def mamba(rates, u, dt, b, c):
    def step(h, now):
        u, dt, b, c = now
        h = jnp.exp(-jax.nn.softplus(dt)[:, None] * rates**2) * h + u[:, None] * b
        return h, h @ c

    return lax.scan(step, jnp.zeros_like(rates), (u, dt, b, c))[1]


# The kernel has no `cumsum`.
declined = functools.partial(linear_attention, squash=lambda state: state.cumsum(-1) / 80)


@pytest.mark.parametrize(("steps", "reverse"), [(36, False), (37, False), (41, True)])
def test_segments_give_the_same_derivatives(steps, reverse):
    run, arrays = functools.partial(linear_attention, reverse=reverse), arguments(steps)
    (entry,) = jaxrnn.explain(jaxrnn.fuse(run), *arrays)
    assert entry.implementation == "loop" and "every few steps" in entry.reason
    check(run, *arrays, transform=with_gradient)


@pytest.mark.parametrize("run", [linear_attention, declined], ids=["kernel", "XLA"])
def test_second_and_forward_derivatives(run):
    def derivatives(function):
        return lambda *arrays: (
            gradient(gradient(function))(*arrays),
            jax.jvp(function, arrays, arrays),
        )

    calls, _ = check(run, *arguments(36), transform=derivatives, tolerance=2e-4)
    assert bool(calls) == (run is linear_attention)


@pytest.mark.parametrize("run", [linear_attention, declined], ids=["kernel", "XLA"])
def test_training_takes_a_fraction_of_the_memory(run):
    arrays = arguments(400)
    plain, fused = (
        temporary_bytes(f, *arrays) for f in (gradient(run), jaxrnn.fuse(gradient(run)))
    )
    assert fused < plain / 6


def test_it_needs_no_kernel_so_a_tpu_gains_too():
    with jaxrnn.default_implementation("reference"):
        text = lowered("tpu", jaxrnn.fuse(gradient(linear_attention)), *arguments(400))
    assert not custom_calls(text) and "<20x3x64x80x" in text and "<400x3x64x80x" not in text


def test_a_wide_state_is_cut_into_tiles_whose_sums_are_joined():
    run = jax.vmap(mamba, (None, 0, 0, 0, 0))
    sequences = (noise(2, 50, n, seed=seed) for seed, n in enumerate((1000, 1000, 12, 12)))
    assert check(run, noise(1000, 12), *sequences, tolerance=1e-4)[0] >= 3


def test_a_rule_in_the_step_still_applies_at_each_step():
    clipped = jax.custom_vjp(lambda state: state)
    clipped.defvjp(lambda state: (state, None), lambda _, g: (jnp.clip(g, -0.05, 0.05),))
    run = gradient(functools.partial(linear_attention, squash=clipped))
    assert_close(jax.jit(jaxrnn.fuse(run))(*arguments(36)), run(*arguments(36)), 2e-5)


def test_a_state_that_is_costly_to_compute_is_stored():
    def run(u, h):
        return lax.scan(lambda h, _: (jnp.sin(h @ u), None), h, length=100)[0]

    (entry,) = jaxrnn.explain(jaxrnn.fuse(run), noise(128, 128), noise(64, 128))
    assert "every few steps" not in entry.reason
