"""The three sweeps over time (forward, tangent, adjoint) that carry every derivative."""

import jax

from jaxrnn._problem import State
from jaxrnn._sweeps import batching, derivatives, lowering
from jaxrnn._sweeps.ports import Config
from jaxrnn._sweeps.primitives import forward
from jaxrnn._weights import Weights

__all__ = ["Config", "run"]

derivatives.register()
batching.register()
lowering.register()


def run(
    config: Config, weights: Weights, x: jax.Array, state: State, flags: jax.Array | None
) -> tuple[jax.Array, State]:
    """One pass. Returns the carried `h` of every step, and the final state."""
    cell = config.algebra
    values = {"w_ih": weights.w_ih, "w_hh": weights.w_hh, "x": x}
    values |= {f"{name}0": part for name, part in zip(cell.states, state, strict=True)}
    for name, bias in ((f"b_{cell.sums[0]}", weights.b_ih), (f"b_{cell.sums[-1]}", weights.b_hh)):
        if bias is not None:
            values[name] = values[name] + bias if name in values else bias
    if flags is not None:
        values["flags"] = flags
    finals = [f"{name}_last" for name in cell.states]
    results = forward(config, values, ["h", *finals])
    return results["h"], tuple(results[name] for name in finals)
