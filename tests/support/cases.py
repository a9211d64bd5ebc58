"""Random networks, and comparisons, that the tests share."""

import collections
import os
import re
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jaxrnn

COMMON_CELLS = ["lstm", "gru", "tanh", "relu"]  # other libraries have these too
OWN_CELLS = []  # see docs/adding.md
CELLS = COMMON_CELLS + OWN_CELLS  # in the order of lib/cell.h
IMPLEMENTATIONS = ["reference", "cpu"]


def build(cell, weights, **options):
    """A network from PyTorch-named arrays, which may be tracers."""
    layers = []
    while f"weight_ih_l{len(layers)}" in weights:
        suffixes = [f"_l{len(layers)}{tail}" for tail in oracle.TAILS]
        layers.append([
            jaxrnn.Weights(
                w_ih=weights["weight_ih" + s].T,
                w_hh=weights["weight_hh" + s].T,
                b_ih=weights.get("bias_ih" + s),
                b_hh=weights.get("bias_hh" + s),
                w_proj=weights["weight_hr" + s].T if "weight_hr" + s in weights else None,
                peepholes=weights.get("peepholes" + s),
            )
            for s in suffixes
            if "weight_ih" + s in weights
        ])  # fmt: skip
    if cell in ("lstm", "gru"):
        return getattr(jaxrnn, cell.upper())(layers, **options)
    return jaxrnn.SimpleRNN(layers, **{"activation": cell, **options})


class Case(NamedTuple):
    rnn: Any
    weights: dict
    x: Any
    state: Any

    @property
    def args(self):
        return self.weights, self.x, self.state


def case(
    cell,
    batch=3,
    steps=5,
    inputs=4,
    hidden=7,
    layers=1,
    directions=1,
    dtype="float32",
    seed=0,
    **kw,
):
    """Unequal sizes, with random biases and states, as NumPy arrays."""
    rng = np.random.default_rng(seed)
    weights = oracle.random_weights(rng, cell, inputs, hidden, layers, directions, **kw)
    h, c = (
        rng.uniform(-1, 1, (layers * directions, batch, width))
        for width in (kw.get("proj") or hidden, hidden)
    )
    x = rng.normal(size=(batch, steps, inputs))
    weights, x, state = cast((weights, x, (h, c) if cell == "lstm" else h), dtype)
    return Case(build(cell, weights), weights, x, state)


def cast(tree, dtype):
    return jax.tree.map(lambda a: np.asarray(a).astype(jnp.dtype(dtype)), tree)


def random_like(tree, seed=1):
    """Multiples of 1/32, which every float type holds exactly."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: (rng.integers(-64, 65, a.shape) / 32).astype(a.dtype), tree)


def saturate(args, where, size):
    """The arguments, with numbers of that size and both signs in some of one array."""
    weights, x, state = jax.tree.map(np.copy, args)
    # Or a small weight would bring a large input back to where rounding decides its gradient.
    for name in {"weight_ih_l0", "weight_ih_l0_reverse"} & set(weights):
        weights[name][:, 0] += np.sign(weights[name][:, 0])
    part = {"x": x[:, 1::2, 0], "bias": weights["bias_ih_l0"][::3], "c": state[-1][..., ::2]}[where]
    part[...] = np.copysign(size, part)
    return weights, x, state


def score(outputs, xp=jnp):
    """A loss with curvature, in which each element counts differently. `xp` is a NumPy."""
    phases = random_like(outputs)
    return sum(jax.tree.leaves(jax.tree.map(lambda a, p: xp.sum(xp.cos(a + p)), outputs, phases)))


def assert_close(got, want, tolerance=2e-5, floor=0):
    """The tolerance is relative to each array's own largest element, so zeros must be exact.

    Where a result is a sum that cancels, `floor` gives the size of its terms.
    """
    got, want = jax.tree.leaves(cast(got, "float64")), jax.tree.leaves(cast(want, "float64"))
    assert want, "nothing to compare"
    assert [a.shape for a in got] == [a.shape for a in want]
    for n, (a, b) in enumerate(zip(got, want, strict=True)):
        scale = np.abs(b[np.isfinite(b)]).max(initial=floor)
        np.testing.assert_allclose(
            a, b, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=f"in array {n}"
        )


def child_environment(**variables):
    """For a Python process that imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | variables


def sweep_counts(program):
    """How often a program's text calls each kind of CPU kernel."""
    return dict(collections.Counter(re.findall(r"[\"@]jaxrnn_[a-z]+_([a-z]+)_v1", program)))
