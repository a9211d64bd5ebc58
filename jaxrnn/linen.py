"""Layers for Flax linen, and drop-ins for its `RNN` and `Bidirectional`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.cell import Activation
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks import flax_cells
from jaxrnn._frameworks.flax_cells import Dense, FlaxCell, Unmapped, require
from jaxrnn._frameworks.layer import Draw, Layer, input_size_of
from jaxrnn._fuse.fusion import fuse
from jaxrnn._network import networks

with needs_extra("flax"):
    import flax.linen as nn

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


class _Layer(nn.Module):
    """A stack of recurrent layers over whole sequences.

    Attributes:
        features: H, the number of units.
        num_layers, bidirectional: As in a network's `init`.
        use_bias: Whether there are biases.
        dropout, recurrent_dropout: As in a network's call. Keys come from `rng_collection`.
        deterministic: Turns dropout off, unless the call says otherwise.
        dtype: The type to compute in; by default, the promoted type of input and parameters.
        param_dtype: The parameters' type.
        kernel_init: For `w_ih`. A matrix's initialiser draws each gate's block by itself.
        recurrent_kernel_init: For `w_hh` and `w_proj`.
        bias_init: For the sum of the two biases. It gets the whole `[G*H]` shape.
        reverse, activation, gate_clip, repeat_on_skip: The network's options, as are a subclass's
            attributes.
    """

    _network_class: ClassVar[type[networks.Network]]
    _options: ClassVar[tuple[str, ...]] = (
        "reverse",
        "activation",
        "gate_clip",
        "repeat_on_skip",
        "recurrent_dropout",
    )

    features: int
    num_layers: int = 1
    bidirectional: bool = False
    use_bias: bool = True
    dropout: float = 0.0
    deterministic: bool = False
    rng_collection: str = "dropout"
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: Callable[..., Any] = nn.initializers.lecun_normal()
    recurrent_kernel_init: Callable[..., Any] = flax_cells.orthogonal
    bias_init: Callable[..., Any] = nn.initializers.zeros_init()
    reverse: bool = False
    activation: str | Activation = "tanh"
    gate_clip: float | None = None
    repeat_on_skip: bool | str = dataclasses.field(default=False, kw_only=True)
    recurrent_dropout: float = dataclasses.field(default=0.0, kw_only=True)

    def __call__(
        self, x: Any, state: Any = None, *, deterministic: bool | None = None, **arguments: Any
    ) -> tuple[jax.Array, Any]:
        """Takes a network's arguments, and returns `(y, state)`."""
        deterministic = self.deterministic if deterministic is None else deterministic
        network, next_key = self._network(input_size_of(x)), self._next_key
        return self._layer().call(network, x, state, deterministic, next_key, arguments)

    def step(self, x: Any, state: Any = None, **arguments: Any) -> tuple[jax.Array, Any]:
        """As a network's `step`. Nothing is dropped."""
        return self._layer().step(self._network(input_size_of(x, True)), x, state, arguments)

    @nn.nowrap
    def initial_state(self, batch_size: int | None = None, dtype: Any = None) -> Any:
        """As a network's `initial_state`."""
        return self._layer().initial_state(batch_size, dtype, self.param_dtype)

    @nn.nowrap
    def _next_key(self) -> jax.Array:
        return self.make_rng(self.rng_collection)

    @nn.nowrap
    def _layer(self) -> Layer:
        options = {name: getattr(self, name) for name in self._options}
        recurrent_dropout = options.pop("recurrent_dropout")
        return Layer(
            self._network_class,
            self.features,
            self.num_layers,
            self.bidirectional,
            self.use_bias,
            self.dropout,
            self.dtype,
            tuple(options.items()),
            recurrent_dropout,
        )

    @nn.compact
    def _network(self, input_size: int) -> networks.Network:
        dtype = as_float_type("param_dtype", self.param_dtype)

        def parameter(name: str, role: str, shape: tuple[int, ...], draw: Draw) -> Any:
            def initialise(key: jax.Array, shape: tuple[int, ...]) -> Any:
                is_zero = role == "peepholes"
                init = nn.initializers.zeros if is_zero else getattr(self, f"{role}_init")
                return draw(lambda n, block: init(jax.random.fold_in(key, n), block, dtype), shape)

            return self.param(name, initialise, shape)

        return self._layer().network(input_size, parameter)


