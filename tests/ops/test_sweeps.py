"""The sweeps' rules for derivatives and `vmap`, beyond what every back end must pass."""

import re

import compositions as of
import jax
import jax.numpy as jnp
import pytest
from cases import case, sweep_counts
from checks import MANY_STEPS, has_loop, lowered
from jax.test_util import check_grads
from problems import ALL_FLAGS, Problem


@pytest.mark.parametrize(
    ("transform", "cell", "reverse"),
    [
        (of.jvp_of_grad, "lstm", True),
        pytest.param(of.meta_step, "lstm", False, marks=pytest.mark.slow),
        pytest.param(of.hessian, "lstm", False, marks=pytest.mark.slow),
        (of.third_order, "lstm", False),
        (of.checkpointed_penalty, "gru", False),
        pytest.param(of.meta_step, "tanh", True, marks=pytest.mark.slow),
        (of.jvp_of_grad, "relu", False),
        pytest.param(of.jacobians_in_the_weights, "gru", False, marks=pytest.mark.slow),
        pytest.param(of.scan, "lstm", False, marks=pytest.mark.slow),
        pytest.param(of.vmap_of_grad_over_weights, "lstm", False, marks=pytest.mark.slow),
    ],
)
def test_more_cells_under_each_transform(transform, cell, reverse):
    """The CPU kernels take second-order terms that the other back ends leave to JAX."""
    p = Problem(cell, ALL_FLAGS, dtype="float64", reverse=reverse)
    p.check_transform(transform, "cpu", None, 1e-11)


@pytest.mark.slow
def test_finite_differences_agree_to_second_order():
    c = case("tanh", directions=2, dtype="float64")
    run = jax.jit(lambda rnn, x, h: rnn(x, h, lengths=[4, 2, 5]))
    check_grads(run, (c.rnn, c.x, c.state), order=2, modes=["rev"])


@pytest.mark.parametrize("weights_outside", [True, False])
def test_second_derivative_of_nested_vmaps(weights_outside):
    def all_pairs(lib, run, args, flags):
        def nested(weights, xs, state, flags):
            if weights_outside:
                return lib.vmap(lambda w: lib.vmap(lambda x: run(w, x, state, flags))(xs))(weights)
            return lib.vmap(lambda x: lib.vmap(lambda w: run(w, x, state, flags))(weights))(xs)

        return of.penalty(lib, nested, (*of.pair(lib, args[:2]), args[2]), flags)

    p = Problem("lstm", batch=2, steps=3)
    p.check_transform(all_pairs, None, None)
    program = lowered("cpu", lambda args: all_pairs(of.JAX, p.on(None, None), args, {}), p.args)
    assert sweep_counts(program) == {"forward": 1, "tangent": 1, "adjoint": 2}


def squares(rnn, x):
    return jnp.sum(rnn(x)[0] ** 2)


@pytest.mark.parametrize(
    ("function", "results"),
    [
        (squares, ["h"]),
        (jax.grad(squares, 1), ["c gates h", "dx"]),
        (jax.value_and_grad(jax.checkpoint(squares), 1), ["c gates h", "dx", "h"]),
    ],
    ids=["inference", "grad", "checkpoint"],
)
def test_kernels_produce_only_what_is_used(function, results):
    c = case("lstm")
    program = lowered("cpu", function, c.rnn, c.x)
    assert sorted(re.findall(r'results = "([^"]*)"', program)) == results


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_one_trace_lowers_for_any_platform(platform):
    c = case("lstm", steps=MANY_STEPS)
    traced = jax.jit(jax.grad(squares)).trace(c.rnn, c.x)
    there, here = (traced.lower(lowering_platforms=(name,)).as_text() for name in (platform, "cpu"))
    assert "custom_call" not in there and has_loop(there)
    assert sweep_counts(here) == {"forward": 1, "adjoint": 1} and not has_loop(here)
