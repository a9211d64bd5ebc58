"""A scan that JAX differentiates by itself, for the rare formulas and the smallest calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._flags import RESET, SKIP, where_flagged
from jaxrnn._formula import Formula
from jaxrnn._mesh_axes import vary_alike
from jaxrnn._problem import State
from jaxrnn._weights import Weights


def run(
    formula: Formula,
    reverse: bool,
    precision: Any,
    weights: Weights,
    x: jax.Array,
    state: State,
    flags: jax.Array | None,
) -> tuple[jax.Array, State]:
    """One pass. Returns the carried `h` of every step, and the final state."""
    weights, x, state, flags = vary_alike((weights, x, state, flags))
    cell = _Cell(formula, weights, functools.partial(jnp.matmul, precision=precision))
    advance = getattr(cell, formula.kind)

    def step(state: State, inputs: tuple[jax.Array, jax.Array | None]) -> tuple[State, jax.Array]:
        from_x, flag = inputs
        new = advance(from_x, *(where_flagged(flag, RESET | SKIP, 0, part) for part in state))
        state = tuple(where_flagged(flag, SKIP, *pair) for pair in zip(state, new, strict=True))
        return state, state[0]

    from_x = cell.affine(x, weights.w_ih, weights.b_ih)
    state, h = lax.scan(step, state, (from_x, flags), reverse=reverse)
    return h, state


class _Cell:
    """The three formulas with all their options."""

    def __init__(
        self, formula: Formula, weights: Weights, dot: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> None:
        self.formula, self.weights, self.dot = formula, weights, dot

    def lstm(self, from_x: jax.Array, h: jax.Array, c: jax.Array) -> State:
        w = self.weights
        i, f, g, o = jnp.split(from_x + self.affine(h, w.w_hh, w.b_hh), 4, axis=-1)
        if w.peepholes is not None:
            i, f = i + w.peepholes[:1] * c, f + w.peepholes[1:2] * c
        i = self.gate(i)
        c = (1 - i if self.formula.input_forget else self.gate(f)) * c + i * self.candidate(g)
        if w.peepholes is not None:
            o = o + w.peepholes[2:] * c
        h = self.gate(o) * self.apply(
            "state_activation" if self.formula.state_activation else "activation", c
        )
        return (h if w.w_proj is None else self.dot(h, w.w_proj)), c

    def gru(self, from_x: jax.Array, h: jax.Array) -> State:
        def from_h(h: jax.Array, columns: slice) -> jax.Array:
            w = self.weights
            return self.affine(h, w.w_hh[:, columns], None if w.b_hh is None else w.b_hh[columns])

        gates, rest = slice(2 * h.shape[-1]), slice(2 * h.shape[-1], None)
        r, z = map(self.gate, jnp.split(from_x[:, gates] + from_h(h, gates), 2, axis=-1))
        recurrent = r * from_h(h, rest) if self.formula.reset_after else from_h(r * h, rest)
        return ((1 - z) * self.candidate(from_x[:, rest] + recurrent) + z * h,)

    def simple(self, from_x: jax.Array, h: jax.Array) -> State:
        return (self.candidate(from_x + self.affine(h, self.weights.w_hh, self.weights.b_hh)),)

    def affine(self, x: jax.Array, matrix: jax.Array, bias: jax.Array | None) -> jax.Array:
        product = self.dot(x, matrix)
        return product if bias is None else product + lax.broadcast_to_rank(bias, product.ndim)

    def gate(self, z: jax.Array) -> jax.Array:
        return self.apply("gate_activation", self.clip(z))

    def candidate(self, z: jax.Array) -> jax.Array:
        return self.apply("activation", self.clip(z))

    def clip(self, z: jax.Array) -> jax.Array:
        bound = self.formula.gate_clip
        return z if bound is None else jnp.clip(z, -bound, bound)

    def apply(self, option: str, z: jax.Array) -> jax.Array:
        result = jnp.asarray(getattr(self.formula, option)(z))
        if result.shape != z.shape:
            raise ValueError(f"{option} must keep its input's shape {z.shape}, got {result.shape}")
        return result.astype(z.dtype)
