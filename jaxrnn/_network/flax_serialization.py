"""Converts networks to and from the nested dicts that `flax.serialization` stores.

Flax looks a class up in a table of its own, and not among JAX's pytrees. As for Flax's own
dataclasses, only the leaves are stored, and the options come from the target of a restore.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any

from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import GRU, LSTM, SimpleRNN


def register(serialization: ModuleType) -> None:
    """Enters the networks and `Weights` in the table of the module `flax.serialization`."""
    for kind in (GRU, LSTM, SimpleRNN, Weights):
        serialization.register_serialization_state(
            kind,
            functools.partial(_to_state_dict, serialization),
            functools.partial(_from_state_dict, serialization),
            override=True,
        )


def _stored_fields(value: Any) -> dict[str, Any]:
    """Returns the fields that are not static. Absent weights are among them, as None."""
    names = (field.name for field in dataclasses.fields(value) if not field.metadata.get("static"))
    return {name: getattr(value, name) for name in names}


def _to_state_dict(serialization: ModuleType, value: Any) -> dict[str, Any]:
    return serialization.to_state_dict(_stored_fields(value))


def _from_state_dict(serialization: ModuleType, target: Any, state: Any) -> Any:
    """Returns `target` with the leaves that a state dict holds."""
    if isinstance(state, type(target)):  # state dicts of earlier releases hold whole networks
        return state
    fields = _stored_fields(target)
    # Flax would pass over a surplus key, and so restore only a part of what was saved.
    found = sorted(state) if isinstance(state, dict) else type(state).__name__
    if found != sorted(fields):
        raise ValueError(
            f"the state of a {type(target).__name__} must have the keys {sorted(fields)}, "
            f"got {found} at path {serialization.current_path()}"
        )
    return dataclasses.replace(target, **serialization.from_state_dict(fields, state))
