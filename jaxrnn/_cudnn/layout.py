"""cuDNN's single weight vector.

For each layer, then direction: the input matrix, the recurrent matrix and any projection, each
transposed. After all matrices come the biases in the same order, input then recurrent.
"""

import itertools

from jaxrnn._formula import Formula
from jaxrnn._vendor import Layout
from jaxrnn._weights import Layers, Sizes

LAYOUT = Layout(within_layer=itertools.product)
pack, unpack, count = LAYOUT.pack, LAYOUT.unpack, LAYOUT.count


def lacking(formula: Formula, layers: Layers, sizes: Sizes) -> list[str]:
    """The names of the network's options and weights that cuDNN does not have."""
    departures = formula.departures(layers)
    names = [name for name in departures if name != "w_proj"]
    if "w_proj" in departures and sizes.output >= sizes.hidden:
        names.append(f"w_proj with P = {sizes.output}, which must be below H = {sizes.hidden}")
    return names
