"""Converts PyTorch's and Paddle's modules and state dicts, without importing either library."""

import os
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.weights import variants
from jaxrnn._network.networks import Network, SimpleRNN, cell_of, checked_layers
from jaxrnn.interop._checks import class_name, layers_of
from jaxrnn.interop._flat import flatten
from jaxrnn.interop._torch_module import ModuleContents, read_module
from jaxrnn.interop._torch_names import NAMES, read, select


def from_torch(source: Any, *, prefix: str = "", **options: Any) -> Network:
    """Returns a network with a copy of the weights of a PyTorch or Paddle RNN or cell.

    The cell follows from the shapes. A module's nonlinearity is kept, also when it is scripted,
    traced or exported. A mapping cannot tell tanh from ReLU, so one with a single gate needs
    `activation`. `batch_first` and `dropout` are arguments of the call here, not part of the
    network.

    Args:
        source: A module, an `ExportedProgram`, or a mapping from parameter names such as
            `weight_ih_l0` to arrays. `vars(cell)` of an Equinox cell is such a mapping.
        prefix: What precedes those names, such as `"encoder.lstm."`.
        **options: For the network's class.

    Raises:
        ValueError: A tensor under the prefix is unknown, missing, misshapen, pruned or
            reparametrised; the module is quantised or frozen, or has a `forward` of its own or a
            forward hook; or `activation` is needed.

    Example:
        >>> parameters = jaxrnn.interop.to_torch(lstm)
        >>> lstm = jaxrnn.interop.from_torch(parameters)
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if prefix and not prefix.endswith((".", "_", "/")):
        prefix += "."
    if isinstance(source, Mapping):
        contents = ModuleContents(select(source, prefix))
    elif hasattr(source, "state_dict"):
        contents = read_module(source, prefix)
    elif isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source must be a module or a mapping, got the path {os.fspath(source)!r}. Load the "
            "file first: with torch.load(path, map_location='cpu') for a state dict, "
            "torch.jit.load for TorchScript, torch.export.load for .pt2, "
            "safetensors.numpy.load_file for .safetensors, numpy.load for .npz, "
            "or paddle.load for .pdparams"
        )
    else:
        raise TypeError(f"source must be a module or a mapping, got {class_name(source)}")

    network_class, layers = read(contents.tensors, prefix, contents.optional)
    if network_class is SimpleRNN and "activation" not in options:
        if contents.activation is None:
            raise ValueError(
                f"source, a {class_name(source)}, does not tell whether its nonlinearity is tanh "
                "or ReLU: pass activation='tanh' or 'relu'"
            )
        options["activation"] = contents.activation
    network = network_class(layers, **{"reverse": contents.reverse, **options})
    checked_layers(network)
    return network


def to_torch(rnn: Network) -> dict[str, np.ndarray]:
    """Returns the weights as NumPy arrays under the names of `torch.nn.LSTM`, `GRU` or `RNN`.

    PyTorch has all biases or none, so absent ones become zeros where any is present. bfloat16
    is widened to float32, which loses nothing, since neither `torch.from_numpy` nor an `.npz` file
    can take it. Build a ReLU network's module with `nonlinearity="relu"`. A module skips no steps,
    so `repeat_on_skip` has no bearing on it.

    Raises:
        ValueError: The network has an option or a weight that PyTorch lacks.
    """
    layers, _ = layers_of("rnn", rnn)
    cell = cell_of(rnn)
    lacking = [] if cell.name in ("lstm", "gru", "tanh", "relu") else [f"{cell.name} cell"]
    lacking += [name for name in variants(cell, layers) if name != "w_proj"]
    if rnn.reverse:
        lacking.append("reverse")
    if any(weights.w_ih is None for weights in layers[0]):
        lacking.append("w_ih=None")
    if lacking:
        raise ValueError(f"PyTorch has no equivalent of this network's {', '.join(lacking)}")
    return {
        NAMES[slot.field] + slot.suffix: _as_pytorch_stores_it(array)
        for slot, array in flatten(layers).items()
    }


def _as_pytorch_stores_it(array: Any) -> np.ndarray:
    """Returns a transposed copy, in one of NumPy's own types."""
    dtype = np.float32 if array.dtype == jnp.bfloat16 else array.dtype
    return np.asarray(array).T.astype(dtype, order="C")
