"""What a model is, and the helpers from which the models are built."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Size(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int


class Model(NamedTuple):
    """A function `apply(params, x, *data)` and its arguments.

    Training takes the gradient in `params` and `x`. `data` holds what has no gradient, such as
    keys and tokens. `edited` is for a model whose user must change a line to use jaxrnn: it is
    `apply` with that change. A model whose result is `Sampled` gives its batch size as `rows`.
    """

    apply: Callable[..., Any]
    params: Any
    x: Any
    data: tuple[Any, ...] = ()
    edited: Callable[..., Any] | None = None
    rows: int | None = None


class Sampled(NamedTuple):
    """The result of a model that makes discrete choices, such as tokens or spikes.

    Both fields are trees of arrays whose first axis is the batch. Its rows are independent.
    """

    outputs: Any
    choices: Any


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, "float32"))


def matrix(*shape: int, seed: int = 0) -> jax.Array:
    """Returns weights that keep the variance of an input along their last axis but one."""
    return normal(*shape, seed=seed) * shape[-2] ** -0.5


def batch_major(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)


def random_params(shapes: Any, hidden: int) -> Any:
    """Every parameter is random, so no bias is zero. `shapes` holds tuples, or arrays' shapes."""
    rng = np.random.default_rng(0)

    def parameter(path: Any, like: Any) -> jax.Array:
        # At gains near one a normed LSTM is chaotic, and no two programs would agree on it.
        centre = 0.5 * ("scale" in jax.tree_util.keystr(path))
        noise = rng.uniform(-1, 1, getattr(like, "shape", like)) * hidden**-0.5
        return jnp.asarray(np.float32(centre + noise))

    return jax.tree.map_with_path(parameter, shapes, is_leaf=lambda node: type(node) is tuple)


def draw(apply: Any, shapes: Any, size: Size, *, time_major: bool) -> Model:
    x = normal(size.steps, size.batch, size.inputs)
    return Model(apply, random_params(shapes, size.hidden), x if time_major else batch_major(x))


def from_init(init: Any, apply: Any, size: Size, *, time_major: bool) -> Model:
    axes = (size.steps, size.batch) if time_major else (size.batch, size.steps)
    x = jax.ShapeDtypeStruct((*axes, size.inputs), "float32")
    return draw(apply, jax.eval_shape(init, jax.random.key(0), x), size, time_major=time_major)


def from_linen(cell: nn.RNNCellBase, size: Size) -> Model:
    rnn = nn.RNN(cell)
    return from_init(rnn.init, rnn.apply, size, time_major=False)


def from_haiku(core_name: str, size: Size) -> Model:
    import haiku as hk

    def unroll(x: jax.Array) -> jax.Array:
        core = getattr(hk, core_name)(size.hidden)
        state = jax.tree.map(lambda a: a.astype(x.dtype), core.initial_state(x.shape[1]))
        return hk.dynamic_unroll(core, x, state)[0]

    model: Any = hk.without_apply_rng(hk.transform(unroll))
    return from_init(model.init, model.apply, size, time_major=True)


def from_step(step: Any, shapes: Any, widths: list[int], size: Size, before: Any = None) -> Model:
    """`step(params, states, x)` gives the new states, of which the first is the output.

    `before(params, x)` is what its authors compute for all steps at once, ahead of the loop.
    """

    def apply(params: Any, x: jax.Array) -> jax.Array:
        def body(states: Any, x: jax.Array) -> Any:
            states = step(params, states, x)
            return states, states[0]

        first = tuple(jnp.zeros((x.shape[1], width), x.dtype) for width in widths)
        return lax.scan(body, first, before(params, x) if before else x)[1]

    return draw(apply, shapes, size, time_major=True)


def dense(params: Any, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


def dense_shapes(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {"kernel": (inputs, outputs), "bias": (outputs,)}


def norm(params: Any, x: jax.Array, axis: Any = -1) -> jax.Array:
    mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1e-5) * params["scale"] + params["bias"]


def norm_shapes(width: int) -> dict[str, tuple[int, ...]]:
    return {"scale": (width,), "bias": (width,)}
