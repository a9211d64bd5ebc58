"""The formulas of one step of each cell, and of its derivatives.

Arrays are passed in dicts, under these names:

- `z` holds the gates' pre-activations, `x @ w_ih + b_ih + h @ w_hh + b_hh`.
- `q` exists only in a GRU, which needs the two halves apart. There `z` is `x @ w_ih + b_ih`, and
  `q` is `h @ w_hh + b_hh`. The code calls `z` and `q` a cell's sums.
- `h_prev` and `c_prev` are the states before the step, and `h` and `c` those after it.
- `gates` holds the activated gates, which the forward step saves for its derivatives.

In the methods, `v` holds such values, and `d` their tangents or cotangents under the same names.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Arrays, add

Activation: TypeAlias = Callable[[jax.Array], jax.Array]
Dot: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


def split(array: jax.Array, parts: int) -> list[jax.Array]:
    return jnp.split(array, parts, axis=-1)


def join(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts, axis=-1)


def affine(dot: Dot, x: jax.Array, matrix: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """Returns `x @ matrix + bias`, leaving out whichever of the two is None."""
    product = x if matrix is None else dot(x, matrix)
    return product if bias is None else product + lax.broadcast_to_rank(bias, product.ndim)


def _scaled(dropout_scale: jax.Array | None, h: jax.Array) -> jax.Array:
    return h if dropout_scale is None else dropout_scale * h


def sigmoid_slope(y: jax.Array) -> jax.Array:
    """Returns the derivative of the sigmoid, from its output `y`."""
    return y * (1 - y)


def tanh_slope(y: jax.Array) -> jax.Array:
    """Returns the derivative of tanh, from its output `y`."""
    return (1 - y) * (1 + y)


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC):
    """The formula for one step of a recurrence.

    With every field at its default this is the standard cell, which the kernels have and whose
    derivatives are written out here. Any other value makes a variant, which JAX differentiates.
    """

    name: ClassVar[str]  # as in lib/cell.h
    gates: ClassVar[int]  # the width of `z` and `q`, in multiples of H
    saved: ClassVar[int] = 0  # the width of the saved array `gates`, in multiples of H
    states: ClassVar[tuple[str, ...]] = ("h",)
    # The names of the pre-activations. `x @ w_ih` enters the first, and `h @ w_hh` the last.
    sums: ClassVar[tuple[str, ...]] = ("z",)
    # The arrays of a whole pass with respect to which `tangent` has a derivative, where `h0` and
    # `c0` are the initial states. A piecewise linear cell has none.
    reads: ClassVar[tuple[str, ...]]
    optional_weights: ClassVar[tuple[str, ...]] = ()

    activation: Activation | None = None
    gate_activation: Activation | None = None
    gate_clip: float | None = None
    reset_before: bool = False
    # Only ONNX's LSTM operator has these two options.
    state_activation: Activation | None = None  # for `c`, in place of `activation`
    input_forget: bool = False  # f = 1 - i

    @property
    def options(self) -> list[str]:
        """The names of the options that are set, as users know them."""
        names = (name for name, value in vars(self).items() if value not in (None, False))
        return [name.replace("reset_before", "reset_after=False") for name in names]

    @property
    def previous(self) -> str:
        """The name of the previous state that a step reads directly: `c_prev` or `h_prev`."""
        return f"{self.states[-1]}_prev"

    def step(
        self, dot: Dot, weights: Any, from_x: jax.Array, previous: Arrays, dropout_scale: Any
    ) -> Arrays:
        """Returns the results of `forward` for a whole step, with the recurrent product.

        `from_x` is `x @ w_ih + b_ih`. For recurrent dropout, `dropout_scale` multiplies `h` as it
        enters `w_hh`; otherwise it is None.
        """
        from_h = affine(dot, _scaled(dropout_scale, previous["h_prev"]), weights.w_hh, weights.b_hh)
        sums = add({self.sums[0]: from_x}, {self.sums[-1]: from_h})
        new = self.forward(sums | previous | {"peepholes": weights.peepholes})
        return new if weights.w_proj is None else new | {"h": dot(new["h"], weights.w_proj)}

    @abc.abstractmethod
    def forward(self, v: Arrays) -> Arrays:
        """Returns the new states and `gates`, from the sums and the previous states."""

    @abc.abstractmethod
    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        """Returns the new states' tangents, from those of the sums and the previous states."""

    @abc.abstractmethod
    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        """Returns the cotangents of the sums and the previous states, from the new states'.

        This is the transpose of `tangent`. A cotangent that is always zero is left out.
        """

    def gate_tangents(self, v: Arrays, d: Arrays) -> list[jax.Array]:
        """Returns the tangent of each part of `gates`, from the tangents of the sums."""
        return []

    def curvature(self, v: Arrays, d: Arrays, bar: Arrays) -> Arrays:
        """Returns the derivative of `adjoint(v, bar)` along the tangents `d` of `v`.

        Only the second derivatives of `jaxrnn.cells` need it.
        """
        raise NotImplementedError

    def _gate(self, z: jax.Array) -> jax.Array:
        return self._apply("gate_activation", jax.nn.sigmoid, self._clipped(z))

    def _candidate(self, z: jax.Array, standard: Activation = jnp.tanh) -> jax.Array:
        return self._apply("activation", standard, self._clipped(z))

    def _clipped(self, z: jax.Array) -> jax.Array:
        return z if self.gate_clip is None else jnp.clip(z, -self.gate_clip, self.gate_clip)

    def _apply(self, option: str, standard: Activation, z: jax.Array) -> jax.Array:
        """Applies the function in the field named `option`, or `standard` if that is None."""
        function = getattr(self, option)
        result = jnp.asarray((standard if function is None else function)(z))
        if result.shape != z.shape:
            raise ValueError(f"{option} must keep its input's shape {z.shape}, got {result.shape}")
        return result.astype(z.dtype)


