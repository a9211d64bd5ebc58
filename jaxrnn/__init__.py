"""Fast LSTM, GRU and SimpleRNN for JAX, with every transform intact."""

from jaxrnn import activations, cells, interop
from jaxrnn._errors import UnsupportedError
from jaxrnn._export import export
from jaxrnn._networks import GRU, LSTM, SimpleRNN
from jaxrnn._weights import Weights

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "SimpleRNN",
    "UnsupportedError",
    "Weights",
    "activations",
    "cells",
    "export",
    "interop",
]

# Pickles name a class by its module, so they must not see the private ones.
for _public in (GRU, LSTM, SimpleRNN, UnsupportedError, Weights):
    _public.__module__ = __name__
