"""Flax's cells as networks, and the meaning of its `RNN`. Both are the same in linen and NNX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import FLOAT_TYPES, as_array, promoted_type, reverse_real_steps
from jaxrnn._core.weights import Weights, variants
from jaxrnn._frameworks import fused
from jaxrnn._frameworks.fused import are_real_arrays, require
from jaxrnn._network.networks import GRU, LSTM, Network, SimpleRNN, cell_of


class Dense(NamedTuple):
    kernel: jax.Array
    bias: jax.Array | None


class Order(NamedTuple):
    """The settings that a call of `RNN` may override."""

    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool

    @classmethod
    def of(cls, rnn: Any, overrides: dict[str, Any]) -> "Order":
        chosen = (
            getattr(rnn, k) if overrides.get(k) is None else overrides[k] for k in cls._fields
        )
        return cls(*map(bool, chosen))


def orthogonal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """Flax's default for recurrent weights, also in the 16-bit types, which have no QR."""
    return jax.nn.initializers.orthogonal()(key, shape, jnp.float32).astype(dtype)


def network_of(cell: Any, from_x: Sequence[Dense], from_h: Sequence[Dense]) -> Network:
    """From one of Flax's four cells and its dense layers, in gate order, which is also ours."""
    require(are_real_arrays(jax.tree.leaves((from_x, from_h))))
    (w_ih, b_ih), (w_hh, b_hh) = _side_by_side(from_x), _side_by_side(from_h)
    if getattr(cell, "residual", False):
        w_hh = w_hh + jnp.eye(len(w_hh), dtype=w_hh.dtype)
    layers = ((Weights(w_ih, w_hh, b_ih, b_hh),),)
    network: Network
    if type(cell).__name__ == "SimpleCell":
        network = SimpleRNN(layers, activation=cell.activation_fn)
    else:
        network_class = GRU if type(cell).__name__ == "GRUCell" else LSTM
        network = network_class(layers, activation=cell.activation_fn, gate_activation=cell.gate_fn)
    # Any other activation may hold parameters or state, and has no kernel to gain from.
    require(not variants(cell_of(network), layers))
    return network


def _side_by_side(layers: Sequence[Dense]) -> Dense:
    kernel = jnp.concatenate([layer.kernel for layer in layers], axis=-1)
    if all(layer.bias is None for layer in layers):
        return Dense(kernel, None)
    biases = [jnp.zeros_like(k[0]) if bias is None else bias for k, bias in layers]
    return Dense(kernel, jnp.concatenate(biases))


def unroll(
    network: Network,
    dtype: Any,
    inputs: Any,
    carry: Any,
    make_carry: Callable[[tuple[int, ...]], Any],
    seq_lengths: Any,
    order: Order,
) -> Any:
    """What `RNN.__call__` returns. `dtype` is the cell's, and `carry` the initial one or None."""
    require(hasattr(inputs, "shape") and inputs.ndim >= 2 and not jnp.iscomplexobj(inputs))
    time_axis = 0 if order.time_major else inputs.ndim - 2
    x = jnp.moveaxis(inputs, time_axis, 0)
    batch, hidden = x.shape[1:-1], network.layers[0][0].w_hh.shape[0]
    if dtype is None:
        dtype = promoted_type(leaf.dtype for leaf in jax.tree.leaves((network, x)))
    require(jnp.dtype(dtype) in FLOAT_TYPES)
    lengths = None if seq_lengths is None else as_array("seq_lengths", seq_lengths)
    require(lengths is None or lengths.shape == batch)
    if carry is not None:
        parts = carry if isinstance(network, LSTM) else (carry,)
        require(isinstance(parts, tuple) and are_real_arrays(parts))
        require([p.shape for p in parts] == [(*batch, hidden)] * (1 + isinstance(network, LSTM)))
    else:
        carry = make_carry(x.shape[1:])

    network, x = jax.tree.map(lambda array: array.astype(dtype), (network, x))
    network = dataclasses.replace(network, reverse=order.reverse)
    state = carry[::-1] if isinstance(network, LSTM) else (carry,)  # Flax's is (c, h)
    y, state = fused.run(network, x, state, lengths)
    if order.reverse and not order.keep_order:
        y = reverse_real_steps(y, lengths)
    y = jnp.moveaxis(y, 0, time_axis)
    carry = state[::-1] if isinstance(network, LSTM) else state[0]
    return (carry, y) if order.return_carry else y