class LSTMCell(Cell):
    """The LSTM. Its saved `gates` are the activated i, f, g and o."""

    name, gates, saved = "lstm", 4, 4
    states = ("h", "c")
    reads = ("gates", "c", "c0")
    optional_weights = ("w_proj", "peepholes")

    def forward(self, v: Arrays) -> Arrays:
        def with_peephole(z: jax.Array, row: int, c: jax.Array) -> jax.Array:
            """Adds a gate's peephole term to its pre-activation, if there are peepholes."""
            return z if v.get("peepholes") is None else z + v["peepholes"][row : row + 1] * c

        (i, f, g, o), c = split(v["z"], 4), v["c_prev"]
        i, g = self._gate(with_peephole(i, 0, c)), self._candidate(g)
        f = 1 - i if self.input_forget else self._gate(with_peephole(f, 1, c))
        c = f * c + i * g
        o = self._gate(with_peephole(o, 2, c))
        squash = "activation" if self.state_activation is None else "state_activation"
        return {"h": o * self._apply(squash, jnp.tanh, c), "c": c, "gates": join(i, f, g, o)}

    def gate_tangents(self, v: Arrays, d: Arrays) -> list[jax.Array]:
        slopes = (sigmoid_slope, sigmoid_slope, tanh_slope, sigmoid_slope)
        parts = zip(slopes, split(v["gates"], 4), split(d["z"], 4), strict=True)
        return [slope(gate) * dz for slope, gate, dz in parts]

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        (i, f, g, o), (di, df, dg, do) = split(v["gates"], 4), self.gate_tangents(v, d)
        squashed = jnp.tanh(v["c"])
        dc = f * d["c_prev"] + df * v["c_prev"] + di * g + i * dg
        return {"h": do * squashed + o * tanh_slope(squashed) * dc, "c": dc}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        i, f, g, o = split(v["gates"], 4)
        squashed = jnp.tanh(v["c"])
        dc = d["c"] + o * tanh_slope(squashed) * d["h"]
        dz = join(
            g * sigmoid_slope(i) * dc,
            v["c_prev"] * sigmoid_slope(f) * dc,
            i * tanh_slope(g) * dc,
            squashed * sigmoid_slope(o) * d["h"],
        )
        return {"z": dz, "c_prev": f * dc}

    def curvature(self, v: Arrays, d: Arrays, bar: Arrays) -> Arrays:
        # The product rule on each line of `adjoint`. A slope moves with its gate y: by
        # (1 - 2y) dy for a sigmoid, and by -2y dy for a tanh.
        (i, f, g, o), (di, df, dg, do) = split(v["gates"], 4), self.gate_tangents(v, d)
        c_prev, t = v["c_prev"], jnp.tanh(v["c"])
        dt = tanh_slope(t) * d["c"]
        bar_c = bar["c"] + o * tanh_slope(t) * bar["h"]
        dbar_c = (do * tanh_slope(t) - 2 * o * t * dt) * bar["h"]
        dz = join(
            sigmoid_slope(i) * (g * dbar_c + dg * bar_c) + (1 - 2 * i) * di * g * bar_c,
            sigmoid_slope(f) * (c_prev * dbar_c + d["c_prev"] * bar_c)
            + (1 - 2 * f) * df * c_prev * bar_c,
            tanh_slope(g) * (i * dbar_c + di * bar_c) - 2 * g * dg * i * bar_c,
            (sigmoid_slope(o) * dt + (1 - 2 * o) * do * t) * bar["h"],
        )
        return {"z": dz, "c_prev": f * dbar_c + df * bar_c}


