"""Layers for Flax NNX, and drop-ins for its `RNN` and `Bidirectional`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks import flax_cells
from jaxrnn._frameworks.flax_cells import Dense, FlaxCell, Unmapped, require
from jaxrnn._frameworks.layer import Draw, Layer
from jaxrnn._fuse.fusion import fuse
from jaxrnn._network import networks

with needs_extra("flax"):
    from flax import nnx
    from flax.nnx.nn import dtypes

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]

_KERNEL_INIT = nnx.initializers.lecun_normal()


class _Layer(nnx.Module):
    """A stack of recurrent layers over whole sequences.

    Args:
        in_features: I, the width of the input.
        hidden_features: H, the number of units.
        num_layers, bidirectional: As in a network's `init`.
        use_bias: Whether there are biases.
        dropout, recurrent_dropout: As in a network's call. Keys come from a fork of `rngs.dropout`.
        deterministic: Turns dropout off. `eval()` and `train()` set it, and a call may override it.
        dtype: The type to compute in; by default, the promoted type of input and parameters.
        param_dtype: The parameters' type.
        kernel_init: For `w_ih`. A matrix's initialiser draws each gate's block by itself.
        recurrent_kernel_init: For `w_hh` and `w_proj`.
        bias_init: For the sum of the two biases. It gets the whole `[G*H]` shape.
        rngs: For the parameters, and for dropout.
        **options: The network's options, and an LSTM's `proj_size` and `peepholes`.
    """

    _network_class: ClassVar[type[networks.Network]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Callable[..., Any] = _KERNEL_INIT,
        recurrent_kernel_init: Callable[..., Any] = flax_cells.orthogonal,
        bias_init: Callable[..., Any] = nnx.initializers.zeros,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.deterministic = deterministic
        self._layer = Layer(
            self._network_class,
            hidden_features,
            num_layers,
            bidirectional,
            use_bias,
            dropout,
            dtype,
            tuple(sorted(options.items())),
            recurrent_dropout,
        )
        param_dtype = as_float_type("param_dtype", param_dtype)
        inits = {
            "kernel": kernel_init,
            "recurrent_kernel": recurrent_kernel_init,
            "bias": bias_init,
            "peepholes": nnx.initializers.zeros,
        }

        def create(name: str, role: str, shape: tuple[int, ...], draw: Draw) -> None:
            key = rngs.params()

            def block(n: int, shape: tuple[int, ...]) -> nnx.Param:
                return nnx.Param(inits[role](jax.random.fold_in(key, n), shape, param_dtype))

            setattr(self, name, draw(block, shape))

        self._layer.network(in_features, create)
        drops = recurrent_dropout or (dropout and num_layers > 1)
        self.rngs = rngs.dropout.fork() if drops else nnx.data(None)

    def __call__(
        self,
        x: Any,
        state: Any = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> tuple[jax.Array, Any]:
        """Takes a network's arguments, and returns `(y, state)`. `rngs` replaces its own."""

        def next_key() -> jax.Array:
            stream = self.rngs if rngs is None else rngs.dropout
            if stream is None:
                raise ValueError(
                    "dropout needs rngs or a key: this layer was built without dropout"
                )
            return stream()

        deterministic = self.deterministic if deterministic is None else deterministic
        return self._layer.call(self._network(), x, state, deterministic, next_key, arguments)

    def step(self, x: Any, state: Any = None, **arguments: Any) -> tuple[jax.Array, Any]:
        """As a network's `step`. Nothing is dropped."""
        return self._layer.step(self._network(), x, state, arguments)

    def initial_state(self, batch_size: int | None = None, dtype: Any = None) -> Any:
        """As a network's `initial_state`."""
        return self._layer.initial_state(batch_size, dtype, vars(self)["w_hh_l0"].dtype)

    def _network(self) -> networks.Network:
        return self._layer.network(self.in_features, lambda name, *_: getattr(self, name)[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class LSTM(_Layer):
    """`jaxrnn.LSTM` as a module: `y, (h, c) = LSTM(12, 64, rngs=rngs)(x, lengths=lengths)`."""

    _network_class = networks.LSTM


class GRU(_Layer):
    """`jaxrnn.GRU` as a module: `y, h = GRU(12, 64, rngs=rngs)(x, lengths=lengths)`."""

    _network_class = networks.GRU


class SimpleRNN(_Layer):
    """`jaxrnn.SimpleRNN` as a module: `y, h = SimpleRNN(12, 64, rngs=rngs)(x)`."""

    _network_class = networks.SimpleRNN


# Each cell's dense layers for the input, and for the state.
_FUSED = (["dense_i"], ["dense_h"])
_DENSE_LAYERS: dict[type, tuple[list[str], list[str]]] = {
    nnx.LSTMCell: (["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    nnx.OptimizedLSTMCell: _FUSED,
    nnx.GRUCell: _FUSED,
    nnx.SimpleCell: _FUSED,
}


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with the same arguments and state, on jaxrnn's kernels.

    `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` and `SimpleCell` with their default activations, or
    `SimpleCell` with ReLU, run as networks. Their outputs beyond `seq_lengths` are zeros, and an
    empty row keeps its carry. Anything else runs Flax's own loop under `fuse`.
    """

    @functools.wraps(nnx.RNN.__call__, assigned=(), updated=())
    def __call__(self, inputs: jax.Array, *, rngs: Any = None, **arguments: Any) -> Any:
        """As `flax.nnx.RNN`'s call."""

        def make_carry(shape: tuple[int, ...]) -> Any:
            stream = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs
            return self.cell.initialize_carry(shape, self.rngs if stream is None else stream)

        with contextlib.suppress(Unmapped):
            return flax_cells.unroll(self, _cell_in(self), make_carry, inputs, **arguments)
        return fuse(nnx.RNN.__call__)(self, inputs, rngs=rngs, **arguments)


class Bidirectional(nnx.Bidirectional):
    """`flax.nnx.Bidirectional`. It uses the kernels if its halves are this module's `RNN`."""


def _cell_in(rnn: RNN) -> FlaxCell:
    """Only if it holds exactly the layers that Flax is known to call."""
    cell: Any = rnn.cell
    is_shared = all(axis in (None, nnx.Carry) for axis in rnn.state_axes.values())
    require(type(cell) in _DENSE_LAYERS and is_shared)
    names = _DENSE_LAYERS[type(cell)]
    layers = _held(cell)
    require(layers.keys() == {*names[0], *names[1]} and all(map(_is_plain_linear, layers.values())))
    dtype, *others = {layer.dtype for layer in layers.values()}
    require(not others)

    def dense(layer: nnx.Linear) -> Dense:
        return Dense(layer.kernel[...], None if layer.bias is None else layer.bias[...])

    from_x, from_h = ([dense(layers[name]) for name in side] for side in names)
    return FlaxCell(cell, cell.hidden_features, dtype, from_x, from_h)


def _held(module: nnx.Module) -> dict[str, Any]:
    """Its own modules and variables, but for its random keys."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, nnx.Module | nnx.Variable) and name != "rngs"
    }


def _is_plain_linear(layer: Any) -> bool:
    return (
        type(layer) is nnx.Linear
        and _held(layer).keys() == ({"kernel", "bias"} if layer.use_bias else {"kernel"})
        and layer.dot_general is jax.lax.dot_general
        and layer.promote_dtype is dtypes.promote_dtype
        and layer.precision is None
        and getattr(layer, "preferred_element_type", None) is None
    )
