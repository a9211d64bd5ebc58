"""Checks the arguments of a network's call, and collects them in an `Arguments`.

Each `check_` function raises a `TypeError` or `ValueError` that names the argument at fault. The
checks read shapes, types and concrete values, and compute nothing on a device.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._core.arrays import (
    Dimension,
    as_array,
    as_float_array,
    check_shape,
    concrete,
    promoted_type,
)
from jaxrnn._core.backend import Case
from jaxrnn._core.cell import Cell
from jaxrnn._core.stack import RepeatOnSkip, State, static
from jaxrnn._core.weights import Layers, Sizes, check_layers, variants


@jax.tree_util.register_static
class KnownRate(float):
    """A dropout rate that is known while tracing.

    It is static, so it becomes a constant of the program. A plain float would be sent to the device
    at each call.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    """The checked arguments of a network's call, still in the user's layout and types."""

    layers: Layers
    x: jax.Array
    state: State | None
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None
    key: jax.Array | None
    # Each rate is a `KnownRate`, a traced scalar, or None where it is known to be 0.
    dropout: Any
    recurrent_dropout: Any
    cell: Cell = static()
    reverse: bool = static()
    sizes: Sizes = static()
    dtype: np.dtype = static()
    precision: Any = static()
    axes: str = static()  # the axes of `x` before its last: "BT", "TB", "T", "B" or ""
    all_states: bool = static()
    repeat_on_skip: RepeatOnSkip = static()

    def placed(self) -> tuple[Any, ...]:
        """Returns the arrays that tell which device the call is for."""
        return self.x, self.layers[0][0].w_hh, *(self.state or ())

    def case(self) -> Case:
        """Returns the description of this call from which its back end is chosen."""
        size = dict(zip(self.axes, self.x.shape, strict=False))
        given = ("lengths", "mask", "resets")
        flags = tuple(name for name in given if getattr(self, name) is not None)
        may_skip = self.lengths is not None or self.mask is not None
        extras = {
            "all_states": self.all_states,
            "recurrent_dropout": self.recurrent_dropout is not None,
            "repeat_on_skip": bool(self.repeat_on_skip) and may_skip,
            "w_ih=None": self.layers[0][0].w_ih is None,
        }
        return Case(
            operation="network",
            dtype=self.dtype,
            cell=self.cell,
            sizes=self.sizes,
            variants=variants(self.cell, self.layers),
            precision=self.precision,
            steps=size.get("T", 1),
            batch=size.get("B", 1),
            flags=flags,
            extras=tuple(name for name, is_asked in extras.items() if is_asked),
            lengths=self.lengths,
        )


def check_flag(name: str, value: Any) -> bool:
    """Returns `value` as a Python bool, and raises unless it is a Python or NumPy bool."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_repeat_on_skip(value: Any) -> RepeatOnSkip:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value == "after_first":
        return "after_first"
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"repeat_on_skip must be True, False or 'after_first', got {value!r}")


def check_key(key: Any) -> None:
    """Raises unless `key` is a single random key, either typed or a raw uint32 array."""
    try:
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        single = (key if typed else jax.eval_shape(jax.random.wrap_key_data, key)).shape == ()
    except (AttributeError, TypeError):
        single = False
    if not single:
        raise TypeError(f"key must be one key from jax.random.key, got {key!r}")


def check_network(cell: Cell, reverse: bool, layers: Any) -> tuple[Layers, Sizes]:
    """Returns a network's checked layers and their sizes."""
    layers, sizes = check_layers(layers, cell)
    if reverse and sizes.directions == 2:
        raise ValueError("reverse must be False in a bidirectional network, got True")
    return layers, sizes


def check_arguments(
    cell: Cell,
    layers: Any,
    x: Any,
    state: Any = None,
    *,
    reverse: bool = False,
    repeat_on_skip: RepeatOnSkip = False,
    one_step: bool = False,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    time_major: Any = False,
    dropout: Any = 0.0,
    recurrent_dropout: Any = 0.0,
    key: Any = None,
    all_states: Any = False,
    precision: Any = None,
) -> Arguments:
    """Returns the checked arguments of a call, which `Network.__call__` documents.

    With `one_step` they are those of `Network.step`, whose `x` has no time axis.
    """
    layers, sizes = check_network(cell, reverse, layers)
    if one_step and (reverse or sizes.directions == 2):
        kind = "has reverse=True" if reverse else "is bidirectional"
        raise ValueError(f"step needs a network that reads only forwards, but this one {kind}")
    x = as_float_array("x", x)
    batched = "B"
    if not one_step:
        batched = "TB" if check_flag("time_major", time_major) else "BT"
    # The rank of `x` tells whether it has a batch axis.
    layouts = {len(axes) + 1: axes for axes in (batched, batched.replace("B", ""))}
    if x.ndim not in layouts or x.shape[-1] != sizes.input:
        shapes = " or ".join(_format_axes(axes + "I") for axes in layouts.values())
        why = "as in w_ih" if layers[0][0].w_ih is not None else "= directions*G*H, as w_ih is None"
        raise ValueError(f"x must have shape {shapes}, with I = {sizes.input} {why}, got {x.shape}")
    axes = layouts[x.ndim]
    size = dict(zip(axes, x.shape, strict=False))
    batch = (size["B"],) if "B" in size else ()
    dropout = check_rate("dropout", dropout)
    recurrent_dropout = check_rate("recurrent_dropout", recurrent_dropout)
    drops = dropout is not None or recurrent_dropout is not None
    if key is not None:
        check_key(key)
    elif drops:
        name = "recurrent_dropout" if dropout is None else "dropout"
        raise ValueError(f"{name} that can be above 0 needs a key, got key=None")
    leaves = (a for layer in layers for w in layer for a in vars(w).values() if a is not None)
    return Arguments(
        layers=layers,
        x=x,
        state=_check_state(state, cell, sizes, batch),
        lengths=_check_lengths(lengths, batch, size.get("T", 1)),
        mask=_check_booleans("mask", mask, x.shape[:-1], axes),
        resets=_check_booleans("resets", resets, x.shape[:-1], axes),
        key=key if drops else None,
        dropout=dropout,
        recurrent_dropout=recurrent_dropout,
        cell=cell,
        reverse=bool(reverse),
        sizes=sizes,
        dtype=promoted_type([x.dtype, *(leaf.dtype for leaf in leaves)]),
        precision=check_precision(precision),
        axes=axes,
        all_states=check_flag("all_states", all_states),
        repeat_on_skip=check_repeat_on_skip(repeat_on_skip),
    )


