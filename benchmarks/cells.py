"""Times the single-step cells' derivatives against autodiff of the same formulas."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from benchmarks import measure
from benchmarks.contenders import Entry
from jaxrnn import cells

Function = Callable[..., Any]


def plain_lstm(gates: jax.Array, c_prev: jax.Array) -> tuple[jax.Array, jax.Array]:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = sigmoid(f) * c_prev + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def plain_gru(x_gates: jax.Array, h_gates: jax.Array, h_prev: jax.Array) -> jax.Array:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = (jnp.split(a, 3, axis=-1) for a in (x_gates, h_gates))
    z = sigmoid(x_z + h_z)
    return (1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * h_n) + z * h_prev


PLAIN: dict[str, Function] = {"lstm": plain_lstm, "gru": plain_gru}


def value(step: Function, inputs: Any, *_: Any) -> Any:
    return step(*inputs)


def gradient(step: Function, inputs: Any, cotangents: Any, *_: Any) -> Any:
    return jax.vjp(step, *inputs)[1](cotangents)


def second_gradient(step: Function, inputs: Any, cotangents: Any, directions: Any) -> Any:
    """The gradient of `<directions, gradient>` in both the inputs and the cotangents."""
    return jax.vjp(functools.partial(gradient, step), inputs, cotangents)[1](directions)


JOBS: dict[str, Function] = {
    "step": value,
    "gradient": gradient,
    "gradient of gradient": second_gradient,
}


def draw(cell: str, batch: tuple[int, ...], hidden: int, dtype: str) -> tuple[Any, Any, Any]:
    """Any job's arguments: inputs, cotangents, and directions shaped like the inputs."""
    rng = np.random.default_rng(0)

    def normal(*widths: int) -> tuple[np.ndarray, ...]:
        return tuple(rng.normal(size=(*batch, n * hidden)).astype(jnp.dtype(dtype)) for n in widths)

    widths = (4, 1) if cell == "lstm" else (3, 3, 1)
    return normal(*widths), normal(1, 1) if cell == "lstm" else normal(1)[0], normal(*widths)


def _entry(job: Function, step: Function, arguments: Any) -> Entry:
    compiled = jax.jit(functools.partial(job, step)).lower(*arguments).compile()
    return Entry(lambda: jax.block_until_ready(compiled(*arguments)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cells", description=__doc__)
    parser.add_argument("--batch", type=measure.positive, default=256)
    parser.add_argument("--hidden", type=measure.positive, default=512)
    measure.add_options(parser)
    options = parser.parse_args()

    print(f"B={options.batch}, H={options.hidden}, {options.dtype}, {jax.devices()[0].device_kind}")
    print("\n| Cell | Job | jaxrnn, µs | Autodiff, µs | Speed-up | Disagreement |")
    print("|---" * 6 + "|")
    for cell, plain in PLAIN.items():
        ours = functools.partial(getattr(cells, cell), implementation=options.implementation)
        arguments = jax.device_put(draw(cell, (options.batch,), options.hidden, options.dtype))
        for name, job in JOBS.items():
            entries = {"ours": _entry(job, ours, arguments), "plain": _entry(job, plain, arguments)}
            error = measure.disagreement(entries["ours"], entries["plain"], name)
            seconds = measure.median_seconds(entries, options.rounds, options.seconds)
            print(
                f"| {cell} | {name} | {seconds['ours'] * 1e6:.0f} | {seconds['plain'] * 1e6:.0f} "
                f"| {seconds['plain'] / seconds['ours']:.2f}× | {error:.0e} |"
            )


if __name__ == "__main__":
    main()
