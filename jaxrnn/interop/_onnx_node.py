"""Reads and runs single nodes of ONNX's LSTM, GRU and RNN operators."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arguments import check_arguments
from jaxrnn._core.arrays import as_array, as_float_array, check_shape
from jaxrnn._core.optional import needs_extra
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, as_activation, cell_of, run
from jaxrnn.interop._activations import Parametrised
from jaxrnn.interop._checks import class_name

DOMAINS = ("", "ai.onnx")
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# For each operator: our class, the position of each of our gates among ONNX's, the default
# activations, and the attribute that only this operator has.
OPERATORS: dict[str, tuple[type[Network], list[int], list[str], str | None]] = {
    "LSTM": (LSTM, [0, 2, 3, 1], ["sigmoid", "tanh", "tanh"], "input_forget"),
    "GRU": (GRU, [1, 0, 2], ["sigmoid", "tanh"], "linear_before_reset"),
    "RNN": (SimpleRNN, [0], ["tanh"], None),
}
_ATTRIBUTES = {
    "activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size",
    "layout", "output_sequence",
}  # fmt: skip
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_PLAIN = {
    "relu": "relu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
    "softsign": "soft_sign",
    "softplus": "softplus",
}
# The defaults of alpha and beta, for as many of them as the function takes. None marks one that the
# node must give.
_DEFAULTS = {
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (None, None),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


@dataclasses.dataclass(frozen=True)
class Direction:
    """One direction of a node: a network, and the settings that a network has no option for."""

    network: Network
    state_activation: Any = None  # the activation of an LSTM's `c`, if not the candidate's
    input_forget: bool = False


def is_standard(node: Any) -> bool:
    """Returns whether the node is ONNX's own LSTM, GRU or RNN."""
    return node.op_type in OPERATORS and node.domain in DOMAINS


def describe(node: Any) -> str:
    return f"{node.op_type} node {node.name!r}" if node.name else f"{node.op_type} node"


def read_attributes(node: Any) -> dict[str, Any]:
    """Returns the node's attributes, with text in lower case. Raises if one is unknown."""
    with needs_extra("onnx"):
        from onnx.helper import get_attribute_value
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    if unknown := attributes.keys() - _ATTRIBUTES - {OPERATORS[node.op_type][3]}:
        raise ValueError(f"{describe(node)} has unknown attributes {sorted(unknown)}")
    return jax.tree.map(lambda v: v.decode().lower() if isinstance(v, bytes) else v, attributes)


def read_directions(node: Any, arrays: dict[str, Any]) -> list[Direction]:
    """Returns each direction of a node, from its attributes and its inputs W, R, B and P."""
    network_class, order, defaults, _ = OPERATORS[node.op_type]
    attributes = read_attributes(node)
    reverses = _REVERSED.get(attributes.get("direction", "forward"))
    if reverses is None:
        raise ValueError(f"{describe(node)} has an unknown direction {attributes['direction']!r}")
    w = _checked_weights(node, arrays, len(reverses), len(order), attributes.get("hidden_size"))
    activations = _activations(node, attributes, defaults, len(reverses))

    def reordered(array: Any, order: list[int] = order) -> jax.Array:
        parts = jnp.split(jnp.array(array), len(order))
        return jnp.concatenate([parts[n] for n in order])

    def direction(d: int) -> Direction:
        biases = map(reordered, jnp.split(w["B"][d], 2)) if "B" in w else ()
        peepholes = reordered(w["P"][d], [0, 2, 1]).reshape(3, -1) if "P" in w else None
        weights = Weights(
            reordered(w["W"][d]).T, reordered(w["R"][d]).T, *biases, peepholes=peepholes
        )
        own = activations[d * len(defaults) : (d + 1) * len(defaults)]
        options: dict[str, Any] = {"reverse": reverses[d], "gate_clip": attributes.get("clip")}
        names = ("activation",) if network_class is SimpleRNN else ("gate_activation", "activation")
        options |= dict(zip(names, own, strict=False))
        if network_class is GRU:
            options["reset_after"] = bool(attributes.get("linear_before_reset"))
        return Direction(
            network_class(((weights,),), **options),
            own[2] if network_class is LSTM and own[2] != own[1] else None,
            bool(attributes.get("input_forget")),
        )

    return [direction(d) for d in range(len(reverses))]


def _checked_weights(
    node: Any, arrays: dict[str, Any], directions: int, gates: int, hidden: int | None
) -> dict[str, Any]:
    """Returns those of W, R, B and P that are given, after checking their types and shapes."""
    given = {"W": None, "R": None} | {k: arrays[k] for k in "WRBP" if k in arrays}
    w = {
        name: as_float_array(f"{name} of {describe(node)}", array) for name, array in given.items()
    }
    inputs, units = (w[name].shape[-1] if w[name].shape else 0 for name in "WR")
    hidden = units if hidden is None else hidden
    shapes = {
        "W": (gates * hidden, inputs),
        "R": (gates * hidden, hidden),
        "B": (2 * gates * hidden,),
        "P": (3 * hidden,),
    }
    for name, array in w.items():
        check_shape(
            f"{name} of {describe(node)}", array, (directions, *shapes[name]), "[directions, ...]"
        )
    return w


