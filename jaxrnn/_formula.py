"""What a network computes, apart from its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax

from jaxrnn._weights import Layers

Activation: TypeAlias = Callable[[jax.Array], jax.Array]
Kind: TypeAlias = Literal["lstm", "gru", "simple"]
GATES: dict[Kind, int] = {"lstm": 4, "gru": 3, "simple": 1}


def resolve_activation(name: str, activation: Any) -> Activation:
    function = getattr(jax.nn, activation, None) if isinstance(activation, str) else activation
    if not callable(function):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"{name} must be a name in jax.nn or a function, got {activation!r}")
    return function


@dataclasses.dataclass(frozen=True)
class Formula:
    """A network's kind and options, with activations resolved to functions."""

    kind: Kind
    reverse: bool
    activation: Activation
    gate_clip: float | None
    gate_activation: Activation
    reset_after: bool
    # Only ONNX's LSTM operator has these.
    state_activation: Activation | None = None  # for `c`, in place of `activation`
    input_forget: bool = False  # f = 1 - i

    @property
    def cell(self) -> str:
        """The standard cell nearest to this formula: lstm, gru, tanh or relu."""
        if self.kind != "simple":
            return self.kind
        return "relu" if self.activation is jax.nn.relu else "tanh"

    def departures(self, layers: Layers) -> list[str]:
        """The names of the options and weights that set this network apart from `cell`."""
        every = [weights for layer in layers for weights in layer]
        differs = {
            "activation": self.cell != "relu" and self.activation is not jax.nn.tanh,
            "gate_activation": self.gate_activation is not jax.nn.sigmoid,
            "gate_clip": self.gate_clip is not None,
            "reset_after=False": not self.reset_after,
            "state_activation": self.state_activation is not None,
            "input_forget": self.input_forget,
            "w_proj": any(weights.w_proj is not None for weights in every),
            "peepholes": any(weights.peepholes is not None for weights in every),
        }
        return [name for name, does in differs.items() if does]
