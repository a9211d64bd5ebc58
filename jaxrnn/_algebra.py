"""The elementwise part of each standard cell, with its derivatives written out by hand.

Arrays go by name. `z` is the sum of the input's and the state's products with their biases. A
GRU needs the two apart: `z` is the input's and `q` the state's. `gates` is what a derivative
needs of a step besides the states before it (`h_prev`, `c_prev`) and after it (`h`, `c`).
"""

import abc
from collections.abc import Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

Arrays: TypeAlias = dict[str, jax.Array]


def add(*terms: Arrays) -> Arrays:
    """Sums by name; a missing name is zero."""
    total: Arrays = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


def pick(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def split(array: jax.Array, parts: int) -> list[jax.Array]:
    return jnp.split(array, parts, axis=-1)


def join(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts, axis=-1)


def sigmoid_slope(y: jax.Array) -> jax.Array:
    return y * (1 - y)


def tanh_slope(y: jax.Array) -> jax.Array:
    return (1 - y) * (1 + y)


class Cell(abc.ABC):
    """One step after the matrix products."""

    states: tuple[str, ...] = ("h",)
    sums: tuple[str, ...] = ("z",)  # the input's product enters the first, the state's the last
    saved: tuple[str, ...] = ("gates",)
    reads: tuple[str, ...]  # the values of a whole pass in which `tangent` has a derivative

    @abc.abstractmethod
    def forward(self, v: Arrays) -> Arrays:
        """From the sums and the previous states to the new states and what is saved."""

    @abc.abstractmethod
    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        """From tangents of the sums and the previous states to those of the new states."""

    @abc.abstractmethod
    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        """The transpose of `tangent`. What is always zero is left out."""

    def saved_tangent(self, v: Arrays, d: Arrays) -> Arrays:
        """From tangents of the sums to those of what is saved."""
        return {}


class LSTMCell(Cell):
    """Saves i, f, g and o."""

    states = ("h", "c")
    reads = ("gates", "c", "c0")

    def forward(self, v: Arrays) -> Arrays:
        i, f, g, o = split(v["z"], 4)
        i, f, g, o = sigmoid(i), sigmoid(f), jnp.tanh(g), sigmoid(o)
        c = f * v["c_prev"] + i * g
        return {"h": o * jnp.tanh(c), "c": c, "gates": join(i, f, g, o)}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        i, f, g, o = gates = split(v["gates"], 4)
        di, df, dg, do = self._gate_tangents(gates, d)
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

    def saved_tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"gates": join(*self._gate_tangents(split(v["gates"], 4), d))}

    def _gate_tangents(self, gates: list[jax.Array], d: Arrays) -> list[jax.Array]:
        slopes = (sigmoid_slope, sigmoid_slope, tanh_slope, sigmoid_slope)
        parts = zip(slopes, gates, split(d["z"], 4), strict=True)
        return [slope(gate) * dz for slope, gate, dz in parts]


class GRUCell(Cell):
    """Saves r, the update gate u, n, and the n part of `q`."""

    sums = ("z", "q")
    reads = ("gates", "h", "h0")

    def forward(self, v: Arrays) -> Arrays:
        (z_r, z_u, z_n), (q_r, q_u, q_n) = split(v["z"], 3), split(v["q"], 3)
        r, u = sigmoid(z_r + q_r), sigmoid(z_u + q_u)
        n = jnp.tanh(z_n + r * q_n)
        return {"h": (1 - u) * n + u * v["h_prev"], "gates": join(r, u, n, q_n)}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        _, u, n, _ = gates = split(v["gates"], 4)
        _, du, dn, _ = self._gate_tangents(gates, d)
        return {"h": u * d["h_prev"] + (v["h_prev"] - n) * du + (1 - u) * dn}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        r, u, n, q_n = split(v["gates"], 4)
        dz_n = (1 - u) * tanh_slope(n) * d["h"]
        dz_u = (v["h_prev"] - n) * sigmoid_slope(u) * d["h"]
        dz_r = q_n * sigmoid_slope(r) * dz_n
        return {"z": join(dz_r, dz_u, dz_n), "q": join(dz_r, dz_u, r * dz_n), "h_prev": u * d["h"]}

    def saved_tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"gates": join(*self._gate_tangents(split(v["gates"], 4), d))}

    def _gate_tangents(self, gates: list[jax.Array], d: Arrays) -> list[jax.Array]:
        r, u, n, q_n = gates
        (dz_r, dz_u, dz_n), (dq_r, dq_u, dq_n) = split(d["z"], 3), split(d["q"], 3)
        dr, du = sigmoid_slope(r) * (dz_r + dq_r), sigmoid_slope(u) * (dz_u + dq_u)
        return [dr, du, tanh_slope(n) * (dz_n + dr * q_n + r * dq_n), dq_n]


class TanhCell(Cell):
    """Saves nothing: the slope follows from `h`."""

    saved = ()
    reads = ("h",)

    def forward(self, v: Arrays) -> Arrays:
        return {"h": jnp.tanh(v["z"])}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"h": tanh_slope(v["h"]) * d["z"]}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        return {"z": tanh_slope(v["h"]) * d["h"]}


class ReluCell(Cell):
    """Saves nothing. The slope at zero is zero, as in `jax.nn.relu`."""

    saved = ()
    reads = ()

    def forward(self, v: Arrays) -> Arrays:
        return {"h": jax.nn.relu(v["z"])}

    def tangent(self, v: Arrays, d: Arrays) -> Arrays:
        return {"h": jnp.where(v["h"] > 0, d["z"], 0)}

    def adjoint(self, v: Arrays, d: Arrays) -> Arrays:
        return {"z": jnp.where(v["h"] > 0, d["h"], 0)}


CELLS: dict[str, Cell] = {
    "lstm": LSTMCell(),
    "gru": GRUCell(),
    "tanh": TanhCell(),
    "relu": ReluCell(),
}
