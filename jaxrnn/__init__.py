"""Fast LSTM, GRU and SimpleRNN for JAX, with every transform intact."""

from jaxrnn import cells, interop
from jaxrnn._errors import UnsupportedError
from jaxrnn._networks import GRU, LSTM, SimpleRNN
from jaxrnn._weights import Weights

__version__ = "0.1.0"
__all__ = ["GRU", "LSTM", "SimpleRNN", "UnsupportedError", "Weights", "cells", "interop"]
