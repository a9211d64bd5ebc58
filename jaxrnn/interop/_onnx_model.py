"""The recurrent layers of an ONNX model."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxrnn._core.optional import needs_extra
from jaxrnn._network.networks import Network
from jaxrnn.interop._onnx_node import INPUTS, Direction, describe, is_standard, read_directions

# From a value's name to the initialiser that holds it, or the node that makes it.
Scope = Mapping[str, Any]


def from_onnx(model_or_path: Any) -> list[Network]:
    """A network for each `LSTM`, `GRU` and `RNN` node, in graph order, subgraphs included.

    The weights are copied. A node's layout, lengths and initial state are arguments of the call
    here, and the rest of the graph is not imported.

    Raises:
        ValueError: No node is recurrent, or one cannot be represented; the message names it.
    """
    with needs_extra("onnx"):
        import onnx
        import onnx.inliner
        from google.protobuf.message import DecodeError

    model = model_or_path
    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(model)
        except DecodeError as error:
            raise ValueError(f"model_or_path {model} is not an ONNX model: {error}") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model_or_path must be a ModelProto or a path, got {type(model).__name__}")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opsets = {entry.domain: entry.version for entry in model.opset_import}

    networks = []
    for node, scope in _walk(model.graph, {}):
        if is_standard(node):
            named = {
                k: v
                for k, v in zip(INPUTS, node.input, strict=False)
                if v and len(k) == 1 and k != "X"
            }
            arrays = {
                k: _constant(name, scope, opsets, f"{k} of {describe(node)}")
                for k, name in named.items()
            }
            networks.append(_as_one_network(node, read_directions(node, arrays)))
        elif re.search("LSTM|GRU|RNN", node.op_type):
            raise ValueError(f"{describe(node)} of domain {node.domain!r} cannot be represented")
    if not networks:
        raise ValueError("model_or_path has no recurrent node: no LSTM, GRU or RNN")
    return networks


def _walk(graph: Any, outer: Scope) -> Iterator[tuple[Any, Scope]]:
    own = dict.fromkeys(value.name for value in graph.input)
    own |= {tensor.name: tensor for tensor in graph.initializer}
    own |= {name: node for node in graph.node for name in node.output}
    scope = {**outer, **own}
    for node in graph.node:
        yield node, scope
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _walk(subgraph, scope)


def _constant(name: str, scope: Scope, opsets: dict[str, int], role: str) -> Any:
    """Exporters often leave the slices and joins that reorder the gates in the graph."""
    from onnx import TensorProto, numpy_helper
    from onnx.reference import ReferenceEvaluator

    source = scope.get(name)
    if source is None:
        raise ValueError(f"{role} is not a constant: it depends on the input {name!r}")
    if isinstance(source, TensorProto):
        return numpy_helper.to_array(source)
    if source.domain or re.search("(?i)quantize|Random|^If$|^Loop$|^Scan$", source.op_type):
        raise ValueError(f"{role} comes from {describe(source)}, which cannot be represented")
    feeds = {other: _constant(other, scope, opsets, role) for other in source.input if other}
    (value,) = ReferenceEvaluator(source, opsets=opsets).run([name], feeds)
    return value


def _as_one_network(node: Any, directions: list[Direction]) -> Network:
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
        layer = list(map(_forget_what_is_input, layer))
    return dataclasses.replace(first, layers=(tuple(layer),))


def _forget_what_is_input(weights: Any) -> Any:
    """f = 1 - σ(i) = σ(-i)"""
    hidden = len(weights.w_hh)
    gates = dataclasses.replace(weights, peepholes=None)
    gates = jax.tree.map(lambda w: w.at[..., hidden : 2 * hidden].set(-w[..., :hidden]), gates)
    peepholes = jax.tree.map(lambda p: p.at[1].set(-p[0]), weights.peepholes)
    return dataclasses.replace(gates, peepholes=peepholes)
