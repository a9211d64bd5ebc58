"""Keras's recurrent layers. Keras itself is never imported."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, checked_layers
from jaxrnn.interop._activations import Parametrised

_CLASSES: dict[str, type[Network]] = {"LSTM": LSTM, "GRU": GRU, "SimpleRNN": SimpleRNN}
_AS_IN_JAX = (
    "tanh",
    "sigmoid",
    "relu",
    "relu6",
    "elu",
    "selu",
    "silu",
    "softplus",
    "softmax",
    "mish",
)
_ACTIVATIONS: dict[str, Any] = {name: name for name in _AS_IN_JAX} | {
    "gelu": Parametrised("exact_gelu"),
    "hard_sigmoid": "hard_sigmoid",
    "leaky_relu": Parametrised("leakyrelu", (0.2,)),
    "linear": "identity",
    "softsign": "soft_sign",
    "swish": "silu",
}


def from_keras(layer: Any) -> Network:
    """A network with a copy of the weights of a built Keras layer.

    The layer is an `LSTM`, a `GRU`, a `SimpleRNN`, or a concatenating `Bidirectional` around one.
    `go_backwards` becomes `reverse`, so `y` is Keras's flipped in time.

    Raises:
        ValueError: The layer cannot be represented; the message says what stands in the way.
    """
    if _keras_name(type(layer)) != "Bidirectional":
        return _one_direction(layer)
    if layer.merge_mode != "concat":
        raise ValueError(f"layer must have merge_mode='concat', got {layer.merge_mode!r}")
    forward, backward = _one_direction(layer.forward_layer), _one_direction(layer.backward_layer)
    alike = dataclasses.replace(backward, layers=forward.layers, reverse=False)
    if forward.reverse or len(set(map(jax.tree.structure, (alike, forward)))) > 1:
        raise ValueError(
            "layer must read forwards first, with one cell and formula in both directions"
        )
    network = dataclasses.replace(forward, layers=(forward.layers[0] + backward.layers[0],))
    checked_layers(network)
    return network


def _keras_name(thing: Any) -> str | None:
    """Its name if Keras defines it. A user's subclass or function could compute anything."""
    package = getattr(thing, "__module__", "").partition(".")[0]
    return getattr(thing, "__name__", None) if package in ("keras", "tf_keras") else None


def _one_direction(layer: Any) -> Network:
    network_class = _CLASSES.get(_keras_name(type(layer)) or "")
    if network_class is None:
        raise ValueError(
            f"layer must be Keras's own LSTM, GRU, SimpleRNN or Bidirectional, "
            f"got {type(layer).__name__}"
        )
    if not layer.built:
        raise ValueError(f"layer {layer.name!r} has no weights yet: build it first")
    arrays = [np.array(array) for array in layer.get_weights()]
    options = {"reverse": layer.go_backwards, "activation": _activation(layer, "activation")}
    if network_class is not SimpleRNN:
        options["gate_activation"] = _activation(layer, "recurrent_activation")
    if network_class is GRU:
        options["reset_after"] = layer.reset_after
        z_r_n = (np.split(array, 3, axis=-1) for array in arrays)
        arrays = [np.concatenate([r, z, n], axis=-1) for z, r, n in z_r_n]
    biases = np.atleast_2d(arrays[2]) if layer.use_bias else ()  # two rows with reset_after
    return network_class(((Weights(*map(jnp.asarray, (*arrays[:2], *biases))),),), **options)


def _activation(layer: Any, attribute: str) -> Any:
    function = getattr(layer, attribute)
    name = _keras_name(function)
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"layer's {attribute} {getattr(function, '__name__', function)} cannot be represented"
        )
    if name == "hard_sigmoid":  # Keras 2 has a slope of 0.2, and Keras 3 JAX's 1/6
        one = np.ones(1, "float32")
        if abs(float(function(one)[0]) - 0.7) < 0.01:
            return Parametrised("hardsigmoid", (0.2, 0.5))
    return _ACTIVATIONS[name]
