"""Layers for Haiku, and drop-ins for its `dynamic_unroll` and `static_unroll`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import as_float_type
from jaxrnn._core.optional import needs_extra
from jaxrnn._frameworks.layer import Draw, Layer, input_size_of
from jaxrnn._fuse.fusion import announcing, fusing
from jaxrnn._fuse.routes import Route
from jaxrnn._network import networks

with needs_extra("haiku"):
    import haiku as hk

__all__ = ["GRU", "LSTM", "SimpleRNN", "dynamic_unroll", "static_unroll"]


class _HaikuLayer(hk.Module):
    """A stack of recurrent layers over whole sequences. Unlike a core, it is batch-major.

    Args:
        hidden_size: H, the number of units.
        num_layers, bidirectional: As in a network's `init`.
        with_bias: Whether there are biases.
        dropout, recurrent_dropout: As in a network's call. Keys come from `hk.next_rng_key`.
        dtype: The type to compute in; by default, the promoted type of input and parameters.
        param_dtype: The parameters' type.
        w_i_init: For `w_ih`; by default `VarianceScaling`. A matrix's initialiser draws each
            gate's block by itself.
        w_h_init: For `w_hh` and `w_proj`; by default `VarianceScaling`.
        b_init: For the sum of the two biases; by default zeros. It gets the whole `[G*H]` shape.
        name: The module's name.
        **options: The network's options, and an LSTM's `proj_size` and `peepholes`.
    """

    _network_class: ClassVar[type[networks.Network]]

    def __init__(
        self,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        with_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        w_i_init: Callable[..., Any] | None = None,
        w_h_init: Callable[..., Any] | None = None,
        b_init: Callable[..., Any] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name=name)
        self.hidden_size = hidden_size
        self._layer = Layer(
            self._network_class,
            hidden_size,
            num_layers,
            bidirectional,
            with_bias,
            dropout,
            dtype,
            tuple(options.items()),
            recurrent_dropout,
        )
        self._param_dtype = as_float_type("param_dtype", param_dtype)
        self._inits = {
            "kernel": w_i_init or hk.initializers.VarianceScaling(),
            "recurrent_kernel": w_h_init or hk.initializers.VarianceScaling(),
            "bias": b_init or jnp.zeros,
            "peepholes": jnp.zeros,
        }

    def __call__(
        self, x: Any, state: Any = None, *, deterministic: bool = False, **arguments: Any
    ) -> tuple[jax.Array, Any]:
        """Takes a network's arguments, and returns `(y, state)`. `deterministic` stops dropout."""
        network = self._network(input_size_of(x))
        return self._layer.call(network, x, state, deterministic, hk.next_rng_key, arguments)

    def step(self, x: Any, state: Any = None, **arguments: Any) -> tuple[jax.Array, Any]:
        """Runs one step without dropout, and takes the arguments of a network's `step`."""
        return self._layer.step(self._network(input_size_of(x, True)), x, state, arguments)

    def initial_state(self, batch_size: int | None = None, dtype: Any = None) -> Any:
        """Returns the zero state, as a network's `initial_state` does."""
        return self._layer.initial_state(batch_size, dtype, self._param_dtype)

    def _network(self, input_size: int) -> networks.Network:
        """Returns the network that this module's parameters make, and creates them in `init`."""

        def parameter(name: str, role: str, shape: tuple[int, ...], draw: Draw) -> jax.Array:
            def initialise(_: Any, dtype: Any) -> jax.Array:
                return draw(lambda _, block: self._inits[role](block, dtype), shape)

            return hk.get_parameter(name, shape, self._param_dtype, init=initialise)

        return self._layer.network(input_size, parameter)


class LSTM(_HaikuLayer):
    """`jaxrnn.LSTM` as a module: `y, (h, c) = LSTM(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.LSTM


class GRU(_HaikuLayer):
    """`jaxrnn.GRU` as a module: `y, h = GRU(64, num_layers=2)(x, lengths=lengths)`."""

    _network_class = networks.GRU


class SimpleRNN(_HaikuLayer):
    """`jaxrnn.SimpleRNN` as a module: `y, h = SimpleRNN(64, activation="relu")(x)`."""

    _network_class = networks.SimpleRNN


def dynamic_unroll(
    core: Any,
    input_sequence: Any,
    initial_state: Any,
    time_major: bool = True,
    reverse: bool = False,
    return_all_states: bool = False,
    unroll: int = 1,
) -> tuple[Any, Any]:
    """Runs `hk.dynamic_unroll` under `fuse`, with the same arguments, parameters and results."""
    settings = time_major, reverse, return_all_states, unroll
    with fusing():
        return hk.dynamic_unroll(core, input_sequence, initial_state, *settings)


def static_unroll(
    core: Any, input_sequence: Any, initial_state: Any, time_major: bool = True
) -> tuple[Any, Any]:
    """Runs `hk.static_unroll` under `fuse`, with the same arguments, parameters and results.

    A core that is made only of Haiku's own modules and JAX's own functions runs as in
    `dynamic_unroll`. Haiku unrolls any other, since its Python may do something else at each step.
    """
    arguments = core, input_sequence, initial_state, time_major
    if reason := _why_no_scan(arguments):
        with announcing(Route("scan", f"Haiku unrolls it in Python: {reason}")):
            jax.lax.iota(jnp.int32, 1)  # an equation for `explain` to find, since there is no loop
    with fusing():
        return (hk.static_unroll if reason else hk.dynamic_unroll)(*arguments)


def _why_no_scan(arguments: tuple[Any, ...]) -> str | None:
    """Returns why `static_unroll` cannot run these arguments as a scan, or None if it can."""
    if not isinstance(arguments[0], hk.Module) or not _is_built_in(arguments[0]):
        return "its core has code that is not Haiku's own. Use `dynamic_unroll` to fuse it"
    if hk.running_init():
        return "`init` is running"
    try:
        with fusing(False):  # Haiku undoes whatever this trial does
            hk.eval_shape(lambda: hk.dynamic_unroll(*arguments))
    except (TypeError, ValueError):  # or the call is at fault, and Haiku will say so again
        return "its state changes its shape or type"
    return None


def _is_built_in(part: Any) -> bool:
    """Returns whether a core, and anything that it holds, runs only Haiku's or JAX's code."""
    if isinstance(part, list | tuple | dict):
        return all(map(_is_built_in, part.values() if isinstance(part, dict) else part))
    if not callable(part):
        return True
    definition = type(part) if isinstance(part, hk.Module) else getattr(part, "func", part)
    library = (getattr(definition, "__module__", None) or "").partition(".")[0]
    # A class or function that another function defines may close over the user's code.
    if library not in ("haiku", "jax") or "<locals>" in getattr(definition, "__qualname__", ""):
        return False
    if isinstance(part, functools.partial):
        return _is_built_in([part.args, part.keywords])
    return library == "jax" or _is_built_in(vars(part))
