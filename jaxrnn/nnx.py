"""Layers for Flax NNX, and drop-ins for its `RNN` and `Bidirectional`."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks.initialisers import orthogonal
from jaxrnn._frameworks.layer import Draw, Layer
from jaxrnn._fuse.fusion import fuse
from jaxrnn._network import networks

with needs_extra("flax"):
    from flax import nnx

__all__ = ["GRU", "LSTM", "RNN", "Bidirectional", "SimpleRNN"]

_KERNEL_INIT = nnx.initializers.lecun_normal()


class _NnxLayer(nnx.Module):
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
        recurrent_kernel_init: Callable[..., Any] = orthogonal,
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
        """Runs one step without dropout, and takes the arguments of a network's `step`."""
        return self._layer.step(self._network(), x, state, arguments)

    def initial_state(self, batch_size: int | None = None, dtype: Any = None) -> Any:
        """Returns the zero state, as a network's `initial_state` does."""
        return self._layer.initial_state(batch_size, dtype, vars(self)["w_hh_l0"].dtype)

    def _network(self) -> networks.Network:
        return self._layer.network(self.in_features, lambda name, *_: getattr(self, name)[...])

    def set_view(self, deterministic: bool | None = None) -> None:
        """Sets the layer's mode. `nnx.view` calls this.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class LSTM(_NnxLayer):
    """`jaxrnn.LSTM` as a module: `y, (h, c) = LSTM(12, 64, rngs=rngs)(x, lengths=lengths)`."""

    _network_class = networks.LSTM


class GRU(_NnxLayer):
    """`jaxrnn.GRU` as a module: `y, h = GRU(12, 64, rngs=rngs)(x, lengths=lengths)`."""

    _network_class = networks.GRU


class SimpleRNN(_NnxLayer):
    """`jaxrnn.SimpleRNN` as a module: `y, h = SimpleRNN(12, 64, rngs=rngs)(x)`."""

    _network_class = networks.SimpleRNN


class RNN(nnx.RNN):
    """`flax.nnx.RNN` under `fuse`, with the same arguments, state and results."""

    __call__ = fuse(nnx.RNN.__call__)


class Bidirectional(nnx.Bidirectional):
    """`flax.nnx.Bidirectional` under `fuse`, with the same arguments, state and results."""

    __call__ = fuse(nnx.Bidirectional.__call__)