def _activations(
    node: Any, attributes: dict[str, Any], defaults: list[str], directions: int
) -> list[Any]:
    """Returns the node's activations for all directions, each a name in `jax.nn` or a function."""
    names = attributes.get("activations", defaults * directions)
    # An RNN's default is two names, whatever its direction.
    if len(names) != len(defaults) * directions and (node.op_type, len(names)) != ("RNN", 2):
        raise ValueError(
            f"{describe(node)} must have {len(defaults) * directions} activations, got {names}"
        )
    # Each function in turn takes the next alpha and beta, if it has them.
    supplies = [iter(attributes.get(f"activation_{k}", ())) for k in ("alpha", "beta")]

    def activation(name: str) -> Any:
        if name in _PLAIN:
            return _PLAIN[name]
        if name not in _DEFAULTS:
            raise ValueError(f"{describe(node)} has an unknown activation {name!r}")
        parameters: Any = tuple(
            next(*pair) for pair in zip(supplies, _DEFAULTS[name], strict=False)
        )
        if None in parameters:
            raise ValueError(
                f"{describe(node)} lacks activation_alpha or activation_beta for {name}"
            )
        return Parametrised(name, parameters)

    return list(map(activation, names))


def run_onnx_node(node: Any, inputs: Sequence[Any]) -> list[jax.Array]:
    """Runs ONNX's `LSTM`, `GRU` or `RNN` operator in JAX, with every attribute.

    As in onnxruntime, a row of length 0 has a final state of zeros.

    Args:
        node: An `onnx.NodeProto`.
        inputs: One array, or None, for each name in `node.input`.

    Returns:
        One array for each name in `node.output`.
    """
    if not hasattr(node, "op_type") or not is_standard(node):
        is_node = hasattr(node, "op_type")
        came = f"{node.op_type} of domain {node.domain!r}" if is_node else class_name(node)
        raise ValueError(f"node must be one of ONNX's LSTM, GRU or RNN, got {came}")
    states = ("initial_h", "initial_c") if node.op_type == "LSTM" else ("initial_h",)
    if len(node.input) > (8 if node.op_type == "LSTM" else 6) or len(node.output) > 1 + len(states):
        raise ValueError(f"{describe(node)} has too many inputs or outputs")
    if len(inputs) != len(node.input):
        raise ValueError(
            f"inputs must have {len(node.input)} items, as node.input has, got {len(inputs)}"
        )
    arrays = {name: a for name, a in zip(INPUTS, inputs, strict=False) if a is not None}
    directions, batch_major = read_directions(node, arrays), read_attributes(node).get("layout")
    x = as_float_array("X", arrays.get("X"))
    if x.ndim != 3:
        raise ValueError(f"X must have three axes, got shape {x.shape}")

    def swap(array: Any) -> Any:
        return array.swapaxes(0, 1) if batch_major else array

    zeros = jnp.zeros(
        (len(directions), swap(x).shape[1], as_array("R", arrays["R"]).shape[-1]), x.dtype
    )
    first = [as_float_array(name, arrays.get(name, swap(zeros))) for name in states]
    for name, part in zip(states, first, strict=True):
        check_shape(
            name,
            part,
            swap(zeros).shape,
            "[B, directions, H]" if batch_major else "[directions, B, H]",
        )
    lengths = arrays.get("sequence_lens")
    results = [
        _run(direction, swap(x), [swap(part)[d : d + 1] for part in first], lengths)
        for d, direction in enumerate(directions)
    ]
    ys, *finals = zip(*results, strict=True)
    last = [jnp.concatenate(parts) for parts in finals]
    if lengths is not None:
        last = [jnp.where(jnp.asarray(lengths)[None, :, None] > 0, part, 0) for part in last]
    y = jnp.stack(ys, axis=1)
    return [y.transpose(2, 0, 1, 3) if batch_major else y, *map(swap, last)][: len(node.output)]


def _run(direction: Direction, x: Any, state: list[Any], lengths: Any) -> tuple[jax.Array, ...]:
    """Runs one direction on a time-major `x`, and returns `y` and the parts of the final state."""
    network = direction.network
    cell = dataclasses.replace(cell_of(network), input_forget=direction.input_forget)
    if direction.state_activation is not None:
        function = as_activation("activations", direction.state_activation)
        cell = dataclasses.replace(cell, state_activation=function)
    given = state if len(state) == 2 else state[0]
    options = {"reverse": network.reverse, "lengths": lengths, "time_major": True}
    return tuple(jax.tree.leaves(run(check_arguments(cell, network.layers, x, given, **options))))
