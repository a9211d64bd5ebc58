"""Converts between layers and flat dicts of arrays, with names such as `weight_hh_l1_reverse`.

PyTorch's state dicts and the parameters of our Flax and Haiku layers are both of that form. They
differ in their names, so here an array is known by its layer, direction and field.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrnn._core.weights import Layers, Weights, present
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, checked_layers
from jaxrnn.interop._checks import refusing

# A network's class follows from its number of gates.
_CLASSES: dict[int, type[Network]] = {4: LSTM, 3: GRU, 1: SimpleRNN}
# Whichever of a group's weights one layer has, these formats hold them all in every layer.
_TOGETHER = (("b_ih", "b_hh"), ("w_proj",), ("peepholes",))
_MATRICES = ("w_ih", "w_hh", "w_proj", "peepholes")


class WeightSlot(NamedTuple):
    """Says where an array belongs in a network. `field` names a field of `Weights`."""

    layer: int
    direction: int
    field: str

    @property
    def suffix(self) -> str:
        return f"_l{self.layer}{'_reverse' * self.direction}"


def flatten(layers: Layers) -> dict[WeightSlot, Any]:
    """Returns every weight, with zeros for the biases and peepholes that only some layers have."""
    fields = _fields(name for layer in layers for weights in layer for name in present(weights))
    arrays = {}
    for n, layer in enumerate(layers):
        for d, weights in enumerate(layer):
            columns = weights.w_hh.shape[1]
            for field in fields:
                array = getattr(weights, field)
                if array is None and field != "w_ih":
                    shape = (3, columns // 4) if field == "peepholes" else (columns,)
                    array = np.zeros(shape, weights.w_hh.dtype)
                arrays[WeightSlot(n, d, field)] = array
    return arrays


def assemble(
    argument: str,
    arrays: Mapping[WeightSlot, Any],
    name_of: Callable[[WeightSlot], str],
    optional: tuple[str, ...] = (),
) -> tuple[type[Network], Layers]:
    """Returns the class of network that the shapes imply, and its checked layers.

    Only the `optional` fields may be absent from some layers. Errors call the source `argument`,
    and each array what `name_of` gives.
    """
    fields = _fields(slot.field for slot in arrays)

    def weights(n: int, d: int) -> Weights:
        slots = [WeightSlot(n, d, field) for field in fields]
        for slot in slots:
            if slot not in arrays and slot.field not in optional:
                advice = "; if that bias is switched off, add zeros" * slot.field.startswith("b_")
                raise ValueError(f"{argument} lacks {name_of(slot)}{advice}")
            array, rank = arrays.get(slot), 2 if slot.field in _MATRICES else 1
            if array is not None and array.ndim != rank:
                raise ValueError(f"{name_of(slot)} must have {rank} axes, got {array.ndim}")
        return Weights(**{slot.field: arrays.get(slot) for slot in slots})

    count = 1 + max(slot.layer for slot in arrays)
    directions = 1 + max(slot.direction for slot in arrays)
    layers = tuple(tuple(weights(n, d) for d in range(directions)) for n in range(count))
    first = layers[0][0]
    hidden, sums = len(first.w_hh if first.w_proj is None else first.w_proj), first.w_hh.shape[1]
    if not hidden or sums % hidden or sums // hidden not in _CLASSES:
        raise ValueError(
            f"{name_of(WeightSlot(0, 0, 'w_hh'))} must hold 4, 3 or 1 gates of H = {hidden} units, "
            f"got {sums} in all"
        )
    network_class = _CLASSES[sums // hidden]
    with refusing(f"the shapes in {argument} do not fit together", ValueError):
        checked_layers(network_class(layers))
    return network_class, layers


def nested(source: Mapping[Any, Any], path: str) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Yields the mappings within a mapping, each with the expression that reaches it."""
    for key, value in source.items():
        if isinstance(value, Mapping):
            yield f"{path}[{key!r}]", value
            yield from nested(value, f"{path}[{key!r}]")


def _fields(held: Iterable[str]) -> list[str]:
    """Returns the fields that every layer must have, given those that some layer has."""
    held = set(held)
    return ["w_ih", "w_hh", *(f for group in _TOGETHER if held.intersection(group) for f in group)]
