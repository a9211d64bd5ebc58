"""A whole-sequence layer, apart from how a library stores parameters and hands out keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arguments import check_dropout, check_flag
from jaxrnn._core.arrays import as_float_array, as_float_type
from jaxrnn._core.weights import Weights
from jaxrnn._network.networks import LSTM, Network, weight_shapes

# From a parameter's name, its role and its shape to the parameter.
# The roles are "kernel", "recurrent_kernel" and "bias".
GetParameter = Callable[[str, str, tuple[int, ...]], Any]
_ROLES = {"w_ih": "kernel", "w_hh": "recurrent_kernel", "w_proj": "recurrent_kernel"}


@dataclasses.dataclass(frozen=True)
class Layer:
    """`options` holds the network's own, and an LSTM's `proj_size` and `peepholes`."""

    network_class: type[Network]
    hidden_size: int
    num_layers: int
    bidirectional: bool
    bias: bool
    dropout: float
    dtype: Any
    options: tuple[tuple[str, Any], ...]

    def network(self, input_size: int, get: GetParameter) -> Network:
        """Checkpoints hold the parameters' names: `w_ih_l0`, `b_hh_l1_reverse` and so on."""
        check_dropout(self.dropout)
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

        def weights(suffix: str, shapes: dict[str, tuple[int, ...]]) -> Weights:
            leaves = {k: get(k + suffix, _ROLES.get(k, "bias"), v) for k, v in shapes.items()}
            return Weights(**leaves)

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
        """A key is drawn only if something will be dropped, and the call brings none."""
        if self.dtype is not None:
            dtype = as_float_type("dtype", self.dtype)
            network, x = jax.tree.map(
                lambda a: jnp.asarray(a, dtype), (network, as_float_array("x", x))
            )
        rate = check_dropout(arguments.pop("dropout", self.dropout))
        if check_flag("deterministic", deterministic) or self.num_layers == 1:
            rate = 0.0
        if rate and arguments.get("key") is None:
            arguments["key"] = next_key()
        return network(x, state, dropout=rate, **arguments)


def input_size_of(x: Any) -> int:
    shape = as_float_array("x", x).shape
    if len(shape) not in (2, 3) or shape[-1] == 0:
        raise ValueError(
            f"x must have shape [B, T, I], [T, B, I] or [T, I] with I > 0, got {shape}"
        )
    return shape[-1]
