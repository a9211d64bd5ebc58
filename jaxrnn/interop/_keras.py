"""Imports Keras's recurrent layers, without importing Keras itself."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.stack import RepeatOnSkip
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, checked_layers
from jaxrnn.interop._activations import Parametrised
from jaxrnn.interop._checks import check_ignore, class_name, refusing, warn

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


def from_keras(layer: Any, *, ignore: Iterable[str] = ()) -> Network:
    """Returns a network with a copy of the weights of a built layer of Keras 2 or 3.

    The layer is an `LSTM`, a `GRU`, a `SimpleRNN`, an `RNN` around one of their cells or a stack
    of them, or a concatenating `Bidirectional` around any of these. The network's
    `repeat_on_skip` makes a masked step output what it does in the layer. Dropout rates are no part
    of a network, and cause a warning.

    Args:
        layer: The layer.
        ignore: What a network does not carry, and you take on. With `"initial_state"`, you pass
            a stateful layer's state to the call. With `"go_backwards"`, you flip a backward
            layer's `y` in time.

    Raises:
        ValueError: The layer cannot be represented, or has something that `ignore` must name. The
            message says what stands in the way.
    """
    ignored = check_ignore(ignore, ("go_backwards", "initial_state"))
    if isinstance(layer, str | os.PathLike):
        raise ValueError(
            f"layer must be a Keras layer, got the path {os.fspath(layer)!r}. Load the file first, "
            "and pass keras.models.load_model(path).get_layer(name); for a file of weights alone, "
            "build the model and call its load_weights(path)"
        )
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
    _check_what_is_left(layer, parts, ignored)
    _warn_of_dropout(parts)
    return network


def _keras_name(thing: Any) -> str | None:
    """Returns the name of a class or function if Keras defines it, and otherwise None.

    A user's subclass or function could compute anything, whatever its name.
    """
    is_keras = (getattr(thing, "__module__", None) or "").startswith(_PACKAGES)
    return getattr(thing, "__name__", None) if is_keras else None


def _check_call(layer: Any) -> None:
    """Raises if the `call` method of this one layer or cell has been replaced."""
    if "call" in vars(layer) and getattr(layer.call, "__func__", None) is not type(layer).call:
        raise ValueError(f"layer {layer.name!r} has its own call, which cannot be represented")


def _formula(network: Network) -> Any:
    """Returns a value that compares networks by class and by every option but `reverse`."""
    return jax.tree.structure(dataclasses.replace(network, layers=(), reverse=False))


def _both_directions(forward: Network, backward: Network) -> Network:
    """Returns the bidirectional network that joins a forward and a backward one.

    In Keras each direction's stack reads only its own outputs, whereas our later layers read both
    directions'. So their `w_ih` gets rows of zeros for the other direction.
    """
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
    """Returns the network for a layer that reads in one direction, with a layer for each cell."""
    if _keras_name(type(layer)) not in _LAYERS:
        advice = "; pass model.get_layer(name)" if hasattr(layer, "get_layer") else ""
        raise ValueError(
            f"layer must be Keras's own {', '.join(_LAYERS)} or Bidirectional, "
            f"got {class_name(layer)}{advice}"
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
        repeat_on_skip=_repeat_on_skip(layer),
    )


def _repeat_on_skip(layer: Any) -> RepeatOnSkip:
    """Returns what a masked step outputs, which each of Keras's back ends decides in its own loop.

    The loops for JAX and NumPy repeat the carried `h`, and overlook `zero_output_for_mask` when
    unrolled. Every other loop, and every unrolled one, repeats an output that starts as zeros.
    """
    backend = "tensorflow" if _is_from_keras_2(layer) else sys.modules["keras"].backend.backend()
    is_like_jax = backend in ("jax", "numpy")
    if is_like_jax and layer.unroll:
        return "after_first"
    if layer.zero_output_for_mask and layer.unroll and layer.go_backwards:
        # That loop clears its reversed outputs by a mask that it has not reversed.
        raise ValueError(
            f"layer {layer.name!r} reads backwards with unroll=True and zero_output_for_mask, so "
            f"Keras on {backend} zeroes the wrong steps under a mask. Set its unroll to False, "
            "which changes nothing else, and import it again"
        )
    if layer.zero_output_for_mask:
        return False
    return True if is_like_jax else "after_first"


def _cells(cell: Any) -> list[Any]:
    """Returns the cells in a `StackedRNNCells`, at any depth, or any other cell by itself."""
    if _keras_name(type(cell)) != "StackedRNNCells":
        return [cell]
    _check_call(cell)
    return [inner for part in cell.cells for inner in _cells(part)]


def _from_cell(cell: Any) -> Network:
    """Returns a network of one layer with a cell's weights, in our order of the gates."""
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
    """Returns our equivalent of the activation in one of a cell's attributes."""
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


def _is_from_keras_2(thing: Any) -> bool:
    """Returns whether a layer or a function comes from Keras 2, judging by its module.

    Those take only TensorFlow's tensors, so they cannot be called to see what they compute.
    """
    path = thing.__module__.split(".")
    return path[0] != "keras" or "legacy" in path or sys.modules["keras"].__version__[:2] == "2."


def _check_what_is_left(layer: Any, parts: list[Any], ignored: set[str]) -> None:
    """Refuses what a network does not carry, unless the caller has taken it on."""
    if parts[0].go_backwards and "go_backwards" not in ignored:
        raise ValueError(
            f"layer {layer.name!r} has go_backwards=True, so its outputs are reversed in time, "
            "while a network's stay aligned with the input: pass ignore=['go_backwards'], and "
            "take y[:, ::-1] for Keras's order, or y[:, 0] for its last output"
        )
    states = _variables([part.states for part in parts if part.stateful])
    if "initial_state" not in ignored and any(state.numpy().any() for state in states):
        raise ValueError(
            f"layer {layer.name!r} is stateful and its state is not zero, but a network keeps no "
            "state: pass ignore=['initial_state'], and give the layer's states to the call as state"
        )
    cells = [cell for part in parts for cell in _cells(part.cell)]
    read = _variables([[cell.kernel, cell.recurrent_kernel, cell.bias] for cell in cells])
    known = set(map(id, read + states))
    if unknown := [weight.name for weight in layer.weights if id(weight) not in known]:
        raise ValueError(
            f"layer {layer.name!r} has weights that no standard layer has: {unknown}. If they play "
            "no part in the recurrence, copy the others to a new layer, and import that"
        )


def _variables(nested: Any) -> list[Any]:
    """Flattens nested lists, and leaves out None. JAX does not know Keras's own list classes."""
    if isinstance(nested, list | tuple):
        return [variable for part in nested for variable in _variables(part)]
    return [] if nested is None else [nested]


def _warn_of_dropout(parts: list[Any]) -> None:
    """Warns of each dropout rate in these layers, since a network does not carry it."""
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
