"""What `jaxrnn.activations` refuses, and the programs that a GPU would get. No fake."""

import functools

import jax
import numpy as np
import pytest
from checks import custom_calls, lowered

import jaxrnn
from jaxrnn._core import native
from jaxrnn.activations import backward, clipped_relu, elu, relu

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    "error, name, call",
    [
        (TypeError, "x", lambda: relu(np.arange(3))),
        (TypeError, "x", lambda: relu("x")),
        (ValueError, "implementation", lambda: relu(X, implementation="miopen")),
        (ValueError, "implementation", lambda: relu(X, implementation=[])),
        (TypeError, "alpha", lambda: elu(X, X)),
        (TypeError, "alpha", lambda: jax.jit(elu)(X, 0.5)),
        (ValueError, "alpha", lambda: elu(X, np.nan)),
        (ValueError, "ceiling", lambda: clipped_relu(X, 0)),
        (TypeError, "ceiling", lambda: clipped_relu(X, True)),
        (TypeError, "ceiling", lambda: backward("clipped_relu", X, X, X)),
        (TypeError, "alpha", lambda: backward("relu", X, X, X, alpha=1.0)),
        (ValueError, "name", lambda: backward("swish", X, X, X)),
        (ValueError, "y", lambda: backward("relu", X, X[0], X)),
        (TypeError, "dy", lambda: backward("relu", X, X, X > 0)),
        (ValueError, "accumulate", lambda: backward("relu", X, X, X, accumulate=0.0)),
    ],
)
def test_a_bad_argument_is_named(error, name, call):
    with pytest.raises(error, match=f"^{name} "):
        call()


def test_only_naming_cudnn_calls_it():
    def both(x, total, implementation):
        y = elu(x, implementation=implementation)
        return backward("elu", x, y, x, accumulate=total, implementation=implementation)

    assert not custom_calls(lowered("cuda", functools.partial(both, implementation=None), X, X))
    program = lowered("cuda", functools.partial(both, implementation="cudnn"), X, X)
    targets = [f"jaxrnn_cudnn_activation_{d}_v1" for d in ("forward", "backward")]
    assert custom_calls(program) == targets
    assert set(targets) <= native.module.registrations()["CUDA"].keys()
    assert "operand_index = 3" in program
    assert "stablehlo.add" not in program


@pytest.mark.parametrize("platform, x", [("cpu", X), ("rocm", X), ("cpu", X[:0])])
def test_another_platform_is_refused(platform, x):
    with pytest.raises(jaxrnn.UnsupportedError, match=r"'cudnn'.*platform cuda"):
        lowered(platform, functools.partial(relu, implementation="cudnn"), x)


def test_symbolic_shapes_are_for_plain_jax():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    assert jax.eval_shape(relu, x).shape == x.shape
    with pytest.raises(jaxrnn.UnsupportedError, match="symbolic"):
        jax.eval_shape(functools.partial(relu, implementation="cudnn"), x)
