"""Evaluates the values that an ONNX model stores, or computes from what it stores.

A recurrent node's weights are not always initialisers. Exporters often leave in the graph the
slices and joins that reorder the gates.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrnn.interop._checks import refusing
from jaxrnn.interop._onnx_node import DOMAINS, describe

# A scope maps a value's name to the initialiser that holds it or the node that makes it. An input
# of the graph maps to None.
Scope = Mapping[str, Any]

_UNREPEATABLE = re.compile("(?i)quantize|Random|Bernoulli|Multinomial")
# These give only elements of their first input.
_MOVING = re.compile(
    "Cast|CastLike|Expand|Flatten|Gather|Identity|Reshape|Slice|Split|Squeeze|Tile|Transpose"
    "|Unsqueeze"
)
# The later inputs of these give only a shape or a type.
_SHAPING = ("CastLike", "Expand", "Reshape", "Tile")
_SIZES = ("Shape", "Size")


def walk(graph: Any, outer: Scope) -> Iterator[tuple[Any, Scope]]:
    """Yields every node, subgraphs included, with the values that it can see."""
    scope = _scope_of(graph, outer)
    for node in graph.node:
        yield node, scope
        for subgraph in _subgraphs(node):
            yield from walk(subgraph, scope)


def _scope_of(graph: Any, outer: Scope) -> Scope:
    """Returns the scope inside a graph: its own values, and those of the enclosing graphs."""
    own = dict.fromkeys(value.name for value in graph.input)
    own |= {tensor.name: tensor for tensor in graph.initializer}
    own |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    own |= {name: node for node in graph.node for name in node.output}
    return {**outer, **own}


def _branches(node: Any, name: str, scope: Scope) -> list[tuple[str, Scope]]:
    """Returns the values between which an `If` node chooses for its output `name`."""
    place = list(node.output).index(name)
    outer = {**scope, **dict.fromkeys(node.output)}  # no branch may read the node's own outputs
    return [(graph.output[place].name, _scope_of(graph, outer)) for graph in _subgraphs(node)]


def _subgraphs(node: Any) -> list[Any]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def _is_node(source: Any) -> bool:
    return hasattr(source, "op_type")


def is_stored(name: str, scope: Scope) -> bool:
    """Returns whether the value's numbers are the model's own.

    The model's inputs may still decide its shape or type, or which stored value is chosen by `If`.
    """
    waiting, seen = [name], {"", name}
    while waiting:
        source = scope.get(name := waiting.pop())
        if source is None:
            return False
        if not _is_node(source) or source.op_type in (*_SIZES, "ConstantOfShape"):
            continue
        if source.op_type == "If":
            if not all(is_stored(*branch) for branch in _branches(source, name, scope)):
                return False
        elif _subgraphs(source):
            return False
        else:
            inputs = source.input[:1] if source.op_type in _SHAPING else source.input
            waiting += set(inputs) - seen
            seen.update(inputs)
    return True


class StoredValues:
    """Evaluates a model's stored values, with each operator as the model's own opset defines it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        versions = [entry.version for entry in model.opset_import if entry.domain in DOMAINS]
        self.opset = max(versions, default=1)

    def check(self, node: Any) -> None:
        """Raises unless the node's inputs and attributes are valid in the model's opset."""
        from onnx import IR_VERSION, checker

        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = IR_VERSION, {"": self.opset}
        with refusing(f"{describe(node)} is not valid in opset {self.opset}", Exception):
            checker.check_node(_in_plain_domain(node), context)

    def compute(self, name: str, scope: Scope, role: str, open_size: int | None = None) -> Any:
        """Returns the named value as an array, or raises if it depends on the model's inputs.

        `role` says in an error what the value is for.

        With `open_size`, that stands for every size that depends on the model's inputs.
        """
        from onnx import numpy_helper

        @functools.cache
        def value(name: str) -> Any:
            source = scope.get(name)
            if source is None:
                raise ValueError(f"{role} is not a constant: it depends on the input {name!r}")
            if not _is_node(source):
                with refusing(f"{role} needs the tensor {name!r}, which is unreadable", Exception):
                    return numpy_helper.to_array(source)
            if open_size and source.op_type in _SIZES and (dims := self._dims.get(source.input[0])):
                shape = [dim.dim_value or open_size for dim in dims]
                feeds = {source.input[0]: np.broadcast_to(np.float32(0), shape)}
            else:
                self._check_computable(source, role)
                feeds = {other: value(other) for other in source.input if other}
            with refusing(f"{role} comes from {describe(source)}, which failed", Exception):
                return self._run(source, name, feeds)

        with refusing(f"{role} is computed in a cycle, or by too long a chain", RecursionError):
            return value(name)

    def is_zero(self, name: str, scope: Scope, role: str) -> bool:
        """Returns whether a stored value is plainly all zeros, whatever its shape."""
        waiting, seen = [name], set()
        while waiting:
            seen.add(name := waiting.pop())
            source = scope[name]
            operator = source.op_type if _is_node(source) else "Constant"
            if operator == "Concat" or _MOVING.fullmatch(operator):
                waiting += set(source.input if operator == "Concat" else source.input[:1]) - seen
            elif operator == "If":
                if not all(self.is_zero(*value, role) for value in _branches(source, name, scope)):
                    return False
            elif operator == "ConstantOfShape":
                from onnx.numpy_helper import to_array

                if any(to_array(attribute.t).any() for attribute in source.attribute):
                    return False
            elif operator != "Constant" or np.any(self.compute(name, scope, role)):
                return False
        return True

    def _check_computable(self, node: Any, role: str) -> None:
        """Raises unless ONNX's evaluator is sure to compute the node as a real run would."""
        is_dropping = node.op_type == "Dropout" and len(node.input) > 2
        is_random = is_dropping or _UNREPEATABLE.search(node.op_type)
        # ONNX's evaluator has only the later meanings of these.
        is_dated = (self.opset < 13 and node.op_type.endswith(("Softmax", "Hardmax"))) or (
            {"axis", "broadcast"} <= {attribute.name for attribute in node.attribute}
        )
        if node.domain not in DOMAINS or _subgraphs(node) or is_random or is_dated:
            raise ValueError(f"{role} comes from {describe(node)}, which cannot be represented")
        self.check(node)

    def _run(self, node: Any, output: str, feeds: dict[str, Any]) -> Any:
        """Returns one output of a single node, from ONNX's reference evaluator."""
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        # Given a bare node, the evaluator would use the newest opset whatever it is told.
        inputs = [helper.make_empty_tensor_value_info(name) for name in feeds]
        graph = helper.make_graph([_in_plain_domain(node)], "constant", inputs, [])
        (result,) = ReferenceEvaluator(graph, opsets={"": self.opset}).run([output], feeds)
        return result

    @functools.cached_property
    def _dims(self) -> dict[str, Any]:
        """The dimensions of each value, as far as ONNX can infer them."""
        from onnx import shape_inference

        with refusing("the model's shapes cannot be inferred", Exception):
            main = shape_inference.infer_shapes(self._model, data_prop=True).graph
        graphs = [main, *(graph for node, _ in walk(main, {}) for graph in _subgraphs(node))]
        values = (value for g in graphs for value in (*g.input, *g.value_info, *g.output))
        return {value.name: value.type.tensor_type.shape.dim for value in values}


def _in_plain_domain(node: Any) -> Any:
    """Returns the node with the domain "" in place of its synonym "ai.onnx"."""
    if not node.domain:
        return node
    copy = type(node)()
    copy.CopyFrom(node)
    copy.domain = ""
    return copy
