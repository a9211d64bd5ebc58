"""The single steps: their arguments, and a Hessian."""

import autograd
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, cast, score

from jaxrnn import cells

WIDTHS = {"lstm": (12, 3), "gru": (9, 9, 3)}


def arguments(cell, *batch):
    rng = np.random.default_rng(0)
    return tuple(rng.normal(size=(*batch, width)) for width in WIDTHS[cell])


@pytest.mark.parametrize("cell", WIDTHS)
def test_a_hessian(cell):
    joined, cuts = np.concatenate(arguments(cell)), np.cumsum(WIDTHS[cell])[:-1].tolist()

    def ours(joined):
        return score(getattr(cells, cell)(*jnp.split(joined, cuts)))

    def loops(joined):
        return score(oracle.single_step(cell, *oracle.np.split(joined, cuts)), oracle.np)

    assert_close(jax.jit(jax.hessian(ours))(joined), autograd.hessian(loops)(joined), 1e-12)


def test_mixed_types_are_promoted():
    gates, c_prev = arguments("lstm", 2)
    args = cast(gates, "bfloat16"), cast(c_prev, "float32")
    (h, c), pull_back = jax.vjp(cells.lstm, *args)
    assert h.dtype == c.dtype == "float32"
    assert_close((h, c), oracle.single_step("lstm", *cast(args, "float64")), 1e-6)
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
