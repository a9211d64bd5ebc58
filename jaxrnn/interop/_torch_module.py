"""Finds out what a PyTorch or Paddle module computes, beyond what its state dict tells.

Tensors mean nothing without the code that reads them, so a module is imported only if that code
is the library's own.
"""

import re
import sys
from numbers import Integral
from typing import Any, NamedTuple

from jaxrnn.interop._checks import class_name, warn
from jaxrnn.interop._torch_names import PARAMETER, quantised, select, unknown_tensors

_TORCH, _PADDLE = "torch.nn.modules.rnn", "paddle.nn.layer.rnn"
_QUANTISED = re.compile(r"torch\.ao\.nn\.quantiz(ed|able)\..*\.rnn\.")
_COMPUTING = ("forward", "__call__", "_call_impl", "permute_hidden")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_forward_post_hooks")
_SETTINGS = ("num_layers", "bidirectional", "bias", "proj_size")
_MODES = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}
_RECURRENT = re.compile("(lstm|gru|rnn_tanh|rnn_relu)(_cell)?")
# Operators that only build a zero state, check sizes, or add and remove a batch axis.
_PLUMBING = re.compile(
    "Constant|GetAttr|(List|Tuple)(Construct|Unpack)|NumToTensor|Int|ScalarImplicit|getitem"
    "|size|sym_size|_assert.*|zeros|squeeze|unsqueeze"
)


class ModuleContents(NamedTuple):
    """What was read from a module: its tensors, and the options that they do not tell.

    `activation` is that of a simple RNN, or None if the module does not tell.
    """

    tensors: dict[str, Any]
    activation: str | None = None
    reverse: bool = False
    optional: tuple[str, ...] = ()  # the weights that may be absent alone


def read_module(root: Any, prefix: str) -> ModuleContents:
    """Returns the tensors and options of the submodule that the prefix names.

    It may be an ordinary module, a scripted, traced or exported one, or a container of parameters.
    Raises `ValueError` if it may compute anything but a standard cell.
    """
    if hasattr(root, "graph_signature"):  # an ExportedProgram
        root = root.module()
    module, path = root, prefix.split(".")[:-1]
    for attribute in path:
        _check_not_frozen(module)
        module = getattr(module, attribute, None)
    _check_not_frozen(module)
    _check_not_quantised(module)
    if _owner(module, "forward") == _PADDLE and hasattr(module, "is_reverse"):
        _check_code(module)  # Paddle's `RNN(cell)`
        return read_module(root, prefix + "cell.")._replace(reverse=bool(module.is_reverse))
    tensors = select(root.state_dict(), prefix)
    if _is_script(module):
        return ModuleContents(tensors, _of_script(module))
    if _owner(module, "forward") == _TORCH:
        return _of_torch(module, tensors)
    if _owner(module, "forward") == _PADDLE:
        return ModuleContents(tensors, _of_paddle(module))
    if _owner(root, "forward").startswith("torch.fx.") and (steps := _steps(root, ".".join(path))):
        return ModuleContents(tensors, _of_export(steps, ".".join(path)))
    if _owner(module, "forward") not in ("", "torch.nn.modules.module", "paddle.nn.layer.layers"):
        raise _refusal(class_name(module), "has its own forward")
    # A mere container of parameters.
    told = (getattr(module, name, None) for name in ("nonlinearity", "activation"))
    return ModuleContents(tensors, next((name for name in told if isinstance(name, str)), None))


def _owner(module: Any, method: str) -> str:
    """Returns the name of the Python module whose class defines the method, or "" if none does."""
    return next((kind.__module__ for kind in type(module).__mro__ if method in vars(kind)), "")


def _is_script(module: Any) -> bool:
    return hasattr(module, "original_name")


def _kind(module: Any) -> str:
    """Returns the full name of the module's class, or of the class that TorchScript recorded."""
    if not _is_script(module):
        return class_name(module)
    return re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", module._c.qualified_name)


