"""Haiku's cores over whole sequences. Only for `jaxrnn.haiku`, which checks that Haiku is there."""

import sys
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from jaxrnn._core.weights import Weights
from jaxrnn._frameworks import fused
from jaxrnn._frameworks.fused import Unfusable, are_real_arrays, require
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN

# What `deep_rnn_with_skip_connections` returns.
_SKIP_CONNECTED = hk.DeepRNN.__base__
# Between the cores of a DeepRNN, these act on a whole sequence as they do on each step.
_ELEMENTWISE = (
    jax.nn.relu, jax.nn.tanh, jax.nn.sigmoid, jax.nn.gelu, jax.nn.silu, jax.nn.elu,
    jax.nn.leaky_relu, jax.nn.softplus,
)  # fmt: skip


def unroll(core: Any, inputs: Any, state: Any) -> tuple[jax.Array, Any]:
    """For time-major `inputs`. Raises `Unfusable`."""
    try:
        require(not hk.running_init() and not _is_customised())
        parameters = hk.get_params()
    except ValueError:  # outside a transform
        raise Unfusable from None
    return _unroll(core, parameters, inputs, state, None)


def _is_customised() -> bool:
    """Getters and interceptors, which mixed precision uses too, can make a core do anything.

    Haiku has no public way to ask. Should these names move, nothing is fused.
    """
    stacks = [("haiku._src.base", "param_getter_stack"), ("haiku._src.module", "interceptor_stack")]
    return any(getattr(sys.modules.get(module), name, True) for module, name in stacks)


def _unroll(core: Any, parameters: Any, inputs: Any, state: Any, resets: Any) -> tuple[Any, Any]:
    if type(core) is hk.ResetCore:
        require(isinstance(inputs, tuple | list) and len(inputs) == 2)
        inputs, flags = inputs
        shape = jax.tree.leaves(inputs)[0].shape[:-1]
        require(getattr(flags, "shape", None) in (shape, shape[:1]))
        flags = jax.lax.broadcast_in_dim(jnp.asarray(flags, bool), shape, range(flags.ndim))
        return _unroll(
            core.core, parameters, inputs, state, flags if resets is None else flags | resets
        )
    require(are_real_arrays([inputs]) and inputs.ndim in (2, 3))
    if type(core) in (hk.DeepRNN, _SKIP_CONNECTED):
        return _unroll_deep(core, parameters, inputs, state, resets)
    if type(core) is hk.IdentityCore:
        return inputs, state

    require(type(core) in _NETWORKS)
    is_lstm = type(core) is hk.LSTM
    require(not is_lstm or isinstance(state, hk.LSTMState))
    parts = tuple(state) if is_lstm else (state,)
    require(are_real_arrays(parts))
    require(all(part.shape == (*inputs.shape[1:-1], core.hidden_size) for part in parts))
    try:
        network = _NETWORKS[type(core)](core, parameters)
    except KeyError:  # Haiku has the better message
        raise Unfusable from None
    y, final = fused.run(network, inputs, parts, resets=resets)
    return y, hk.LSTMState(*final) if is_lstm else final[0]


def _unroll_deep(
    core: Any, parameters: Any, inputs: Any, state: Any, resets: Any
) -> tuple[Any, Any]:
    cores = sum(isinstance(layer, hk.RNNCore) for layer in core.layers)
    require(isinstance(state, tuple) and len(state) == cores)
    y, outputs = inputs, []
    finals: list[Any] = []
    for n, layer in enumerate(core.layers):
        if core.skip_connections and n:
            y = jnp.concatenate([inputs, y], axis=-1)
        if isinstance(layer, hk.RNNCore):
            y, final = _unroll(layer, parameters, y, state[len(finals)], resets)
            outputs.append(y)
            finals.append(final)
        else:
            require(type(layer) is hk.Linear or any(layer is known for known in _ELEMENTWISE))
            y = layer(y)
    return jnp.concatenate(outputs, axis=-1) if core.skip_connections else y, tuple(finals)


def _lstm(core: Any, parameters: Any) -> Network:
    """Haiku has one matrix, in the order i, g, f, o, and adds 1 to f."""

    def reordered(array: jax.Array, forget_offset: int | None = None) -> jax.Array:
        i, g, f, o = jnp.split(array, 4, axis=-1)
        return jnp.concatenate(
            [i, f if forget_offset is None else f + forget_offset, g, o], axis=-1
        )

    linear = parameters[f"{core.module_name}/linear"]
    w_ih, w_hh = linear["w"][: -core.hidden_size], linear["w"][-core.hidden_size :]
    return LSTM(((Weights(reordered(w_ih), reordered(w_hh), reordered(linear["b"], 1)),),))


def _gru(core: Any, parameters: Any) -> Network:
    """Haiku's z comes first and weights the candidate, so it is ours of the negated sum."""

    def reordered(name: str) -> jax.Array:
        z, r, n = jnp.split(parameters[core.module_name][name], 3, axis=-1)
        return jnp.concatenate([r, -z, n], axis=-1)

    return GRU(((Weights(*map(reordered, ("w_i", "w_h", "b"))),),), reset_after=False)


def _vanilla(core: Any, parameters: Any) -> Network:
    from_x, from_h = (parameters[f"{core.module_name}/{name}"] for name in ("linear", "linear_1"))
    weights = Weights(
        from_x["w"], from_h["w"], from_x["b"], from_h["b"] if core.double_bias else None
    )
    return SimpleRNN(((weights,),), activation="relu")


_NETWORKS: dict[type, Callable[[Any, Any], Network]] = {
    hk.LSTM: _lstm,
    hk.GRU: _gru,
    hk.VanillaRNN: _vanilla,
}
