"""Reads a network's layers from tensors with the names that PyTorch, Paddle or Equinox use."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.arrays import as_float_array
from jaxrnn._core.weights import Layers
from jaxrnn._network.networks import Network
from jaxrnn.interop._checks import refusing
from jaxrnn.interop._flat import WeightSlot, assemble, nested

NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_proj": "weight_hr",
}
_PADDLE_PROJECTION = "weight_ho"  # unlike every other matrix, already [H, P]
_FIELDS = {name: field for field, name in NAMES.items()} | {_PADDLE_PROJECTION: "w_proj"}
_NAME = f"(?P<name>{'|'.join(_FIELDS)})"
# A cell's parameters have no layer number.
PARAMETER = re.compile(rf"{_NAME}(?:_l(?P<layer>\d+)(?P<back>_reverse)?)?")
# This matches the cells in Paddle's stacks and in its `BiRNN`. A bare `cell.` could be anyone's, so
# it is left to the prefix.
_PADDLE_CELL = r"(?:(?P<layer>\d+)\.|(?=cell_))cell(?:_fw|(?P<back>_bw))?\."
_IN_PADDLE_CELL = re.compile(_PADDLE_CELL + _NAME)
# This matches the names in the state dicts of the RNNs and cells in `torch.ao.nn`.
_QUANTISED = re.compile(
    rf"\b(_all_weight_values\.|_packed_weight_ih$|igates\._packed_params)|{_NAME}\w*_zero_point$"
)


def select(source: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """Returns the tensors under the prefix, by the rest of their names.

    Raises if one is quantised or reparametrised, or if none is a recurrent parameter.
    """
    tensors: dict[str, Any] = {}
    for key, value in source.items():
        if not isinstance(key, str):
            continue
        name = key.removeprefix(prefix)
        is_quantised = _QUANTISED.search(name) or getattr(value, "is_quantized", False)
        if key.startswith(prefix) and is_quantised:
            raise quantised(repr(key))
        if key.startswith(prefix) and (_holds_tensor(value) or PARAMETER.fullmatch(name)):
            tensors |= {} if value is None else {name: value}
        # Pruning and weight norm rename a parameter. Weight drop may keep the real one in a
        # wrapper, above the prefix, and leave a stale copy under it.
        match = PARAMETER.search(key)
        if match and match.end() < len(key):
            owner = key[: match.start()].removesuffix("parametrizations.")
            if prefix.startswith(owner) and (owner == prefix or key.endswith("_raw")):
                raise ValueError(
                    f"source's {key!r} is not a plain parameter, as under pruning, weight norm or "
                    f"weight drop; store its value as {prefix}{match[0]} and remove it"
                )
    if not any(PARAMETER.fullmatch(name) or _IN_PADDLE_CELL.fullmatch(name) for name in tensors):
        raise ValueError(f"source has no parameter named {prefix}weight_ih_l0{_hint(source)}")
    return tensors


def quantised(what: str) -> ValueError:
    """Returns the error for a quantised part of the source."""
    return ValueError(
        f"source's {what} is quantised, which a network cannot represent: "
        "import the float model from which it was made"
    )


def unknown_tensors(names: list[str]) -> ValueError:
    """Returns the error for tensors that have no place in a network."""
    return ValueError(
        f"source has tensors that no standard LSTM, GRU or RNN has: {names}. If they play no part "
        "in the recurrence, or you pass them to the call, import a state dict without them"
    )


def read(
    tensors: dict[str, Any], prefix: str, optional: tuple[str, ...] = ()
) -> tuple[type[Network], Layers]:
    """Returns the class of network and the layers for these tensors, each of which must be used."""
    arrays = {name: _copy(prefix + name, value) for name, value in tensors.items()}
    in_cells = any(map(_IN_PADDLE_CELL.fullmatch, arrays))
    arrays = _without_paddles_copies(arrays, prefix) if in_cells else _as_two_biases(arrays, prefix)
    pattern = _IN_PADDLE_CELL if in_cells else PARAMETER
    if unknown := [prefix + name for name in arrays if not pattern.fullmatch(name)]:
        raise unknown_tensors(unknown)
    names: dict[WeightSlot, str] = {}
    for match in filter(None, map(pattern.fullmatch, arrays)):
        slot = WeightSlot(
            int(match["layer"] or 0), int(bool(match["back"])), _FIELDS[match["name"]]
        )
        if names.setdefault(slot, match[0]) != match[0]:
            raise ValueError(f"source has both {prefix}{names[slot]} and {prefix}{match[0]}")

    def name_of(slot: WeightSlot) -> str:
        if slot in names:
            return prefix + names[slot]
        if in_cells:
            name = _PADDLE_PROJECTION if slot.field == "w_proj" else NAMES[slot.field]
            return f"{name} in the {'backward ' * slot.direction}cell of layer {slot.layer}"
        is_cell = all(name in _FIELDS for name in arrays)
        return prefix + NAMES[slot.field] + ("" if is_cell else slot.suffix)

    placed = {
        slot: jnp.asarray(arrays[name] if _PADDLE_PROJECTION in name else arrays[name].T)
        for slot, name in names.items()
    }
    return assemble("source", placed, name_of, optional)


def _without_paddles_copies(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns the arrays without the copies that Paddle lists under PyTorch's names.

    Those names cannot be trusted, since they shift when a bias is switched off.
    """
    rest = {name: array for name, array in arrays.items() if not PARAMETER.fullmatch(name)}
    for name in sorted(arrays.keys() - rest.keys()):
        if not any(np.array_equal(arrays[name], other, equal_nan=True) for other in rest.values()):
            raise ValueError(f"source's {prefix}{name} differs from every tensor of Paddle's cells")
    return rest