def _check_not_frozen(module: Any) -> None:
    """Raises if a TorchScript module is frozen.

    Freezing turns every attribute into a constant of the graph, even `training`.
    """
    if _is_script(module) and not hasattr(module, "training"):
        raise ValueError(
            f"source's {_kind(module)} is frozen, so it has no parameters left: import the module "
            "as it was before torch.jit.freeze or optimize_for_inference"
        )


def _check_not_quantised(module: Any) -> None:
    """Raises if any submodule has a quantised class.

    The state dict cannot always tell, since that of a scripted quantised module is empty.
    """
    for part in module.modules() if hasattr(module, "modules") else ():
        if _QUANTISED.match(_kind(part)):
            raise quantised(_kind(part))


def _refusal(name: str, cause: str) -> ValueError:
    return ValueError(
        f"source's {name} {cause}, which cannot be represented. If it computes the standard "
        "formula all the same, import its state_dict()"
    )


def _check_code(module: Any) -> None:
    """Raises if the user's code takes part in the module's call, and warns of its dropout."""
    for method in _COMPUTING:
        package = _owner(module, method).partition(".")[0]
        if method in vars(module) or package not in ("", "torch", "paddle"):
            raise _refusal(class_name(module), f"has its own {method}")
    _check_hooks(module)
    if (
        getattr(module, "training", False)
        and getattr(module, "dropout", 0)
        and getattr(module, "num_layers", 1) > 1
    ):
        warn(
            f"source's dropout acts only in training and is no part of a network: to train alike, "
            f"pass dropout={module.dropout} and a key to the call"
        )


def _check_hooks(module: Any) -> None:
    if any(getattr(module, hooks, None) for hooks in _HOOKS):
        raise _refusal(class_name(module), "has a forward hook")


def _of_torch(module: Any, tensors: dict[str, Any]) -> ModuleContents:
    """Reads the attributes that PyTorch's `forward` reads, whatever the state dict lists."""
    _check_code(module)
    names = ["weight_ih", "weight_hh"]
    is_cell = all(kind.__name__ != "RNNBase" for kind in type(module).__mro__)
    if is_cell:
        names += [
            name for name in ("bias_ih", "bias_hh") if getattr(module, name, None) is not None
        ]
    elif odd := [k for k in _SETTINGS if not isinstance(getattr(module, k, None), Integral)]:
        raise ValueError(f"source's {odd[0]} must be an integer or a bool, as PyTorch sets it")
    else:
        if module.bias:
            names += ["bias_ih", "bias_hh"]
        if module.proj_size:
            names.append("weight_hr")
        tails = ("", "_reverse") if module.bidirectional else ("",)
        names = [f"{k}_l{n}{t}" for n in range(module.num_layers) for t in tails for k in names]
    if missing := [name for name in names if getattr(module, name, None) is None]:
        raise ValueError(f"source's {class_name(module)} lacks {', '.join(missing)}")
    unread = [name for name in tensors if name not in names]
    if not names or any(map(PARAMETER.fullmatch, unread)):
        raise ValueError(f"source's {unread} do not fit its {', '.join(_SETTINGS)}")
    if unread:
        raise unknown_tensors(unread)
    read = {name: getattr(module, name) for name in names}
    return ModuleContents(read, _torch_activation(module, is_cell), optional=("b_ih", "b_hh"))


def _torch_activation(module: Any, is_cell: bool) -> str | None:
    """Returns "tanh" or "relu" for a simple RNN or its cell, and otherwise None.

    An `nn.RNN` has a `nonlinearity` too, but only its constructor reads that, so `mode` counts.
    """
    if not is_cell:
        return _MODES.get(module.mode)
    name = getattr(module, "nonlinearity", None)
    return name if name in _MODES.values() else None


