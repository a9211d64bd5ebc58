"""Layers for Flax linen, and drop-ins for its `RNN` and `Bidirectional`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.cell import Activation
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks import flax_cells
from jaxrnn._frameworks.fused import Unfusable, require
from jaxrnn._frameworks.layer import Draw, Layer, input_size_of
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
        kernel_init: For `w_ih`. Every initialiser draws each gate's block by itself.
        recurrent_kernel_init: For `w_hh` and `w_proj`.
        bias_init: For the sum of the two biases, and for the peepholes.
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
    repeat_on_skip: bool = dataclasses.field(default=False, kw_only=True)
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
                init = getattr(self, f"{role}_init")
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


# The gates that name each cell's dense layers, after "i" for the input or "h" for the state.
_GATES: dict[type, Any] = {
    nn.LSTMCell: "ifgo",
    nn.OptimizedLSTMCell: "ifgo",
    nn.GRUCell: "rzn",
    nn.SimpleCell: [""],
}
_SCAN_SETTINGS = ("variable_axes", "variable_broadcast", "variable_carry", "split_rngs")


class RNN(nn.RNN):
    """`flax.linen.RNN`, with the same arguments and parameters, on jaxrnn's kernels.

    It fuses `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` and `SimpleCell` with their default
    activations, or `SimpleCell` with ReLU. Anything else, a subclass included, runs Flax's loop.

    Where it fuses, outputs beyond `seq_lengths` are zeros, and an empty row keeps its carry.
    """

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: Any = None,
        init_key: Any = None,
        seq_lengths: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> Any:
        """As `flax.linen.RNN`'s call."""
        overrides: dict[str, Any] = {
            "return_carry": return_carry,
            "time_major": time_major,
            "reverse": reverse,
            "keep_order": keep_order,
        }

        def make_carry(shape: tuple[int, ...]) -> Any:
            return self.cell.initialize_carry(
                jax.random.key(0) if init_key is None else init_key, shape
            )

        with contextlib.suppress(Unfusable):
            network, order = _network_in(self), flax_cells.Order.of(self, overrides)
            return flax_cells.unroll(
                network, self.cell.dtype, inputs, initial_carry, make_carry, seq_lengths, order
            )
        return super().__call__(
            inputs,
            initial_carry=initial_carry,
            init_key=init_key,
            seq_lengths=seq_lengths,
            **overrides,
        )


class Bidirectional(nn.Bidirectional):
    """`flax.linen.Bidirectional`. It uses the kernels if its halves are this module's `RNN`."""


def _network_in(rnn: RNN) -> networks.Network:
    cell = rnn.cell
    require(type(cell) in _GATES and not rnn.is_initializing())  # Flax's loop makes the parameters
    # An interceptor can make a cell do anything. Flax has no public way to ask for them.
    require(not getattr(nn.module, "_global_interceptor_stack", True))
    defaults = {f.name: f.default for f in dataclasses.fields(nn.RNN) if f.name in _SCAN_SETTINGS}
    require(all(getattr(rnn, name) == default for name, default in defaults.items()))
    parameters = nn.meta.unbox(cell.variables.get("params", {}))

    def dense_layers(side: str) -> list[flax_cells.Dense]:
        found = [parameters.get(side + gate, {}) for gate in _GATES[type(cell)]]
        require(all("kernel" in layer for layer in found))
        return [flax_cells.Dense(layer["kernel"], layer.get("bias")) for layer in found]

    return flax_cells.network_of(cell, dense_layers("i"), dense_layers("h"))
