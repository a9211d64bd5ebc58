"""Imports the recurrent nodes of an ONNX model as networks."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arguments import check_flag
from jaxrnn._core.optional import needs_extra
from jaxrnn._network.networks import LSTM, Network, checked_layers
from jaxrnn.interop._checks import check_ignore, class_name, refusing
from jaxrnn.interop._onnx_node import (
    INPUTS,
    Direction,
    describe,
    is_standard,
    read_attributes,
    read_directions,
)
from jaxrnn.interop._onnx_values import Scope, StoredValues, is_stored, walk

_RECURRENT = re.compile("LSTM|GRU|RNN")


def from_onnx(
    model_or_path: Any, *, return_states: bool = False, ignore: Iterable[str] = ()
) -> list[Any]:
    """Returns a network for each `LSTM`, `GRU` and `RNN` node, in graph order, subgraphs included.

    The weights are copied. A node's layout, lengths and initial state are arguments of the call
    here, and the rest of the graph is not imported.

    Args:
        model_or_path: An `onnx.ModelProto`, or the path of a file with one.
        return_states: Whether each item is `(network, state)`, with the initial state that the
            model stores, or None if that is zero or comes from the model's inputs. Where the model
            repeats a state for every row of any batch, it has one row.
        ignore: What the model stores, a network does not carry, and you pass to the call yourself:
            `"sequence_lens"`, or `"initial_state"` if you do not ask for `return_states`.

    Raises:
        ValueError: No node is recurrent, or one cannot be represented or stores something that
            `ignore` must name. The message names the node.
    """
    check_flag("return_states", return_states)
    ignored = check_ignore(ignore, ("initial_state", "sequence_lens"))
    model = _load(model_or_path)
    values = StoredValues(model)
    results: list[Any] = []
    for node, scope in walk(model.graph, {}):
        if not is_standard(node):
            if _RECURRENT.search(node.op_type):
                raise ValueError(
                    f"{describe(node)} of domain {node.domain!r} cannot be represented"
                )
            continue
        read_attributes(node)
        values.check(node)
        names = {role: name for role, name in zip(INPUTS, node.input, strict=False) if name}
        arrays = {
            role: values.compute(names[role], scope, f"{role} of {describe(node)}")
            for role in "WRBP"
            if role in names
        }
        with refusing(f"{describe(node)} cannot be represented", TypeError):
            network = _as_one_network(node, read_directions(node, arrays))
        checked_layers(network)
        lengths = names.get("sequence_lens")
        if lengths and is_stored(lengths, scope) and "sequence_lens" not in ignored:
            raise ValueError(
                f"{describe(node)} stores its sequence_lens, as {lengths!r}, which a network does "
                "not carry: pass ignore=['sequence_lens'], and give them to the call as lengths"
            )
        if return_states:
            results.append((network, _stored_state(node, network, names, scope, values)))
            continue
        if "initial_state" not in ignored:
            _check_no_stored_state(node, network, names, scope, values)
        results.append(network)
    if not results:
        raise ValueError("model_or_path has no recurrent node: no LSTM, GRU or RNN")
    return results


def _load(model: Any) -> Any:
    """Returns the `ModelProto` for a model or a path, with its functions inlined."""
    with needs_extra("onnx"):
        import onnx
        import onnx.inliner

    # The errors of onnx and protobuf, of which each format has its own, share no narrower class.
    if isinstance(model, str | os.PathLike):
        path = model
        with Path(path).open("rb") as file:  # an unreadable file stays an OSError
            is_ort = file.read(8)[4:] == b"ORTM"  # where a FlatBuffer names its schema
        if is_ort:
            raise ValueError(
                f"model_or_path {path} is in onnxruntime's own ORT format, which the onnx package "
                "cannot read: pass the .onnx file from which it was converted"
            )
        with refusing(f"model_or_path {path} is not an ONNX model", Exception):
            model = onnx.load(path, load_external_data=False)
            if not model.HasField("graph"):
                raise ValueError("it has no graph")
        with refusing(f"the external data of model_or_path {path} cannot be read", Exception):
            onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model_or_path must be a ModelProto or a path, got {class_name(model)}")
    if model.functions:
        with refusing("the functions of model_or_path cannot be inlined", Exception):
            model = onnx.inliner.inline_local_functions(model)
    for function in model.functions:  # those of another opset are left as they were
        body = onnx.helper.make_graph(function.node, function.name, [], [])
        if any(_RECURRENT.search(node.op_type) for node, _ in walk(body, {})):
            raise ValueError(
                f"function {function.name!r} has a recurrent node, but cannot be inlined: "
                "its opset must be the model's"
            )
    return model


def _check_no_stored_state(
    node: Any, network: Network, names: dict[str, str], scope: Scope, values: StoredValues
) -> None:
    """Raises if the model stores an initial state other than zero for this node."""
    advice = "pass ignore=['initial_state'], and give the state to the call"
    try:
        state = _stored_state(node, network, names, scope, values)
    except ValueError as error:
        raise ValueError(
            f"{describe(node)} stores an initial state, which a network does not carry and which "
            f"cannot be read ({error}): {advice}"
        ) from error
    if state is not None:
        raise ValueError(
            f"{describe(node)} stores an initial state other than zero, which a network does not "
            f"carry: get it with return_states=True, or {advice}"
        )


def _stored_state(
    node: Any, network: Network, names: dict[str, str], scope: Scope, values: StoredValues
) -> Any:
    """Returns the initial state that the model stores for a node, as a network's call takes it.

    Returns None if all that is stored is zero. A part that comes from the model's inputs is None.
    `names` maps each of the node's inputs, such as "initial_h", to the name of its value.
    """
    roles = ("initial_h", "initial_c") if isinstance(network, LSTM) else ("initial_h",)
    given = [role for role in roles if role in names and not is_stored(names[role], scope)]
    _, sizes = checked_layers(network)
    parts = {}
    for role in roles:
        what = f"{role} of {describe(node)}"
        if role not in names or role in given or values.is_zero(names[role], scope, what):
            continue
        # Computing it for two sizes of the model's input shows whether it depends on that size.
        part, wider = (values.compute(names[role], scope, what, size) for size in (1, 2))
        if part.ndim == wider.ndim == 3 and read_attributes(node).get("layout"):
            part, wider = part.swapaxes(0, 1), wider.swapaxes(0, 1)
        if part.ndim != 3 or part.shape[::2] != (sizes.directions, sizes.hidden):
            raise ValueError(f"{what} must have shape [directions, B, H], got {part.shape}")
        rows = part.repeat(2, axis=1) if part.shape[1] == 1 else part
        if not any(np.array_equal(wider, same, equal_nan=True) for same in (part, rows)):
            raise ValueError(f"{what} changes with the size of the model's input")
        parts[role] = part
    if not any(part.any() for part in parts.values()):
        return None
    shape = np.broadcast_shapes(*(part.shape for part in parts.values()))
    zeros = np.zeros_like(next(iter(parts.values())))
    state = [
        None if role in given else jnp.array(np.broadcast_to(parts.get(role, zeros), shape))
        for role in roles
    ]
    return tuple(state) if len(state) == 2 else state[0]


def _as_one_network(node: Any, directions: list[Direction]) -> Network:
    """Returns a node's directions as one network, or raises if a network cannot represent them."""

    def refuse(what: str) -> ValueError:
        return ValueError(f"{describe(node)} has {what}, which only run_onnx_node can represent")

    first = directions[0].network
    if any(direction.state_activation is not None for direction in directions):
        raise refuse("different activations for its candidate and its cell state")
    structures = {
        jax.tree.structure(dataclasses.replace(d.network, reverse=False)) for d in directions
    }
    if len(structures) > 1:
        raise refuse("different activations in its two directions")
    layer = [direction.network.layers[0][0] for direction in directions]
    if directions[0].input_forget:
        if getattr(first, "gate_activation", None) != "sigmoid":
            raise refuse("input_forget with gates that are not sigmoids")
        layer = list(map(_couple_forget_gate, layer))
    return dataclasses.replace(first, layers=(tuple(layer),))


def _couple_forget_gate(weights: Any) -> Any:
    """Returns the weights for ONNX's `input_forget`, with the forget gate's set to minus i's.

    That gives f = σ(-i) = 1 - σ(i).
    """
    hidden = len(weights.w_hh)
    gates = dataclasses.replace(weights, peepholes=None)
    gates = jax.tree.map(lambda w: w.at[..., hidden : 2 * hidden].set(-w[..., :hidden]), gates)
    peepholes = jax.tree.map(lambda p: p.at[1].set(-p[0]), weights.peepholes)
    return dataclasses.replace(gates, peepholes=peepholes)
