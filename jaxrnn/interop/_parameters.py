"""The flat dict of parameters that the Flax and Haiku layers hold."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_array
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import Network, checked_layers
from jaxrnn.interop._checks import class_name, layers_of
from jaxrnn.interop._flat import Place, assemble, flatten, nested

_FIELDS = "|".join(field.name for field in dataclasses.fields(Weights))
_NAME = re.compile(rf"({_FIELDS})_l(0|[1-9]\d*)(_reverse)?")


def to_parameters(rnn: Network) -> dict[str, Any]:
    """The weights under the names that the Flax and Haiku layers use: `w_ih_l0` and so on.

    A layer has all biases or none, so absent ones become zeros where any is present. The dict
    holds no options: give the layer the network's own.

    Example:
        >>> parameters = jaxrnn.interop.to_parameters(lstm)
        >>> lstm = jaxrnn.interop.from_parameters(parameters)
    """
    layers, _ = layers_of("rnn", rnn)
    return jax.tree.map(jnp.array, {_name(place): a for place, a in flatten(layers).items()})


def from_parameters(parameters: Mapping[str, Any], **options: Any) -> Network:
    """A network with the weights of one of the Flax or Haiku layers. They may be traced.

    Args:
        parameters: One layer's own: `variables["params"]` in linen, `nnx.state(layer, nnx.Param)`
            in NNX, or `params[name]` in Haiku. The cell follows from the shapes.
        **options: For the network's class. Parameters hold none, so repeat the layer's.

    Raises:
        ValueError: A parameter is unknown, missing or misshapen.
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
        place = Place(int(match[2]), int(bool(match[3])), match[1])
        is_absent = value is None and (place.layer, place.field) == (0, "w_ih")
        arrays[place] = None if is_absent else jnp.array(as_float_array(key, _unboxed(value)))
    network_class, layers = assemble("parameters", arrays, _name)
    network = network_class(layers, **options)
    checked_layers(network)
    return network


def _name(place: Place) -> str:
    return place.field + place.suffix


def _unboxed(value: Any) -> Any:
    """`nnx.Param` and linen's `Partitioned` are pytrees around one array."""
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, list | tuple | Mapping))
    return leaves[0] if len(leaves) == 1 else value