def _of_paddle(module: Any) -> str | None:
    """Checks every part of a Paddle module, and returns its activation if it is a simple RNN.

    A stack holds an `RNN` or `BiRNN` for each layer, and those hold the cells.
    """
    activations = {_MODES[module.mode]} if getattr(module, "mode", None) in _MODES else set()
    for part in [module, *module.sublayers()]:
        _check_code(part)
        if _owner(part, "forward") != _PADDLE or getattr(part, "is_reverse", False):
            raise _refusal(class_name(module), f"holds an unusual {class_name(part)}")
        for attribute, usual in (("_gate_activation", "sigmoid"), ("_activation", "tanh")):
            if hasattr(part, attribute) and _paddle_name(getattr(part, attribute)) != usual:
                raise _refusal(class_name(part), f"has its own {attribute}")
        if hasattr(part, "_activation_fn"):
            activations.add(_paddle_name(part._activation_fn))
    if len(activations) > 1 or activations - set(_MODES.values()):
        raise _refusal(class_name(module), "has an activation other than one tanh or ReLU")
    return next(iter(activations), None)


def _paddle_name(function: Any) -> str:
    functional = sys.modules["paddle"].nn.functional
    return next((n for n in ("sigmoid", "tanh", "relu") if function is getattr(functional, n)), "")


def _of_script(module: Any) -> str | None:
    """Checks a TorchScript module, and returns its activation if it is a simple RNN.

    Scripting keeps the attributes, and both branches of an `if`. Tracing keeps only the operators.
    """
    _check_hooks(module)
    kind = _kind(module)
    if kind.startswith(_TORCH) and (hasattr(module, "mode") or hasattr(module, "nonlinearity")):
        return _torch_activation(module, kind.endswith("Cell"))
    operators = [
        "a constant tensor" if _is_tensor_constant(node) else node.kind().rpartition(":")[2]
        for method in module._c._method_names()
        for node in module._c._get_method(method).inlined_graph.nodes()
    ]
    if kind.startswith(_TORCH) and "If" in operators:  # a scripted LSTMCell or GRUCell
        return None
    return _of_operators(kind, operators)


def _is_tensor_constant(node: Any) -> bool:
    return node.kind() == "prim::Constant" and node.output().type().kind() == "TensorType"


def _steps(root: Any, path: str) -> list[Any]:
    """Returns the nodes of an exported graph that ran inside the submodule."""
    calls = (node for node in root.graph.nodes if node.op == "call_function")
    return [node for node in calls if path in dict(node.meta.get("nn_module_stack", {}).values())]


def _of_export(steps: list[Any], path: str) -> str | None:
    """Checks the nodes of an exported submodule, and returns its activation if they tell one."""
    kind = str(dict(steps[0].meta["nn_module_stack"].values())[path])
    operators = [node.target.__name__.partition(".")[0] for node in steps]
    if not kind.startswith(_TORCH):
        stored = {n.target for node in steps for n in node.all_input_nodes if n.op == "get_attr"}
        operators += sorted(k for k in stored if not PARAMETER.fullmatch(k.rpartition(".")[2]))
    return _of_operators(kind, operators)


def _of_operators(kind: str, operators: list[str]) -> str | None:
    """Checks the operators that a module of class `kind` ran, and returns their activation, if any.

    They must be one recurrent operator with its plumbing, or PyTorch's own class taken apart.
    """
    recurrent = list(filter(_RECURRENT.fullmatch, operators))
    others = {name for name in operators if name not in recurrent and not _PLUMBING.fullmatch(name)}
    if kind.startswith(_TORCH):
        others = others - {"index_select"} if recurrent else set()  # it sorts a packed state
    elif len(recurrent) != 1 and not others:
        raise _refusal(kind, f"runs {len(recurrent)} recurrent operators")
    if others:
        raise _refusal(kind, f"has {', '.join(sorted(others))} in its forward")
    used = {name for name in _MODES.values() if any(name in operator for operator in operators)}
    return used.pop() if len(used) == 1 else None
