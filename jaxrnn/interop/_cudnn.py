"""Converts networks to and from cuDNN's single weight vector, without a GPU or the library."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrnn._backends.cudnn import Cudnn
from jaxrnn._core.arrays import as_float_array, check_shape, concrete, promoted_type
from jaxrnn._core.weights import Layers, Sizes, Weights, present, variants
from jaxrnn._network.networks import Network, cell_of
from jaxrnn.interop._checks import layers_of

Like = TypeVar("Like", bound=Network)


def to_cudnn(rnn: Network) -> jax.Array:
    """Returns the weights as cuDNN's single vector, which `jax.experimental.rnn` also uses.

    The vector has the weights' promoted type and both biases; absent ones become zeros. It does
    not name its cell, so run a ReLU network's vector in cuDNN's ReLU mode.

    Raises:
        ValueError: The network has an option or a weight that cuDNN lacks.
    """
    layers, _ = _check("rnn", rnn)
    if rnn.reverse:
        raise ValueError(
            "cuDNN has no equivalent of rnn's reverse, as it reads one direction only forwards: "
            "convert dataclasses.replace(rnn, reverse=False), and flip x and y in time"
        )
    dtype = promoted_type(leaf.dtype for leaf in jax.tree.leaves(layers))
    return Cudnn.layout.pack(layers, cell_of(rnn).gates, dtype)


def from_cudnn(flat: Any, like: Like) -> Like:
    """Returns a network with the class, options and shapes of `like`, and the weights of `flat`.

    The weights keep the type of `flat`.

    Args:
        flat: cuDNN's weight vector, with both biases.
        like: A network of the same shape. A bias that it lacks must be zero in `flat`, and stays
            absent. A traced `flat` cannot be checked for that, so the network keeps its biases.

    Example:
        >>> like = jaxrnn.LSTM.init(jax.random.key(0), input_size=12, hidden_size=64)
        >>> lstm = jaxrnn.interop.from_cudnn(jaxrnn.interop.to_cudnn(like), like)
    """
    layers, sizes = _check("like", like)
    gates = cell_of(like).gates
    flat = as_float_array("flat", flat)
    check_shape(
        "flat", flat, (Cudnn.layout.count(sizes, gates),), "[weights of like, with both biases]"
    )

    def as_in_like(new: Weights, old: Weights) -> Weights:
        """Returns `new` without the biases that `old` lacks, which must be zero."""
        kept = present(new)
        for name in sorted(kept.keys() - present(old).keys()):
            if (values := concrete(kept[name])) is None:
                continue
            if values.any():
                raise ValueError(f"like has no {name}, so flat's must be zero, but it is not")
            del kept[name]
        return Weights(**kept)

    pairs = zip(Cudnn.layout.unpack(jnp.array(flat), sizes, gates), layers, strict=True)
    return dataclasses.replace(like, layers=tuple(tuple(map(as_in_like, *pair)) for pair in pairs))


def _check(name: str, network: Any) -> tuple[Layers, Sizes]:
    """Returns a network's layers and sizes. Raises if it has something that cuDNN lacks."""
    layers, sizes = layers_of(name, network)
    cell = cell_of(network)
    lacking = Cudnn().lacking(cell, variants(cell, layers), sizes)
    if layers[0][0].w_ih is None:
        lacking.append("w_ih=None")
    if lacking:
        raise ValueError(f"cuDNN has no equivalent of {name}'s {', '.join(lacking)}")
    return layers, sizes
