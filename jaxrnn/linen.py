"""Layers for Flax linen, and drop-ins for its `RNN` and `Bidirectional`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.cell import Activation
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks.initialisers import orthogonal
from jaxrnn._frameworks.layer import Draw, Layer, input_size_of
from jaxrnn._fuse.fusion import fuse
from jaxrnn._network import networks

with needs_extra("flax"):
    import flax.linen as nn

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]


class _LinenLayer(nn.Module):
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
    _options: ClassVar[tuple[str, ...]] = ("reverse", "activation", "gate_clip", "repeat_on_skip")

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
    recurrent_kernel_init: Callable[..., Any] = orthogonal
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
        """Runs one step without dropout, and takes the arguments of a network's `step`."""
        return self._layer().step(self._network(input_size_of(x, True)), x, state, arguments)

    @nn.nowrap
    def initial_state(self, batch_size: int | None = None, dtype: Any = None) -> Any:
        """Returns the zero state, as a network's `initial_state` does."""
        return self._layer().initial_state(batch_size, dtype, self.param_dtype)

    @nn.nowrap
    def _next_key(self) -> jax.Array:
        return self.make_rng(self.rng_collection)

    @nn.nowrap
    def _layer(self) -> Layer:
        options = {name: getattr(self, name) for name in self._options}
        return Layer(
            self._network_class,
            self.features,
            self.num_layers,
            self.bidirectional,
            self.use_bias,
            self.dropout,
            self.dtype,
            tuple(options.items()),
            self.recurrent_dropout,
        )

    @nn.compact
    def _network(self, input_size: int) -> networks.Network:
        """Returns the network that this module's parameters make, and creates them in `init`."""
        dtype = as_float_type("param_dtype", self.param_dtype)

        def parameter(name: str, role: str, shape: tuple[int, ...], draw: Draw) -> Any:
            def initialise(key: jax.Array, shape: tuple[int, ...]) -> Any:
                is_zero = role == "peepholes"
                init = nn.initializers.zeros if is_zero else getattr(self, f"{role}_init")
                return draw(lambda n, block: init(jax.random.fold_in(key, n), block, dtype), shape)

            return self.param(name, initialise, shape)

        return self._layer().network(input_size, parameter)


class LSTM(_LinenLayer):
    """`jaxrnn.LSTM` as a module: `y, (h, c) = LSTM(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.LSTM
    _options = (*_LinenLayer._options, "gate_activation", "proj_size", "peepholes")
    gate_activation: str | Activation = "sigmoid"
    proj_size: int | None = None
    peepholes: bool = False


class GRU(_LinenLayer):
    """`jaxrnn.GRU` as a module: `y, h = GRU(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.GRU
    _options = (*_LinenLayer._options, "gate_activation", "reset_after")
    gate_activation: str | Activation = "sigmoid"
    reset_after: bool = True


class SimpleRNN(_LinenLayer):
    """`jaxrnn.SimpleRNN` as a module: `y, h = SimpleRNN(64, activation="relu")(x)`."""

    _network_class = networks.SimpleRNN


def _fused_call(module_class: type[nn.Module]) -> Any:
    """Returns the class's `__call__` under `fuse`, without the wrapper that Flax gave it.

    Flax wraps each method of a subclass again, and an interceptor must see a call only once.
    """
    return fuse(inspect.unwrap(module_class.__call__))


class RNN(nn.RNN):
    """`flax.linen.RNN` under `fuse`, with the same arguments, parameters and results."""

    __call__ = _fused_call(nn.RNN)


class Bidirectional(nn.Bidirectional):
    """`flax.linen.Bidirectional` under `fuse`, with the same arguments, parameters and results."""

    __call__ = _fused_call(nn.Bidirectional)
