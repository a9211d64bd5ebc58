"""Keras's recurrent layers. Keras itself is never imported."""

import dataclasses
import inspect
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, checked_layers
from jaxrnn.interop._activations import Parametrised
from jaxrnn.interop._checks import class_name, refusing, warn

_PACKAGES = ("keras.", "tf_keras.", "tensorflow.python.keras.")
_LAYERS = ("LSTM", "GRU", "SimpleRNN", "RNN")
_CELLS: dict[str, type[Network]] = {"LSTMCell": LSTM, "GRUCell": GRU, "SimpleRNNCell": SimpleRNN}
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
    """A network with a copy of the weights of a built layer of Keras 2 or 3.

    The layer is an `LSTM`, a `GRU`, a `SimpleRNN`, an `RNN` around one of their cells or a stack
    of them, or a concatenating `Bidirectional` around any of these. `go_backwards` becomes
    `reverse`, so `y` is Keras's flipped in time. Unless the layer has `zero_output_for_mask`, the
    network has `repeat_on_skip`.

    Dropout and a stateful layer's current state are no part of a network, and cause a warning.

    Raises:
        ValueError: The layer cannot be represented; the message says what stands in the way.
    """
    if _keras_name(type(layer)) != "Bidirectional":
        network, parts = _one_direction(layer), [layer]
    else:
        _check_call(layer)
        if layer.merge_mode != "concat":
            raise ValueError(f"layer must have merge_mode='concat', got {layer.merge_mode!r}")
        parts = [layer.forward_layer, layer.backward_layer]
        network = _both_directions(*map(_one_direction, parts))
    with refusing(f"layer {layer.name!r} cannot be represented", TypeError, ValueError):
        checked_layers(network)
    _warn_of_what_is_left(layer, parts)
    return network


def _keras_name(thing: Any) -> str | None:
    """Its name if Keras defines it. A user's subclass or function could compute anything."""
    is_keras = (getattr(thing, "__module__", None) or "").startswith(_PACKAGES)
    return getattr(thing, "__name__", None) if is_keras else None


def _check_call(layer: Any) -> None:
    if "call" in vars(layer) and getattr(layer.call, "__func__", None) is not type(layer).call:
        raise ValueError(f"layer {layer.name!r} has its own call, which cannot be represented")


def _formula(network: Network) -> Any:
    return jax.tree.structure(dataclasses.replace(network, layers=(), reverse=False))


def _both_directions(forward: Network, backward: Network) -> Network:
    """In Keras each direction's stack reads only its own outputs, so zeros face the other's."""
    if forward.reverse or not backward.reverse or _formula(forward) != _formula(backward):
        raise ValueError(
            "layer must read forwards first, with one cell and formula in both directions"
        )
    if len(forward.layers) != len(backward.layers):
        raise ValueError("layer must have as many cells in one direction as in the other")

    def widened(weights: Weights, d: int) -> Weights:
        rows = len(weights.w_ih)
        w_ih = jnp.pad(weights.w_ih, ((d * rows, (1 - d) * rows), (0, 0)))
        return dataclasses.replace(weights, w_ih=w_ih)

    first, *later = (f + b for f, b in zip(forward.layers, backward.layers, strict=True))
    layers = (first, *((widened(f, 0), widened(b, 1)) for f, b in later))
    return dataclasses.replace(forward, layers=layers)


def _one_direction(layer: Any) -> Network:
    if _keras_name(type(layer)) not in _LAYERS:
        raise ValueError(
            f"layer must be Keras's own {', '.join(_LAYERS)} or Bidirectional, "
            f"got {class_name(layer)}"
        )
    _check_call(layer)
    if not layer.built:
        raise ValueError(f"layer {layer.name!r} has no weights yet: build it first")
    networks = [_from_cell(cell) for cell in _cells(layer.cell)]
    if len(set(map(_formula, networks))) != 1:
        raise ValueError(
            f"the cells of layer {layer.name!r} must share one class and formula, "
            f"got {networks}; import a layer for each"
        )
    return dataclasses.replace(
        networks[0],
        layers=tuple(network.layers[0] for network in networks),
        reverse=bool(layer.go_backwards),
        repeat_on_skip=not layer.zero_output_for_mask,
    )


