"""Elementwise activations and their gradients, fused by XLA or through cuDNN.

They take float arrays of any rank and size, and differentiate to any order in both modes. The
keyword `implementation` is None or `"reference"` for plain JAX, or `"cudnn"`, which needs an NVIDIA
GPU and raises `UnsupportedError` anywhere else. At a kink the derivative is the flat side's, or
for an ELU the curved side's.
"""

import functools
import math
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxrnn._choice import settings
from jaxrnn._choice.choose import choose
from jaxrnn._core.arrays import as_array, as_float_array, check_shape, concrete, promoted_type
from jaxrnn._core.backend import Case, Choice
from jaxrnn._ops.activation.formulas import VALUES, ActivationSpec

__all__ = ["backward", "clipped_relu", "elu", "relu", "sigmoid", "tanh"]

# The name and default of an activation's parameter.
_PARAMETERS = {"elu": ("alpha", 1.0), "clipped_relu": ("ceiling", None)}


def relu(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """Returns `max(x, 0)`."""
    return _forward("relu", x, implementation)


def sigmoid(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """Returns `1 / (1 + exp(-x))`."""
    return _forward("sigmoid", x, implementation)


def tanh(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """Returns the hyperbolic tangent of `x`."""
    return _forward("tanh", x, implementation)


def elu(x: ArrayLike, alpha: float = 1.0, *, implementation: str | None = None) -> jax.Array:
    """Returns `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    `alpha` cannot be traced.
    """
    return _forward("elu", x, implementation, alpha=alpha)


def clipped_relu(x: ArrayLike, ceiling: float, *, implementation: str | None = None) -> jax.Array:
    """Returns `min(max(x, 0), ceiling)`. `ceiling` must be positive, and cannot be traced."""
    return _forward("clipped_relu", x, implementation, ceiling=ceiling)


def backward(
    name: str,
    x: ArrayLike,
    y: ArrayLike,
    dy: ArrayLike,
    *,
    accumulate: ArrayLike | None = None,
    implementation: str | None = None,
    **parameters: float,
) -> jax.Array:
    """Returns the gradient of an activation's input: `accumulate + dy * f'(x)`, in one pass.

    Args:
        name: `"relu"`, `"sigmoid"`, `"tanh"`, `"elu"` or `"clipped_relu"`.
        x: The input.
        y: The output for that input, from which some of the slopes are computed.
        dy: The gradient of the output.
        accumulate: What to add the result to. It stays unchanged; under `jit` its buffer is
            reused if nothing else needs it.
        implementation: None, `"reference"` or `"cudnn"`.
        **parameters: `alpha` for an ELU, or `ceiling` for a clipped ReLU.

    Returns:
        An array shaped like `x`, as all the arguments must be, in their promoted type.

    Example:
        >>> y = jaxrnn.activations.elu(x, alpha=0.5)
        >>> dy, total = jnp.ones_like(y), jnp.zeros_like(x)
        >>> total = jaxrnn.activations.backward("elu", x, y, dy, accumulate=total, alpha=0.5)
    """
    function = _function(name, parameters)
    given = {"x": x, "y": y, "dy": dy} | ({} if accumulate is None else {"accumulate": accumulate})
    arrays = {argument: as_float_array(argument, value) for argument, value in given.items()}
    for argument, array in arrays.items():
        check_shape(argument, array, tuple(arrays["x"].shape), "of x")
    return _run(function, implementation, *arrays.values())


def _forward(name: str, x: Any, implementation: Any, **parameters: Any) -> jax.Array:
    function, x = _function(name, parameters), as_float_array("x", x)
    return _run(function, implementation, x)


def _run(function: ActivationSpec, implementation: Any, *arrays: Any) -> jax.Array:
    # The default never changes for an activation, so it is chosen once, while tracing.
    name = settings.requested_name(implementation, "activation")
    return _compiled(function, name and _choice(name, arrays), *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: ActivationSpec, named: Choice | None, *arrays: jax.Array) -> jax.Array:
    """Runs an activation or its gradient on the `named` back end, or else on the default one."""
    choice, dtype = named or _choice(None, arrays), promoted_type(a.dtype for a in arrays)
    converted = [lax.convert_element_type(array, dtype) for array in arrays]
    return choice.best.run_activation(choice, function, *converted)


def _choice(name: str | None, arrays: tuple[Any, ...]) -> Choice:
    case = Case("activation", arrays[0].dtype, batch=math.prod(arrays[0].shape))
    return choose(case, arrays, name).choice


def _function(name: Any, parameters: dict[str, Any]) -> ActivationSpec:
    """Returns the named activation with its parameter, after checking both."""
    if not isinstance(name, str) or name not in VALUES:
        raise ValueError(f"name must be one of {', '.join(VALUES)}, got {name!r}")
    parameter, default = _PARAMETERS.get(name, ("", None))
    if unknown := sorted(parameters.keys() - {parameter}):
        raise TypeError(f"{unknown[0]} is not a parameter of {name}")
    if not parameter:
        return ActivationSpec(name)
    value = _as_number(parameter, parameters.get(parameter, default))
    if parameter == "ceiling" and value <= 0:
        raise ValueError(f"ceiling must be positive, got {value}")
    return ActivationSpec(name, value)


def _as_number(name: str, value: Any) -> float:
    array = None if value is None else concrete(as_array(name, value))
    if array is None or array.ndim or array.dtype.kind in "bc":
        raise TypeError(f"{name} must be a real number that is not traced, got {value!r}")
    if not math.isfinite(array):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(array)