class LSTM(_Layer):
    """`jaxrnn.LSTM` as a module: `y, (h, c) = LSTM(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.LSTM
    _options = (*_Layer._options, "gate_activation", "proj_size", "peepholes")
    gate_activation: str | Activation = "sigmoid"
    proj_size: int | None = None
    peepholes: bool = False


class GRU(_Layer):
    """`jaxrnn.GRU` as a module: `y, h = GRU(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.GRU
    _options = (*_Layer._options, "gate_activation", "reset_after")
    gate_activation: str | Activation = "sigmoid"
    reset_after: bool = True


class SimpleRNN(_Layer):
    """`jaxrnn.SimpleRNN` as a module: `y, h = SimpleRNN(64, activation="relu")(x)`."""

    _network_class = networks.SimpleRNN


# Each cell's dense layers for the input, and for the state. A "+" marks those with a bias.
_LSTM_LAYERS = ("ii if ig io", "hi+ hf+ hg+ ho+")
_DENSE_LAYERS: dict[type, tuple[str, str]] = {
    nn.LSTMCell: _LSTM_LAYERS,
    nn.OptimizedLSTMCell: _LSTM_LAYERS,
    nn.GRUCell: ("ir+ iz+ in+", "hr hz hn+"),
    nn.SimpleCell: ("i+", "h"),
}
_VARIABLE_SETTINGS = ("variable_axes", "variable_broadcast", "variable_carry")


class RNN(nn.RNN):
    """`flax.linen.RNN`, with the same arguments and parameters, on jaxrnn's kernels.

    `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` and `SimpleCell` with their default activations, or
    `SimpleCell` with ReLU, run as networks. Their outputs beyond `seq_lengths` are zeros, and an
    empty row keeps its carry. Anything else runs Flax's own loop under `fuse`.
    """

    @functools.wraps(nn.RNN.__call__, assigned=(), updated=())
    def __call__(self, inputs: jax.Array, *, init_key: Any = None, **arguments: Any) -> Any:
        """As `flax.linen.RNN`'s call."""

        def make_carry(shape: tuple[int, ...]) -> Any:
            key = jax.random.key(0) if init_key is None else init_key
            return self.cell.initialize_carry(key, shape)

        with contextlib.suppress(Unmapped):
            return flax_cells.unroll(self, _cell_in(self), make_carry, inputs, **arguments)
        call = inspect.unwrap(nn.RNN.__call__)  # this call has been intercepted and captured
        # Nothing that `fuse` traces may stay in a module: not a variable, nor what `setup` makes.
        if _are_default(self, *_VARIABLE_SETTINGS) and not self.is_mutable_collection("params"):
            dir(self.cell)  # runs its `setup`
            call = fuse(call)
        return call(self, inputs, init_key=init_key, **arguments)


class Bidirectional(nn.Bidirectional):
    """`flax.linen.Bidirectional`. It uses the kernels if its halves are this module's `RNN`."""


def _are_default(rnn: RNN, *settings: str) -> bool:
    fields = (field for field in dataclasses.fields(nn.RNN) if field.name in settings)
    return all(getattr(rnn, field.name) == field.default for field in fields)


def _cell_in(rnn: RNN) -> FlaxCell:
    """Only if its parameters are exactly those that Flax is known to read."""
    cell = rnn.cell
    require(type(cell) in _DENSE_LAYERS and _are_default(rnn, *_VARIABLE_SETTINGS, "split_rngs"))
    require(not rnn.is_initializing())  # Flax's loop makes the parameters
    # An interceptor can make a cell do anything. Flax has no public way to ask for them; should
    # this name move, `fuse` serves every call.
    require(not getattr(nn.module, "_global_interceptor_stack", True))
    unread = dict(nn.meta.unbox(cell.variables.get("params", {})))

    def dense(name: str) -> Dense:
        layer = unread.pop(name.rstrip("+"), None)
        wanted = {"kernel", "bias"} if name.endswith("+") else {"kernel"}
        require(isinstance(layer, Mapping) and layer.keys() == wanted)
        return Dense(layer["kernel"], layer.get("bias"))

    from_x, from_h = (list(map(dense, names.split())) for names in _DENSE_LAYERS[type(cell)])
    require(not unread)
    return FlaxCell(cell, cell.features, cell.dtype, from_x, from_h)