def _cells(cell: Any) -> list[Any]:
    if _keras_name(type(cell)) != "StackedRNNCells":
        return [cell]
    _check_call(cell)
    return [inner for part in cell.cells for inner in _cells(part)]


def _from_cell(cell: Any) -> Network:
    network_class = _CELLS.get(_keras_name(type(cell)) or "")
    # TensorFlow 1's cells have the same names and other formulas, but no such attribute.
    if network_class is None or not hasattr(cell, "recurrent_dropout"):
        raise ValueError(
            f"layer's cell must be Keras's own {', '.join(_CELLS)} or a stack of them, "
            f"got {class_name(cell)}"
        )
    _check_call(cell)
    values = dict(zip(map(id, cell.weights), cell.get_weights(), strict=True))

    def weight(name: str) -> np.ndarray:
        if id(getattr(cell, name, None)) not in values:
            raise ValueError(f"{name} of cell {cell.name!r} is missing, or is not a plain weight")
        return np.array(values[id(getattr(cell, name))])

    arrays = [weight("kernel"), weight("recurrent_kernel")]
    options = {"activation": _activation(cell, "activation")}
    if cell.use_bias:
        arrays += list(np.atleast_2d(weight("bias")))
    elif cell.bias is not None:  # which Keras reads on some of its paths and not on others
        raise ValueError(f"cell {cell.name!r} has a bias, but use_bias=False")
    if network_class is not SimpleRNN:
        options["gate_activation"] = _activation(cell, "recurrent_activation")
    if network_class is GRU:
        options["reset_after"] = bool(cell.reset_after)
    if cell.use_bias and len(arrays) != 3 + options.get("reset_after", False):
        raise ValueError(f"the bias of cell {cell.name!r} must have two rows only with reset_after")
    if len(arrays[1]) != cell.units:
        raise ValueError(f"cell {cell.name!r} has units={cell.units}, unlike its recurrent_kernel")
    if network_class is GRU:
        z_r_n = (np.split(array, 3, axis=-1) for array in arrays)
        arrays = [np.concatenate([r, z, n], axis=-1) for z, r, n in z_r_n]
    return network_class(((Weights(*map(jnp.asarray, arrays)),),), **options)


def _activation(cell: Any, attribute: str) -> Any:
    function = getattr(cell, attribute)
    name = _keras_name(function)
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"layer's {attribute} {getattr(function, '__name__', function)} cannot be represented"
        )
    if name == "hard_sigmoid" and _is_from_keras_2(function):  # Keras 3 has JAX's slope of 1/6
        return Parametrised("hardsigmoid", (0.2, 0.5))
    if name == "gelu" and inspect.signature(function).parameters["approximate"].default:
        return "gelu"  # as in `keras.ops`, and unlike `keras.activations`
    return _ACTIVATIONS[name]


def _is_from_keras_2(function: Any) -> bool:
    """Its functions take only TensorFlow's tensors, so they cannot be tried."""
    path = function.__module__.split(".")
    return path[0] != "keras" or "legacy" in path or sys.modules["keras"].__version__[:2] == "2."


def _warn_of_what_is_left(layer: Any, parts: list[Any]) -> None:
    cells = [cell for part in parts for cell in _cells(part.cell)]
    if rate := max(cell.dropout for cell in cells):
        warn(
            f"layer's dropout={rate} acts only in training and is no part of a network. The call's "
            "dropout argument acts between layers; to train alike, drop from x before the call"
        )
    if rate := max(cell.recurrent_dropout for cell in cells):
        warn(
            "layer's recurrent_dropout acts only in training and is no part of a network: to train "
            f"alike, pass recurrent_dropout={rate} and a key to the call"
        )
    if any(part.stateful for part in parts):
        warn(
            "layer is stateful, but a network keeps no state: pass the layer's states as the "
            "call's state, and after that the state that each call returns"
        )
    read = {id(w) for cell in cells for w in (cell.kernel, cell.recurrent_kernel, cell.bias)}
    unread = [w.name for w in layer.weights if id(w) not in read and w.name != "rnn_state"]
    if unread:
        warn(f"layer's weights {unread} are not imported: Keras's own call never reads them")
