"""The single-step cells and their hand-written derivatives."""

import functools

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import IMPLEMENTATIONS, assert_close, cast, score
from jax.test_util import check_grads

from jaxrnn import cells

WIDTHS = {"lstm": (12, 3), "gru": (9, 9, 3)}


def arguments(cell, *batch):
    rng = np.random.default_rng(0)
    return tuple(rng.normal(size=(*batch, width)) for width in WIDTHS[cell])


def by_the_oracle(cell, gates, *rest):
    weights = {"weight_ih": np.eye(len(gates)), "weight_hh": np.zeros((len(gates), 3))}
    if cell == "lstm":
        return oracle.step(cell, weights, gates, (np.zeros(3), *rest))
    return oracle.step(cell, weights | {"bias_hh": rest[0]}, gates, rest[1:])[0]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("cell", WIDTHS)
def test_value_gradient_and_hessian(cell, implementation):
    joined, cuts = np.concatenate(arguments(cell)), np.cumsum(WIDTHS[cell])[:-1].tolist()

    def ours(joined):
        return score(getattr(cells, cell)(*jnp.split(joined, cuts), implementation=implementation))

    def loops(joined):
        return score(by_the_oracle(cell, *oracle.np.split(joined, cuts)), oracle.np)

    got = jax.jit(lambda a: (jax.value_and_grad(ours)(a), jax.hessian(ours)(a)))(joined)
    assert_close(
        got, (autograd.value_and_grad(loops)(joined), autograd.hessian(loops)(joined)), 1e-12
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("cell", WIDTHS)
def test_check_grads_to_second_order(cell, implementation):
    step = jax.jit(functools.partial(getattr(cells, cell), implementation=implementation))
    check_grads(step, arguments(cell, 2, 4), order=2, modes=["rev"])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sixteen_bits_keep_their_type(implementation):
    args = cast(arguments("lstm", 2), "bfloat16")
    got = jax.jit(functools.partial(cells.lstm, implementation=implementation))(*args)
    assert got[0].dtype == got[1].dtype == jnp.bfloat16
    assert_close(got, cells.lstm(*cast(args, "float64")), 2**-8)


def test_mixed_types_are_promoted():
    gates, c_prev = arguments("lstm", 2)
    args = cast(gates, "bfloat16"), cast(c_prev, "float32")
    (h, c), pull_back = jax.vjp(cells.lstm, *args)
    assert h.dtype == c.dtype == "float32"
    assert_close((h, c), cells.lstm(*cast(args, "float64")), 1e-6)
    assert [a.dtype for a in pull_back((h, c))] == [a.dtype for a in args]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x_gates", np.ones((2, 12))),
        ("h_gates", np.ones((1, 9))),
        ("h_prev", np.ones((2, 3), int)),
        ("h_prev", 1.0),
        ("implementation", "cudnn"),
        ("implementation", ["cpu"]),
    ],
)
def test_errors(name, value):
    good = dict(zip(("x_gates", "h_gates", "h_prev"), arguments("gru", 2), strict=True))
    with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
        cells.gru(**good | {name: value})