def _format_axes(axes: str) -> str:
    """Returns axes as a message shows them: "BT" becomes "[B, T]"."""
    return f"[{', '.join(axes)}]"


def _check_state(
    state: Any, cell: Cell, sizes: Sizes, batch: tuple[Dimension, ...]
) -> State | None:
    """Returns the state as a tuple of checked arrays, or None if the call gave none."""
    if state is None:
        return None
    if len(cell.states) == 1:
        parts = {"state": state}
    elif isinstance(state, tuple | list) and len(state) == 2:
        parts = {f"state {name}": part for name, part in zip(cell.states, state, strict=True)}
    else:
        came = f"{len(state)} items" if isinstance(state, tuple | list) else type(state).__name__
        raise TypeError(f"state must be a pair (h, c) for an LSTM, got {came}")
    arrays = {name: as_float_array(name, part) for name, part in parts.items()}
    meaning = "[layers*directions, B, width]" if batch else "[layers*directions, width]"
    for (name, array), width in zip(arrays.items(), sizes.state_widths(cell), strict=True):
        check_shape(name, array, (sizes.layers * sizes.directions, *batch, width), meaning)
    return tuple(arrays.values())


def _check_lengths(lengths: Any, batch: tuple[Dimension, ...], steps: Dimension) -> Any:
    """Returns the checked lengths, or None if there are none or the batch is empty.

    Their range is checked only if their values can be read. Traced ones are clamped later.
    """
    if lengths is None:
        return None
    lengths = as_array("lengths", lengths)
    check_shape("lengths", lengths, batch, "[B]" if batch else "[]")
    if batch == (0,):
        return None
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    values = concrete(lengths)
    if values is None:
        return lengths
    limit = np.iinfo(np.int32).max if jax.export.is_symbolic_dim(steps) else steps
    for extreme in (int(values.min()), int(values.max())):
        if not 0 <= extreme <= limit:
            raise ValueError(f"lengths must lie in 0..T = 0..{steps}, got {extreme}")
    return lengths if isinstance(lengths, jax.Array) else values.astype(np.int32)


def _check_booleans(name: str, flags: Any, shape: tuple[Dimension, ...], axes: str) -> Any:
    """Returns a checked mask or resets, which may also be given as the numbers 0 and 1."""
    if flags is None:
        return None
    flags = as_array(name, flags)
    check_shape(name, flags, tuple(shape), _format_axes(axes))
    if flags.dtype == bool:
        return flags
    if not any(jnp.issubdtype(flags.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"{name} must be booleans, or numbers 0 and 1, got {flags.dtype}")
    values = concrete(flags)
    if values is not None and (others := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"{name} must be booleans, or numbers 0 and 1, got {others[0]}")
    return flags != 0 if isinstance(flags, np.ndarray) else flags


def check_rate(name: str, rate: Any) -> Any:
    """Returns a dropout rate as a `KnownRate` or a traced scalar, or None if it is 0."""
    if not isinstance(rate, float):
        rate = as_array(name, rate)
        if rate.shape or rate.dtype.kind in "bc":
            raise TypeError(f"{name} must be one real number, got {rate.dtype}{list(rate.shape)}")
        if concrete(rate) is None:
            return rate
    if not 0 <= float(rate) < 1:
        raise ValueError(f"{name} must lie in [0, 1), got {rate}")
    return KnownRate(rate) if rate else None


def check_precision(precision: Any) -> Any:
    """Returns the precision as JAX stores it: a pair of `lax.Precision`, or a dot algorithm."""
    # The default is fixed now: derivative rules and lowerings may run outside the user's context.
    default = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    chosen = default if precision is None else precision
    try:
        return _canonical_precision(tuple(chosen) if isinstance(chosen, list) else chosen)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be what jnp.dot takes, such as 'highest', got {precision!r}"
        ) from None


@functools.cache
def _canonical_precision(precision: Any) -> Any:
    """Reads the canonical form off a traced product, as JAX has no public function for it."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    dot = functools.partial(lax.dot, precision="default" if precision is None else precision)
    equations = jax.make_jaxpr(dot)(vector, vector).eqns
    canonical = next(e.params["precision"] for e in equations if "precision" in e.params)
    return canonical or (lax.Precision.DEFAULT,) * 2
