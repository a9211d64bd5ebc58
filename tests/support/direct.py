"""A one-layer LSTM through a vendor's custom calls, with none of the package around them."""

import functools

import jax
import numpy as np
import oracle
from cases import case, cast

CASE = case("lstm")
NAMES = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
NONE, RAGGED, FULL = (np.array(values, np.int32) for values in ([], [2, 1, 5], [5, 5, 5]))
ATTRIBUTES = {"cudnn": {"algorithms": "", "allow_tf32": True}, "miopen": {}}
# Where each of i, f, g and o is in the vendor's weights.
GATE_PLACES = {"cudnn": [0, 1, 2, 3], "miopen": [0, 1, 3, 2]}


def floats(*shape):
    return np.zeros(shape, np.float32)


def buffers(direction, dtype="float32"):
    """The operands and results of a valid call."""
    w = np.concatenate([CASE.weights[name].ravel() for name in NAMES])
    w, x, (h, c), y = cast((w, CASE.x.swapaxes(0, 1), CASE.state, np.ones((5, 3, 7))), dtype)
    reserve = np.zeros(8192, np.uint8)
    operands = {"w": w, "x": x, "h0": h, "c0": c, "lengths": NONE}
    if direction == "forward":
        return operands, {"y": y, "h": h, "c": c, "reserve": reserve}
    operands |= {"y": y, "reserve": reserve, "dy": y, "dh": h, "dc": c}
    return operands, {"dw": w, "dx": x, "dh0": h, "dc0": c, "spent_reserve": reserve}


def ffi(vendor, direction, dtype="float32", aliased=True, target=None, **changes):
    """Calls a target with valid buffers and attributes, apart from the changes."""
    attributes = {"cell": "lstm", "known_lengths": NONE} | ATTRIBUTES[vendor]
    operands, results, attributes = (
        {name: changes.get(name, value) for name, value in group.items()}
        for group in (*buffers(direction, dtype), attributes)
    )
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results.values()]
    aliases = {6: 4} if direction == "backward" and aliased else {}
    target = target or f"jaxrnn_{vendor}_{direction}_v1"
    call = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)
    outputs = jax.block_until_ready(call(*operands.values(), **attributes))
    return dict(zip(results, outputs, strict=True))


@functools.partial(jax.jit, static_argnames=("vendor", "algorithms", "dtype"))
def _both_calls(vendor, lengths, algorithms="", dtype="float32"):
    options = {"lengths": lengths, "algorithms": algorithms, "dtype": dtype}
    out = ffi(vendor, "forward", **options)
    gradients = ffi(vendor, "backward", y=out["y"], reserve=out["reserve"], **options)
    return [out[name] for name in "yhc"] + [gradients[name] for name in ("dw", "dx", "dh0", "dc0")]


def train(*args, **options):
    return jax.block_until_ready(_both_calls(*args, **options))


@functools.cache
def expected(vendor):
    """What `train` gives on full rows."""

    def run(w, x, h, c):
        parts = oracle.np.split(w, np.cumsum([CASE.weights[name].size for name in NAMES[:-1]]))
        named = {
            name: part.reshape(4, -1)[GATE_PLACES[vendor]].reshape(CASE.weights[name].shape)
            for name, part in zip(NAMES, parts, strict=True)
        }
        y, (h, c) = oracle.run("lstm", named, x.swapaxes(0, 1), (h, c))
        return y.swapaxes(0, 1), h, c

    names = "w", "x", "h0", "c0", "dy", "dh", "dc"
    arrays = [buffers("backward", "float64")[0][name] for name in names]
    outputs, gradients = oracle.with_gradients(run, arrays[:4], arrays[4:])
    return *outputs, *gradients
