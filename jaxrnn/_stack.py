"""A stack of layers as passes over time."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrnn import _flags, _plain_scan, _sweeps
from jaxrnn._arguments import Call
from jaxrnn._arrays import widened_type
from jaxrnn._problem import Problem, State
from jaxrnn._weights import Weights


class _Pass(NamedTuple):
    weights: Weights
    x: jax.Array
    state: State
    flags: jax.Array | None


def lacks_kernels(call: Call) -> str | None:
    """Why the network can run only as a plain scan, if so."""
    departures = call.formula.departures(call.layers)
    return f"the kernels do not have this network's {', '.join(departures)}" if departures else None


@dataclasses.dataclass(frozen=True)
class Solver:
    """Runs on the named sweeps, or with None on the best ones of whichever platform compiles it."""

    implementation: str | None = None
    format: str | None = None
    plain: bool = False  # on no sweeps at all, like the rare formulas

    def __call__(self, problem: Problem) -> tuple[jax.Array, State]:
        dtype = widened_type(problem.dtype)
        layers, y, state = jax.tree.map(
            lambda array: array.astype(dtype), (problem.layers, problem.x, problem.state)
        )
        real = _flags.real_steps(problem)
        directions = (False, True) if len(layers[0]) == 2 else (problem.formula.reverse,)
        flags = [_flags.encode(real, problem.resets, reverse) for reverse in directions]

        def zero_skipped(array: jax.Array) -> jax.Array:
            return array if real is None else jnp.where(real[..., None], array, 0)

        y = zero_skipped(y)  # or NaN padding would reach the gradient of w_ih
        finals: list[State] = []
        for layer in layers:
            passes = [
                _Pass(weights, y, tuple(part[len(finals) + n] for part in state), flags[n])
                for n, weights in enumerate(layer)
            ]
            # On a card both directions take one launch, as two groups of one sweep.
            if self.implementation == "cuda" and len(passes) == 2:
                results = self._run_joined(problem, *passes)
            else:
                results = [
                    self._run(problem, *both) for both in zip(directions, passes, strict=True)
                ]
            y = zero_skipped(jnp.concatenate([h for h, _ in results], axis=-1))
            finals += [final for _, final in results]
        return y, tuple(jnp.stack(parts) for parts in zip(*finals, strict=True))

    def _run(self, problem: Problem, reverse: bool, arrays: _Pass) -> tuple[jax.Array, State]:
        formula, precision = problem.formula, problem.precision
        if self.plain or formula.departures(problem.layers):
            return _plain_scan.run(formula, reverse, precision, *arrays)
        config = _sweeps.Config(formula.cell, reverse, precision, self.implementation, self.format)
        return _sweeps.run(config, *arrays)

    def _run_joined(
        self, problem: Problem, onward: _Pass, backward: _Pass
    ) -> list[tuple[jax.Array, State]]:
        """The flips cost nothing: XLA fuses them into the copies that join the directions."""
        x, flags = jax.tree.map(lambda array: jnp.flip(array, 0), (backward.x, backward.flags))
        both = _with_biases(onward), _with_biases(backward._replace(x=x, flags=flags))
        h, final = self._run(problem, False, jax.tree.map(lambda *two: jnp.stack(two), *both))
        first, second = zip(*final, strict=True)
        return [(h[0], first), (jnp.flip(h[1], 0), second)]


def _with_biases(arrays: _Pass) -> _Pass:
    """One direction may lack a bias that the other has."""
    weights = arrays.weights
    zeros = jnp.zeros_like(weights.w_hh[0])
    b_ih, b_hh = (zeros if bias is None else bias for bias in (weights.b_ih, weights.b_hh))
    return arrays._replace(weights=dataclasses.replace(weights, b_ih=b_ih, b_hh=b_hh))


solve = Solver()
