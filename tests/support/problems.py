"""A network with its inputs, as a back end runs it and as the oracle does."""

import functools

import jax
import numpy as np
import oracle
from cases import assert_close, build, case, cast, random_like
from compositions import JAX

ALL_FLAGS = ("lengths", "mask", "resets")
# For B=3 and T=5. A row is empty, and resets fall on first, skipped and last steps.
FLAGS = {
    "lengths": np.array([4, 0, 5], np.int32),
    "mask": np.array([[1, 1, 0, 1, 1], [1, 0, 1, 1, 0], [0, 1, 1, 0, 1]], bool),
    "resets": np.array([[1, 0, 1, 1, 1], [0, 0, 1, 0, 0], [0, 0, 1, 0, 1]], bool),
}
_OPTIONS = ("activation", "gate_activation", "gate_clip", "reset_after", "reverse")
_ACTIVATIONS = {
    jax.numpy.sin: oracle.np.sin,
    "hard_sigmoid": lambda z: oracle.np.clip(z / 6 + 0.5, 0, 1),
    "relu": oracle.relu,
    "elu": lambda z: oracle.np.where(z > 0, z, oracle.np.expm1(z)),
}


def _flags(batch, steps):
    if (batch, steps) == (3, 5):
        return FLAGS
    rng = np.random.default_rng(2)
    mask, resets = rng.random((2, batch, steps)) < [[[0.8]], [[0.25]]]
    lengths = rng.integers((steps + 1) // 2, steps + 1, batch, np.int32)
    lengths[0], lengths[1:2] = steps, 0
    return {"lengths": lengths, "mask": mask, "resets": resets}


def real_steps(x, flags):
    batch, steps, _ = x.shape
    lengths = flags.get("lengths", np.full(batch, steps))
    return (np.arange(steps) < lengths[:, None]) & flags.get("mask", True)


class Problem:
    """`settings` are the sizes that `case` takes and the options that the network's class does.

    Every H costs the emulator new kernels, so most tests leave it as it is.
    """

    def __init__(self, cell, flags=(), **settings):
        self.cell = cell
        self.options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
        self.args = self.weights, self.x, self.state = case(cell, **{"hidden": 6} | settings).args
        self.rnn = build(cell, self.weights, **self.options)
        self.flags = {name: _flags(*self.x.shape[:2])[name] for name in flags}
        uses = {"w_proj": "proj" in settings, "peepholes": "peepholes" in settings}
        uses[self.x.dtype.name] = True
        # By the names that an `UnsupportedError` gives them.
        self.features = {cell, *flags, *self.options, *(name for name in uses if uses[name])}

    def on(self, implementation, precision):
        def run(weights, x, state, flags):
            rnn = build(self.cell, weights, **self.options)
            return rnn(x, state, precision=precision, implementation=implementation, **flags)

        return run

    def by_the_oracle(self, weights, x, state, flags):
        options = {name: _ACTIVATIONS.get(value, value) for name, value in self.options.items()}
        real, resets = real_steps(x, flags), flags.get("resets")
        return oracle.run(self.cell, weights, x, state, real, resets, **options)

    @property
    def real(self):
        return real_steps(self.x, self.flags)[..., None]

    def spoil(self, sequence):
        """With NaN at each step that must not be read."""
        return np.where(self.real, sequence, np.array(np.nan, sequence.dtype))

    @functools.cached_property
    def cotangents(self):
        h = jax.tree.leaves(self.state)[0]
        width = len(self.rnn.layers[0]) * h.shape[-1]
        return random_like((np.empty((*self.x.shape[:2], width), self.x.dtype), self.state))

    def with_gradients(self, implementation, precision, args=None, cotangents=None):
        """The outputs and the gradients. Calls that differ only in their data share a program."""
        data = args or self.args, cotangents or self.cotangents, self.flags
        return jax.device_get(_with_gradients(self, implementation, precision, *data))

    def gradients_by_the_oracle(self, args=None, cotangents=None):
        data = cast((args or self.args, cotangents or self.cotangents), "float64")
        with np.errstate(over="ignore"):
            return oracle.with_gradients(lambda *a: self.by_the_oracle(*a, self.flags), *data)

    @functools.cached_property
    def expected(self):
        return self.gradients_by_the_oracle()

    def check(self, implementation, precision, tolerance=2e-5):
        """Values and gradients, with NaN at the skipped steps of `x` and of `y`'s cotangent."""
        dy, d_state = self.cotangents
        data = (self.weights, self.spoil(self.x), self.state), (self.spoil(dy), d_state)
        got = (y, _), (_, dx, _) = self.with_gradients(implementation, precision, *data)
        assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {self.x.dtype}
        assert_close(got, self.expected, tolerance)
        assert not np.where(self.real, 0, y).any() and not np.where(self.real, 0, dx).any()

    def check_transform(self, transform, implementation, precision, tolerance=2e-5, spoil=True):
        """`transform(library, run, args, flags)` must give the same with JAX and the oracle."""
        run = functools.partial(transform, JAX, self.on(implementation, precision))
        args = self.weights, self.spoil(self.x) if spoil else self.x, self.state
        got = jax.jit(run)(args, self.flags)
        assert_close(got, transformed_oracle(self, transform), tolerance)


# Tests that ask for the same problem share its programs and the oracle's results.
problem = functools.cache(Problem)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _with_gradients(problem, implementation, precision, args, cotangents, flags):
    run = problem.on(implementation, precision)
    outputs, pull_back = jax.vjp(lambda *args: run(*args, flags), *args)
    return outputs, pull_back(cotangents)


@functools.cache
def transformed_oracle(problem, transform):
    return transform(oracle, problem.by_the_oracle, cast(problem.args, "float64"), problem.flags)
