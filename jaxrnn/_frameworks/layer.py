"""The part of a whole-sequence layer that is the same in Flax NNX, Flax linen and Haiku.

Each of those modules holds a `Layer`, and supplies only its library's ways to store a parameter and
to draw a random key.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._core.arguments import check_flag, check_rate
from jaxrnn._core.arrays import as_float_array, as_float_type
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import LSTM, Network, weight_shapes

# Such a function returns a parameter, given its name, its role, its shape and how it is drawn. The
# role picks the initialiser: "kernel", "recurrent_kernel", "bias" or "peepholes".
GetParameter = Callable[[str, str, tuple[int, ...], "Draw"], Any]
_ROLES = {
    "w_ih": "kernel",
    "w_hh": "recurrent_kernel",
    "w_proj": "recurrent_kernel",
    "b_ih": "bias",
    "b_hh": "bias",
    "peepholes": "peepholes",
}


class Draw(NamedTuple):
    """How a parameter comes from an initialiser, which is called once for each block."""

    blocks: int  # one for each gate in `w_ih` and `w_hh`; any other parameter is a single block
    is_zero: bool  # `b_ih` takes the whole bias, so `b_hh` starts at zero

    def __call__(self, block: Callable[[int, tuple[int, ...]], Any], shape: tuple[int, ...]) -> Any:
        """Returns the parameter, joined from a call of `block(n, shape)` for each gate `n`.

        A block may be an array inside a pytree, such as a box with a sharding.
        """
        gate = (*shape[:-1], shape[-1] // self.blocks)
        try:
            parts = [block(n, gate) for n in range(self.blocks)]
        except (TypeError, ValueError):
            parts = []
        if not parts or jnp.shape(jax.tree.leaves(parts)[0]) != gate:
            parts = [block(0, shape)]  # it holds a fixed array for the whole parameter
        whole = jax.tree.map(lambda *blocks: jnp.concatenate(blocks, axis=-1), *parts)
        return jax.tree.map(jnp.zeros_like, whole) if self.is_zero else whole


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer's settings, from which it builds and calls a network.

    `options` holds the network's own, and an LSTM's `proj_size` and `peepholes`. Pickles of NNX
    layers hold this class's module, name and fields.
    """

    network_class: type[Network]
    hidden_size: int
    num_layers: int
    bidirectional: bool
    bias: bool
    dropout: float
    dtype: Any
    options: tuple[tuple[str, Any], ...]
    recurrent_dropout: float = 0.0

    def network(self, input_size: int, get: GetParameter) -> Network:
        """Returns the network whose weights are the parameters that `get` gives.

        Checkpoints hold the parameters' names: `w_ih_l0`, `b_hh_l1_reverse` and so on.
        """
        check_rate("dropout", self.dropout)
        check_rate("recurrent_dropout", self.recurrent_dropout)
        options = dict(self.options)
        extras = ("proj_size", "peepholes") if self.network_class is LSTM else ()
        shapes = weight_shapes(
            self.network_class,
            input_size,
            self.hidden_size,
            self.num_layers,
            self.bidirectional,
            self.bias,
            **{name: options.pop(name) for name in extras if name in options},
        )

        def parameter(name: str, suffix: str, shape: tuple[int, ...]) -> Any:
            # A bias is drawn whole, so that its initialiser can pick out a gate by position.
            blocks = shape[-1] // self.hidden_size if name in ("w_ih", "w_hh") else 1
            return get(name + suffix, _ROLES[name], shape, Draw(blocks, name == "b_hh"))

        def weights(suffix: str, shapes: dict[str, tuple[int, ...]]) -> Weights:
            return Weights(**{name: parameter(name, suffix, s) for name, s in shapes.items()})

        layers = tuple(
            tuple(weights(f"_l{n}{'_reverse' * d}", one) for d, one in enumerate(layer))
            for n, layer in enumerate(shapes)
        )
        return self.network_class(layers, **options)

    def call(
        self,
        network: Network,
        x: Any,
        state: Any,
        deterministic: bool,
        next_key: Callable[[], jax.Array],
        arguments: dict[str, Any],
    ) -> tuple[jax.Array, Any]:
        """Calls the network with the layer's type and dropout rates, and returns `(y, state)`.

        `next_key` is called only if something will be dropped and the call brings no key.
        """
        network, x = self._cast(network, x)
        names = ("dropout", "recurrent_dropout")
        rates = {name: check_rate(name, arguments.pop(name, getattr(self, name))) for name in names}
        if self.num_layers == 1:
            del rates["dropout"]
        if not check_flag("deterministic", deterministic):
            arguments |= {name: rate for name, rate in rates.items() if rate is not None}
        if arguments.keys() & names and arguments.get("key") is None:
            arguments["key"] = next_key()
        return network(x, state, **arguments)

    def step(
        self, network: Network, x: Any, state: Any, arguments: dict[str, Any]
    ) -> tuple[jax.Array, Any]:
        network, x = self._cast(network, x)
        return network.step(x, state, **arguments)

    def initial_state(self, batch_size: int | None, dtype: Any, param_dtype: Any) -> Any:
        """Returns the zero state. It needs no parameters, since only their shapes matter."""
        own = as_float_type("dtype", param_dtype if self.dtype is None else self.dtype)
        shapes = self.network(1, lambda _, __, shape, ___: jax.ShapeDtypeStruct(shape, own))
        return shapes.initial_state(batch_size, dtype)

    def _cast(self, network: Network, x: Any) -> tuple[Network, Any]:
        """Returns the network and `x` cast to the layer's `dtype`, if it has one."""
        if self.dtype is None:
            return network, x
        dtype = as_float_type("dtype", self.dtype)
        return jax.tree.map(lambda a: jnp.asarray(a, dtype), (network, as_float_array("x", x)))


def input_size_of(x: Any, one_step: bool = False) -> int:
    """Returns the width I of a layer's input, after checking its rank."""
    shape = as_float_array("x", x).shape
    if len(shape) + one_step not in (2, 3) or shape[-1] == 0:
        shapes = "[B, I] or [I]" if one_step else "[B, T, I], [T, B, I] or [T, I]"
        raise ValueError(f"x must have shape {shapes} with I > 0, got {shape}")
    return shape[-1]