def _as_two_biases(arrays: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Returns an Equinox cell's arrays with PyTorch's two biases, and any others unchanged.

    Equinox's `bias` is our `b_ih`. Its GRU's `bias_n`, which the reset gate multiplies, is the last
    third of `b_hh`.
    """
    if arrays.keys() - {"bias_n"} != {"weight_ih", "weight_hh", "bias"}:
        return arrays
    rest = dict(arrays)
    outer, shape = rest.pop("bias"), arrays["weight_hh"].shape
    inner = np.zeros_like(outer)
    if outer.ndim == 1 and shape == (len(outer), len(outer) / 3):
        if "bias_n" not in rest or rest["bias_n"].shape != shape[1:]:
            raise ValueError(f"source must have {prefix}bias_n of shape {shape[1:]} beside bias")
        inner = np.concatenate([inner[: 2 * shape[1]], rest.pop("bias_n")])
    return rest | {"bias_ih": outer, "bias_hh": inner}


def _holds_tensor(value: Any) -> bool:
    """Returns whether an entry of a checkpoint is or contains a tensor.

    A checkpoint's epoch is no tensor, nor is the table of names in Paddle's files.
    """
    if isinstance(value, Mapping):
        return any(map(_holds_tensor, value.values()))
    if isinstance(value, list | tuple):
        return any(isinstance(item, float) or _holds_tensor(item) for item in value)
    return hasattr(value, "shape") or hasattr(value, "state_dict")


def _hint(source: Mapping[Any, Any]) -> str:
    """Returns advice on where the parameters are: under another prefix, or deeper in the source."""
    if not source:
        return "; it is empty, as the state dict of a frozen module is"
    tries = []
    for path, mapping in [("", source), *nested(source, "source")]:
        starts = (str(key).partition("weight_ih")[0] for key in mapping if "weight_ih" in str(key))
        for prefix in sorted({re.sub(rf"{_PADDLE_CELL}$", "", start) for start in starts}):
            if path:
                tries.append(f"{path} with {prefix=}" if prefix else path)
            else:
                tries.append(f"{prefix=}")
    return f"; try {' or '.join(tries)}" if tries else ""


def _copy(name: str, value: Any) -> np.ndarray:
    """Returns a NumPy copy of any library's float tensor."""
    with refusing(f"source's {name} cannot be read", TypeError, RuntimeError):
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if str(value.dtype).endswith("bfloat16"):  # which NumPy cannot receive
                wide = value.float() if hasattr(value, "float") else value.astype("float32")
                value = wide.numpy().astype(jnp.bfloat16)
            else:
                value = value.numpy()
        return as_float_array(name, value).copy()
