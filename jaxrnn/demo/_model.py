"""The demo's model, which is an embedding, an LSTM and a linear read-out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrnn

_EMBEDDING, _HIDDEN = 32, 192
_TEMPERATURE = 0.7


class Model(NamedTuple):
    """The parameters of the character model. As a named tuple it is a pytree."""

    embedding: jax.Array
    lstm: jaxrnn.LSTM
    read_out: jax.Array
    bias: jax.Array

    @classmethod
    def init(cls, key: jax.Array, characters: int) -> "Model":
        keys = jax.random.split(key, 3)
        return cls(
            embedding=jax.random.normal(keys[0], (characters, _EMBEDDING), jnp.float32),
            lstm=jaxrnn.LSTM.init(keys[1], _EMBEDDING, _HIDDEN),
            read_out=jax.random.normal(keys[2], (_HIDDEN, characters), jnp.float32) / _HIDDEN,
            bias=jnp.zeros((1, 1, characters), jnp.float32),
        )

    def logits(self, x: jax.Array, state: Any = None) -> tuple[jax.Array, Any]:
        """Returns the next characters' logits and the state, for embedded ones `[T, B, I]`."""
        y, state = self.lstm(x, state, time_major=True)
        return y @ self.read_out + self.bias, state


def loss(model: Model, text: jax.Array, penalty: float = 0.0) -> tuple[jax.Array, jax.Array]:
    """Returns the objective on characters `[T, B]`, and the nats per character alone.

    The penalty is on the squared gradient of the nats in the embedded input, so training with it
    takes a second derivative.
    """

    def total_nats(x: jax.Array) -> jax.Array:
        log_probabilities = jax.nn.log_softmax(model.logits(x)[0])
        return -jnp.take_along_axis(log_probabilities, text[1:, :, None], axis=-1).sum()

    x, count = model.embedding[text[:-1]], text[1:].size
    if not penalty:
        nats = total_nats(x) / count
        return nats, nats
    nats, slope = jax.value_and_grad(total_nats)(x)
    return (nats + penalty * jnp.sum(slope**2)) / count, nats / count


@jax.jit
def sample(model: Model, first: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns one sampled character for each key. Each is fed back as the next step's input."""

    def step(carry: tuple[jax.Array, Any], key: jax.Array) -> tuple[Any, jax.Array]:
        character, state = carry
        logits, state = model.logits(model.embedding[character][None, None], state)
        character = jax.random.categorical(key, logits[0, 0] / _TEMPERATURE).astype(first.dtype)
        return (character, state), character

    return jax.lax.scan(step, (first, model.lstm.initial_state(1)), keys)[1]
