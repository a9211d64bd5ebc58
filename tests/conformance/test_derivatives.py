"""Derivatives of every order and mode, and the sweeps that they cost."""

import functools
import re

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import (
    CELLS,
    IMPLEMENTATIONS,
    assert_close,
    build,
    case,
    random_like,
    score,
    sweep_counts,
)
from jax.test_util import check_grads

MASK = np.array([[1, 0, 1, 1], [1, 1, 0, 0]], bool)
RESETS = np.array([[0, 0, 0, 1], [0, 0, 0, 0]], bool)
EVERYTHING = (0, 1, 2)


def small(cell, **sizes):
    return case(cell, batch=2, steps=4, inputs=2, hidden=3, dtype="float64", **sizes)


def penalty(loss):
    return lambda *args: jnp.sum(jax.grad(loss, 1)(*args) ** 2)


def along_a_direction(function):
    return lambda *args: jax.jvp(function, args, random_like(args))[1]


def descend(args, gradient):
    return jax.tree.map(lambda a, g: a - g / 8, args, gradient)


def hvp_by_the_oracle(loss, args, direction):
    return oracle.gradient(lambda *a: oracle.inner(oracle.gradient(loss, *a), direction), *args)


# Each gives a transform of a loss in JAX, and the same quantity from the oracle's loss and inputs.
TRANSFORMS = {
    "jvp of jvp": (
        lambda loss: along_a_direction(along_a_direction(loss)),
        lambda loss, a: oracle.inner(hvp_by_the_oracle(loss, a, random_like(a)), random_like(a)),
    ),
    "grad of jvp": (
        lambda loss: jax.grad(along_a_direction(loss), EVERYTHING),
        lambda loss, a: hvp_by_the_oracle(loss, a, random_like(a)),
    ),
    "hvp": (
        lambda loss: along_a_direction(jax.grad(loss, EVERYTHING)),
        lambda loss, a: hvp_by_the_oracle(loss, a, random_like(a)),
    ),
    "meta step": (
        lambda loss: jax.grad(
            lambda *a: loss(*descend(a, jax.grad(loss, EVERYTHING)(*a))), EVERYTHING
        ),
        lambda loss, a: oracle.gradient(
            lambda *a: loss(*descend(a, oracle.gradient(loss, *a))), *a
        ),
    ),
    "checkpointed penalty": (
        lambda loss: jax.grad(penalty(jax.checkpoint(loss)), EVERYTHING),
        lambda loss, a: oracle.gradient(lambda *a: (oracle.gradient(loss, *a)[1] ** 2).sum(), *a),
    ),
    "hessian": (
        lambda loss: jax.hessian(loss, 1),
        lambda loss, a: autograd.hessian(loss, 1)(*a),
    ),
}


@pytest.mark.parametrize(
    ("cell", "name", "reverse", "implementations"),
    [
        ("lstm", "jvp of jvp", False, IMPLEMENTATIONS),
        ("lstm", "hvp", True, ["cpu"]),
        ("lstm", "meta step", True, IMPLEMENTATIONS),
        ("lstm", "hessian", False, ["cpu"]),
        ("gru", "grad of jvp", True, IMPLEMENTATIONS),
        ("gru", "hvp", False, ["cpu"]),
        ("gru", "checkpointed penalty", False, IMPLEMENTATIONS),
        ("tanh", "meta step", True, IMPLEMENTATIONS),
        ("tanh", "hessian", False, ["reference"]),
        ("relu", "hvp", False, IMPLEMENTATIONS),
    ],
)
def test_second_derivatives_match_the_loops(cell, name, reverse, implementations):
    args, (transform, by_the_oracle) = small(cell).args, TRANSFORMS[name]
    want = by_the_oracle(
        lambda *a: score(oracle.run(cell, *a, MASK, RESETS, reverse), oracle.np), args
    )

    def loss(implementation, weights, x, state):
        rnn = build(cell, weights, reverse=reverse)
        return score(rnn(x, state, mask=MASK, resets=RESETS, implementation=implementation))

    for implementation in implementations:
        assert_close(
            jax.jit(transform(functools.partial(loss, implementation)))(*args), want, 1e-11
        )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_check_grads_on_a_bidirectional_network(implementation):
    c = small("tanh", directions=2)
    run = jax.jit(lambda rnn, x, h: rnn(x, h, lengths=[4, 2], implementation=implementation))
    check_grads(run, (c.rnn, c.x, c.state), order=2, modes=["rev"])


def test_check_grads_to_third_order():
    c = small("lstm")

    def loss(rnn, x, state):
        return score(rnn(x, state, mask=MASK, resets=RESETS, implementation="cpu"))

    check_grads(jax.jit(jax.grad(penalty(loss))), (c.rnn, c.x, c.state), order=1, modes=["rev"])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_nan_padding_reaches_no_second_derivative(implementation):
    c = small("lstm")

    def loss(rnn, x):
        return score(rnn(x, c.state, mask=MASK, implementation=implementation))

    run = jax.jit(jax.grad(penalty(loss), (0, 1)))
    assert_close(run(c.rnn, np.where(MASK[..., None], c.x, np.nan)), run(c.rnn, c.x), 0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_cotangents_keep_their_range(scale):
    c = case("lstm")
    y, pull_back = jax.vjp(lambda rnn, x: rnn(x)[0], c.rnn, c.x)
    scaled = pull_back(jnp.full_like(y, scale))
    assert_close(jax.tree.map(lambda a: a / scale, scaled), pull_back(jnp.ones_like(y)))


def squares(rnn, x):
    return jnp.sum(rnn(x)[0] ** 2)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (squares, {"forward": 1}),
        (jax.grad(squares, (0, 1)), {"forward": 1, "adjoint": 1}),
        (along_a_direction(squares), {"forward": 1, "tangent": 1}),
        (jax.grad(penalty(squares)), {"forward": 1, "tangent": 1, "adjoint": 2}),
        (along_a_direction(jax.grad(squares)), {"forward": 1, "tangent": 1, "adjoint": 2}),
    ],
    ids=["inference", "grad", "jvp", "penalty", "hvp"],
)
def test_sweep_counts(cell, function, counts):
    c = case(cell)
    program = jax.jit(function).lower(c.rnn, c.x).as_text()
    assert sweep_counts(program) == counts
    assert "stablehlo.while" not in program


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
    program = jax.jit(function).lower(c.rnn, c.x).as_text()
    assert sorted(re.findall(r'results = "([^"]*)"', program)) == results


@pytest.mark.parametrize("options", [{}, {"gate_clip": 1.0}])
@pytest.mark.parametrize("source", ["argument", "context"])
def test_precision_reaches_every_product(source, options):
    c = case("gru")

    def loss(rnn, x):
        # The context has ended by the time that the derivative rules and the lowerings run.
        precision = "highest" if source == "argument" else None
        with jax.default_matmul_precision("default" if precision else "highest"):
            return rnn(x, precision=precision, implementation="reference")[0].sum()

    lowered = jax.jit(jax.grad(penalty(loss))).lower(build("gru", c.weights, **options), c.x)
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
