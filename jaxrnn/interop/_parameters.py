"""Converts networks to and from the flat dict of parameters that our framework layers hold."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_array
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import (
    GRU,
    LSTM,
    Network,
    SimpleRNN,
    as_activation,
    checked_layers,
)
from jaxrnn.interop._checks import check_ignore, class_name, layers_of
from jaxrnn.interop._flat import WeightSlot, assemble, flatten, nested

_FIELDS = "|".join(field.name for field in dataclasses.fields(Weights))
_NAME = re.compile(rf"({_FIELDS})_l(0|[1-9]\d*)(_reverse)?")
_DEFAULTS = {
    field.name: field.default
    for network_class in (LSTM, GRU, SimpleRNN)
    for field in dataclasses.fields(network_class)
    if field.metadata.get("static")
}


def to_parameters(rnn: Network, *, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """Returns the weights under the names that the Flax and Haiku layers use, such as `w_ih_l0`.

    A layer has all biases or none, so absent ones become zeros where any is present.

    Args:
        rnn: A network.
        ignore: The names of the options that you give to the layer yourself, such as
            `["reset_after"]`. The dict holds no options.

    Raises:
        ValueError: The network has an option other than the default, which `ignore` does not name.

    Example:
        >>> parameters = jaxrnn.interop.to_parameters(lstm)
        >>> lstm = jaxrnn.interop.from_parameters(parameters)
    """
    layers, _ = layers_of("rnn", rnn)
    ignored, changed = check_ignore(ignore, _DEFAULTS), _changed_options(rnn)
    if changed.keys() - ignored:
        options = ", ".join(f"{name}={value!r}" for name, value in changed.items())
        raise ValueError(
            f"rnn has {options}, but parameters hold no options: give the same to the layer, "
            f"and pass ignore={list(changed)}"
        )
    return jax.tree.map(jnp.array, {_name(slot): a for slot, a in flatten(layers).items()})


def from_parameters(parameters: Mapping[str, Any], **options: Any) -> Network:
    """Returns a network with the weights of one of the Flax or Haiku layers. They may be traced.

    Args:
        parameters: One layer's own: `variables["params"]` in linen, `nnx.state(layer, nnx.Param)`
            in NNX, or `params[name]` in Haiku. The cell follows from the shapes.
        **options: For the network's class. Parameters hold none, so repeat the layer's. Those of
            a `SimpleRNN` always need `activation`.

    Raises:
        ValueError: A parameter is unknown, missing or misshapen, or `activation` is needed.
    """
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must be a mapping, got {class_name(parameters)}")
    unknown = [key for key in parameters if not _NAME.fullmatch(str(key))]
    if unknown or not parameters:
        inner = [path for path, part in nested(parameters, "parameters") if "w_hh_l0" in part]
        hint = f"; try {' or '.join(inner)}" if inner else ""
        raise ValueError(f"parameters must have only names such as w_ih_l0, got {unknown}{hint}")
    arrays = {}
    for key, value in parameters.items():
        match = _NAME.fullmatch(key)
        assert match is not None
        slot = WeightSlot(int(match[2]), int(bool(match[3])), match[1])
        is_absent = value is None and (slot.layer, slot.field) == (0, "w_ih")
        arrays[slot] = None if is_absent else jnp.array(as_float_array(key, _unboxed(value)))
    network_class, layers = assemble("parameters", arrays, _name)
    if network_class is SimpleRNN and "activation" not in options:
        raise ValueError(
            "parameters have one gate, and do not tell its activation: pass the layer's, "
            "such as activation='tanh' or 'relu'"
        )
    network = network_class(layers, **options)
    checked_layers(network)
    return network


def _changed_options(rnn: Network) -> dict[str, Any]:
    """Returns the options that differ from their defaults. `jnp.tanh` is the same as "tanh"."""

    def differs(name: str, value: Any) -> bool:
        if name.endswith("activation"):
            return as_activation(name, value) is not as_activation(name, _DEFAULTS[name])
        return value != _DEFAULTS[name]

    options = {name: getattr(rnn, name) for name in _DEFAULTS if hasattr(rnn, name)}
    return {name: value for name, value in options.items() if differs(name, value)}


def _name(slot: WeightSlot) -> str:
    return slot.field + slot.suffix


def _unboxed(value: Any) -> Any:
    """Returns the array inside a box, such as `nnx.Param` or linen's `Partitioned`."""
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, list | tuple | Mapping))
    return leaves[0] if len(leaves) == 1 else value