class GRUCell(Cell):
    """The GRU. Its saved `gates` are the activated r, u and n, and the n part of `q`.

    The update gate is called u here, since the usual z names the pre-activations.
    """

    name, gates, saved = "gru", 3, 4
    sums = ("z", "q")
    reads = ("gates", "h", "h0")

    def step(
        self, dot: Dot, weights: Any, from_x: jax.Array, previous: Arrays, dropout_scale: Any
    ) -> Arrays:
        if not self.reset_before:
            return super().step(dot, weights, from_x, previous, dropout_scale)

        def from_h(h: jax.Array, columns: slice) -> jax.Array:
            bias = None if weights.b_hh is None else weights.b_hh[columns]
            return affine(dot, _scaled(dropout_scale, h), weights.w_hh[:, columns], bias)

        h = previous["h_prev"]
        gates, rest = slice(2 * h.shape[-1]), slice(2 * h.shape[-1], None)
        r, u = map(self._gate, split(from_x[:, gates] + from_h(h, gates), 2))
        return {"h": (1 - u) * self._candidate(from_x[:, rest] + from_h(r * h, rest)) + u * h}

    def forward(self, v: Arrays) -> Arrays:
        (z_r, z_u, z_n), (q_r, q_u, q_n) = split(v["z"], 3), split(v["q"], 3)
        r, u = self._gate(z_r + q_r), self._gate(z_u + q_u)
        n = self._candidate(z_n + r * q_n)
        return {"h": (1 - u) * n + u * v["h_prev"], "gates": join(r, u, n, q_n)}

    def gate_tangents(self, v: Arrays, d: Arrays) -> list[jax.Array]:
        r, u, n, q_n = split(v["gates"], 4)
        (dz_r, dz_u, dz_n), (dq_r, dq_u, dq_n) = split(d["z"], 3), split(d["q"], 3)
        dr, du = sigmoid_slope(r) * (dz_r + dq_r), sigmoid_slope(u) * (dz_u + dq_u)
        return [dr, du, tanh_slope(n) * (dz_n + dr * q_n + r * dq_n), dq_n]

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        (_, u, n, _), (_, du, dn, _) = split(v["gates"], 4), self.gate_tangents(v, d)
        return {"h": u * d["h_prev"] + (v["h_prev"] - n) * du + (1 - u) * dn}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        r, u, n, q_n = split(v["gates"], 4)
        dz_n = (1 - u) * tanh_slope(n) * d["h"]
        dz_u = (v["h_prev"] - n) * sigmoid_slope(u) * d["h"]
        dz_r = q_n * sigmoid_slope(r) * dz_n
        return {"z": join(dz_r, dz_u, dz_n), "q": join(dz_r, dz_u, r * dz_n), "h_prev": u * d["h"]}

    def curvature(self, v: Arrays, d: Arrays, bar: Arrays) -> Arrays:
        (r, u, n, q_n), (dr, du, dn, dq_n) = split(v["gates"], 4), self.gate_tangents(v, d)
        gap, bar_n = v["h_prev"] - n, (1 - u) * tanh_slope(n) * bar["h"]
        dz_n = -(du * tanh_slope(n) + 2 * (1 - u) * n * dn) * bar["h"]
        dz_u = (sigmoid_slope(u) * (d["h_prev"] - dn) + (1 - 2 * u) * du * gap) * bar["h"]
        dz_r = sigmoid_slope(r) * (q_n * dz_n + dq_n * bar_n) + (1 - 2 * r) * dr * q_n * bar_n
        return {
            "z": join(dz_r, dz_u, dz_n),
            "q": join(dz_r, dz_u, r * dz_n + dr * bar_n),
            "h_prev": du * bar["h"],
        }


class TanhCell(Cell):
    """The simple RNN with tanh. It saves no `gates`, since the slope follows from `h`."""

    name, gates = "tanh", 1
    reads = ("h",)

    def forward(self, v: Arrays) -> Arrays:
        return {"h": self._candidate(v["z"])}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"h": tanh_slope(v["h"]) * d["z"]}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        return {"z": tanh_slope(v["h"]) * d["h"]}


class ReluCell(Cell):
    """The simple RNN with ReLU. It saves no `gates`. The slope at 0 is 0, as in `jax.nn.relu`."""

    name, gates = "relu", 1
    reads = ()

    def forward(self, v: Arrays) -> Arrays:
        return {"h": self._candidate(v["z"], jax.nn.relu)}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"h": jnp.where(v["h"] > 0, d["z"], 0)}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        return {"z": jnp.where(v["h"] > 0, d["h"], 0)}


CELLS = {cell.name: cell for cell in (LSTMCell(), GRUCell(), TanhCell(), ReluCell())}
