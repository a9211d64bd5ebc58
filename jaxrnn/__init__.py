"""Fast LSTM, GRU and SimpleRNN for JAX, with every transform intact."""

from jaxrnn import activations, cells, interop
from jaxrnn._choice.settings import default_implementation
from jaxrnn._core.errors import UnsupportedError
from jaxrnn._core.optional import when_imported as _when_imported
from jaxrnn._core.weights import Weights
from jaxrnn._fuse.associative import associative_scan
from jaxrnn._fuse.explanation import explain
from jaxrnn._fuse.fusion import fuse, fusing, scan
from jaxrnn._network.export import export
from jaxrnn._network.flax_serialization import register as _register_with_flax
from jaxrnn._network.networks import GRU, LSTM, SimpleRNN

__version__ = "0.2.0"
__all__ = [
    "GRU",
    "LSTM",
    "SimpleRNN",
    "UnsupportedError",
    "Weights",
    "activations",
    "associative_scan",
    "cells",
    "default_implementation",
    "explain",
    "export",
    "fuse",
    "fusing",
    "interop",
    "scan",
]

# Pickles name a class by its module, so they must not see the private ones.
for _public in (GRU, LSTM, SimpleRNN, UnsupportedError, Weights):
    _public.__module__ = __name__

_when_imported("flax.serialization", _register_with_flax)
