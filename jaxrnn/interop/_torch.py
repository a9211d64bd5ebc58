"""PyTorch's and Paddle's parameter names. Neither library is imported."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import as_float_array
from jaxrnn._core.weights import Weights, present, variants
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, cell_of, checked_layers

_FIELDS = {
    "weight_ih": "w_ih",
    "weight_hh": "w_hh",
    "bias_ih": "b_ih",
    "bias_hh": "b_hh",
    "weight_hr": "w_proj",
}
_PADDLE_PROJECTION = "weight_ho"  # unlike every other matrix, already [H, P]
# A cell's parameters have no layer number.
_PARAMETER = re.compile(rf"({'|'.join(_FIELDS)}|{_PADDLE_PROJECTION})(?:_l(\d+)(_reverse)?)?")
_CLASSES: dict[int, type[Network]] = {4: LSTM, 3: GRU, 1: SimpleRNN}


def from_torch(source: Any, *, prefix: str = "", **options: Any) -> Network:
    """A network with a copy of the weights of a PyTorch or Paddle RNN or cell.

    The cell follows from the shapes. A module's `nonlinearity` is kept; a mapping cannot tell
    tanh from ReLU, so pass `activation="relu"` with one. `batch_first` and `dropout` are arguments
    of the call here, not part of the network.

    Args:
        source: A module, or a mapping from parameter names such as `weight_ih_l0` to arrays.
        prefix: What precedes those names, such as `"encoder.lstm."`.
        **options: For the network's class.

    Raises:
        ValueError: A parameter is missing, misshapen, pruned or reparametrised.

    Example:
        >>> parameters = jaxrnn.interop.to_torch(lstm)
        >>> lstm = jaxrnn.interop.from_torch(parameters)
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if prefix and not prefix.endswith((".", "_", "/")):
        prefix += "."
    module = None
    if not isinstance(source, Mapping):
        if not hasattr(source, "state_dict"):
            raise TypeError(f"source must be a module or a mapping, got {type(source).__name__}")
        module = source
        for attribute in filter(None, prefix.split(".")):
            module = getattr(module, attribute, None)
        source = source.state_dict()

    layers = _read_layers(source, prefix)
    columns = layers[0][0].w_hh.shape[-1]
    hidden = (layers[0][0].w_hh if layers[0][0].w_proj is None else layers[0][0].w_proj).shape[0]
    if not hidden or columns % hidden or columns // hidden not in _CLASSES:
        raise ValueError(
            f"source's weight_hh must have 4, 3 or 1 times H = {hidden} rows, got {columns}"
        )
    network_class = _CLASSES[columns // hidden]
    if network_class is SimpleRNN:
        options = _activation_of(module) | options
    network = network_class(layers, **options)
    checked_layers(network)
    return network


def to_torch(rnn: Network) -> dict[str, np.ndarray]:
    """The weights as NumPy arrays under the names of `torch.nn.LSTM`, `GRU` or `RNN`.

    PyTorch has all biases or none, so absent ones become zeros where any is present. Build a ReLU
    network's module with `nonlinearity="relu"`.

    Raises:
        ValueError: The network has an option or a weight that PyTorch lacks.
    """
    if not isinstance(rnn, Network):
        raise TypeError(f"rnn must be an LSTM, GRU or SimpleRNN, got {type(rnn).__name__}")
    layers, _ = checked_layers(rnn)
    lacking = [name for name in variants(cell_of(rnn), layers) if name != "w_proj"]
    if lacking := lacking + [n for n in ("reverse", "repeat_on_skip") if getattr(rnn, n)]:
        raise ValueError(f"PyTorch has no equivalent of this network's {', '.join(lacking)}")
    any_bias = any({"b_ih", "b_hh"} & present(w).keys() for layer in layers for w in layer)
    arrays = {}
    for n, layer in enumerate(layers):
        for weights, tail in zip(layer, ("", "_reverse"), strict=False):
            zeros = np.zeros(weights.w_ih.shape[1], weights.w_ih.dtype)
            leaves = ({"b_ih": zeros, "b_hh": zeros} if any_bias else {}) | present(weights)
            for name, field in _FIELDS.items():
                if field in leaves:
                    arrays[f"{name}_l{n}{tail}"] = np.asarray(leaves[field]).T.copy()
    return arrays


def _activation_of(module: Any) -> dict[str, str]:
    for attribute in ("nonlinearity", "activation"):  # PyTorch's name, and Paddle's
        if isinstance(name := getattr(module, attribute, None), str):
            return {"activation": name}
    return {}


def _read_layers(source: Mapping[Any, Any], prefix: str) -> tuple[tuple[Weights, ...], ...]:
    found: dict[tuple[int, int], dict[str, Any]] = {}
    for key, value in source.items():
        if not (isinstance(key, str) and key.startswith(prefix)):
            continue
        name = key.removeprefix(prefix)
        if match := _PARAMETER.fullmatch(name):
            leaves = found.setdefault((int(match[2] or 0), int(bool(match[3]))), {})
            array = _transposed_copy(key, value, 1 if "bias" in name else 2)
            if match[1] == _PADDLE_PROJECTION:
                leaves["w_proj"] = array.T
            else:
                leaves[_FIELDS[match[1]]] = array
        elif _PARAMETER.match(name.removeprefix("parametrizations.")):
            # Pruning and weight norm rename a parameter; dropping it would change the network.
            raise ValueError(f"source's {key!r} is not a plain parameter; make it one first")
    if not found:
        prefixes = sorted(
            {str(k).partition("weight_ih")[0] for k in source if "weight_ih" in str(k)}
        )
        hint = f"; try prefix={' or '.join(map(repr, prefixes))}" if prefixes else ""
        raise ValueError(f"source has no parameter named {prefix}weight_ih_l0{hint}")

    def weights(layer: int, direction: int) -> Weights:
        leaves = found.get((layer, direction), {})
        for name in ("weight_ih", "weight_hh"):
            if _FIELDS[name] not in leaves:
                raise ValueError(f"source lacks {prefix}{name}_l{layer}{'_reverse' * direction}")
        return Weights(**leaves)

    count, directions = (max(indices) + 1 for indices in zip(*found, strict=True))
    return tuple(tuple(weights(n, d) for d in range(directions)) for n in range(count))


def _transposed_copy(name: str, value: Any, rank: int) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype).endswith("bfloat16"):  # which NumPy cannot receive
            wide = value.float() if hasattr(value, "float") else value.astype("float32")
            value = wide.numpy().astype(jnp.bfloat16)
        else:
            value = value.numpy()
    array = as_float_array(name, value)
    if array.ndim != rank:
        raise ValueError(f"{name} must have {rank} axes, got shape {array.shape}")
    return jnp.asarray(array.T.copy())
