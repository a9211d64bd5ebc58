"""Random steps for `lax.scan`, and a comparison of their fused and plain derivatives.

`python bodies.py FIRST COUNT DRAWS [ORDER]` compares COUNT bodies, each on DRAWS sets of arrays,
with derivatives to that ORDER (2 by default). It also compares their values on a set with a NaN.
"""

import collections
import copy
import gc
import math
import random
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from cases import assert_close, cast, score
from jax import lax

import jaxrnn

SMOOTH = [
    *(jnp.tanh, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jax.nn.gelu, jax.nn.mish, jnp.sin),
    *(jnp.negative, jnp.square, jnp.arctan, lax.erf, lax.stop_gradient, jax.nn.log_sigmoid),
    *(jax.nn.softmax, jax.nn.log_softmax, jax.checkpoint(jnp.cos), jax.jit(lambda a: a**3 / 4)),
    lambda a: jnp.expm1(-a * a),
    lambda a: jnp.log(2 + a * a) / jnp.sqrt(1 + a * a),
    lambda a: (2 + jnp.tanh(a)) ** 1.5,
    lambda a: jax.nn.gelu(a, approximate=False),
    lambda a: jax.nn.standardize(a, epsilon=0.1),
    lambda a: a * a.mean(-1, keepdims=True),
    lambda a: jnp.flip(a, -1),
    lambda a: jnp.roll(a, 2, -1),
]
KINKED = [
    *(jax.nn.relu, jax.nn.elu, jax.nn.leaky_relu, jax.nn.hard_sigmoid, jax.nn.soft_sign, jnp.abs),
    lambda a: a * jnp.sign(a) + jnp.floor(a),
    lambda a: jnp.clip(a, -0.3, 0.4),
    lambda a: a - a.max(-1, keepdims=True) * a.min(-1, keepdims=True),
    lambda a: jnp.where((a > 0.1) & ~(a >= 0.6), a * a, -a),
    lambda a: a * (a < 0).any(-1, keepdims=True).astype(a.dtype),
]
BINARY = [jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, lambda a, b: a / (2 + b * b)]

# The type of the states and parameters, and that to which the step casts its products' factors.
TYPES = [
    *[("float64", "float64")] * 5,
    *[("float32", "float32")] * 2,
    *(("float32", "bfloat16"), ("float32", "float16"), ("float64", "float32")),
    *(("bfloat16", "bfloat16"), ("float16", "float16")),
]
# By the narrower of the two.
TOLERANCES = {"float64": 1e-9, "float32": 3e-4, "float16": 1e-2, "bfloat16": 8e-2}
# A sum that passes through an offset of this size loses far more than that.
OFFSETS = {"float64": 1e12, "float32": 1e5, "float16": 256, "bfloat16": 256}


class Body:
    """Each call replays the same choices. The first finds the parameters' shapes."""

    def __init__(self, seed, order=2):
        self.seed, rng = seed, random.Random(seed)
        self.dtype, self.narrow = rng.choice(TYPES)
        self.offset, self.has_kinks = OFFSETS[self.dtype], self.narrow == "float64"
        self.batch = rng.choice([(), (1,), (3,), (5,), (9,), (2, 3)])
        self.steps = rng.choice([2, 3, 7, 7, 37])
        self.widths = rng.sample([1, 3, 4, 6, 8, 18, 70], 2)
        self.states = [rng.choice(self.widths) for _ in range(rng.randint(1, 3))]
        self.reverse, self.shapes = rng.random() < 0.3, {}
        self.mapped = rng.choice([None] * 4 + ["x", "parameters", "per example"])
        self.squash = rng.choice([jnp.tanh, jnp.tanh, lax.erf, jnp.sin])  # tanh may be a network's
        self.second_order = rng.choice(["reverse", "forward"])
        if order < 2 or jnp.dtype(self.narrow).itemsize == 2:  # which has too few digits for it
            self.second_order = None
        jax.eval_shape(lambda: self.scan(lax.scan, None, *self.draw(0)[1:]))

    def draw(self, seed):
        rng = np.random.default_rng([self.seed, seed])

        def noise(*shape, scale=0.5):
            return (rng.normal(size=shape) * scale).astype(self.dtype)

        parameters = [noise(*shape, scale=scale) for shape, scale in self.shapes.values()]
        first = [noise(*self.batch, width) for width in self.states]
        mask = rng.random((self.steps, *self.batch)) < 0.7
        x, far = (noise(self.steps, *self.batch, self.widths[0]) for _ in range(2))
        offset = np.array(self.offset, self.dtype)
        return parameters, first, x, (mask, far + offset, -offset)

    def scan(self, scan, parameters, first, x, others):
        mask, far, offset = others

        def step(carry, now):
            return _Step(self, parameters, offset, carry, *now).results()

        rows, wide = math.prod(self.batch), "float64" if self.dtype == "float64" else "float32"
        shapes = {"loss": (), "pool": first[0].shape, "rows": (rows, rows)}
        shapes["units"] = (self.states[0],) * 2
        totals = {name: jnp.zeros(shape, wide) for name, shape in shapes.items()}
        carry = first, jnp.int32(0), totals
        (last, _, totals), ys = scan(step, carry, (x, mask, far), reverse=self.reverse)
        return last, totals, ys

    def loss(self, results):
        """A total has an error in proportion to its size, which cosines would magnify."""
        last, totals, ys = jax.tree.map(lambda a: a.astype("float64"), results)
        return score((last, ys)) + sum(map(jnp.mean, totals.values())) / self.steps

    def derivatives(self, scan, parameters, first, x, others):
        """Returns the values, and the derivatives."""

        def run(parameters, first, x):
            return self.scan(scan, parameters, first, x, others)

        def twice(tree):
            return jax.tree.map(lambda a: jnp.stack([a, a * -0.7]), tree)

        def function(p, first, x):
            if self.mapped == "x":
                return jax.vmap(run, (None, None, 0))(p, first, twice(x))
            if self.mapped == "parameters":  # some of them
                axes = [0 if n % 3 else None for n in range(len(p))]
                p = [a if axis is None else twice(a) for a, axis in zip(p, axes, strict=True)]
                return jax.vmap(run, (axes, 0, None))(p, twice(first), x)
            return run(p, first, x)

        def with_gradient(*args):
            (_, values), found = jax.value_and_grad(
                lambda a: (self.loss(y := function(*a)), y), has_aux=True
            )(args)
            return values, found

        def first_order(p, first, x):
            if self.mapped == "per example":
                return jax.vmap(with_gradient, (None, None, 0))(p, first, twice(x))
            return with_gradient(p, first, x)

        args = parameters, first, x
        if self.second_order is None:
            return first_order(*args)
        if self.second_order == "forward":
            (values, first), second = jax.jvp(first_order, args, args)
        else:
            penalty = jax.grad(lambda a: (score((y := first_order(*a))[1]), y), has_aux=True)
            second, (values, first) = penalty(args)
        return values, (first, second)

    def lowered(self, scan, args):
        return jax.jit(lambda *a: self.derivatives(scan, *a)).lower(*args)


class _Step:
    def __init__(self, body, parameters, offset, carry, x, mask, far):
        self.body, self.parameters, self.rng = body, parameters, random.Random(-body.seed)
        (self.states, self.time, self.totals), self.mask = carry, mask[..., None]
        self.far, self.way_back = far, offset
        self.pool, self.count = [x, *self.states], 0

    def parameter(self, *shape, scale=0.5):
        self.count += 1
        self.body.shapes[self.count] = shape, scale
        return (
            jnp.ones(shape, self.body.dtype)
            if self.parameters is None
            else self.parameters[self.count - 1]
        )

    def pick(self, width=None):
        value = self.rng.choice(self.pool[-3:] if self.rng.random() < 0.6 else self.pool)
        return value if width in (None, value.shape[-1]) else self.product(value, width)

    def offset(self, width):
        rows = self.body.batch if self.rng.random() < 0.2 else (1,) * len(self.body.batch)
        return self.parameter(*rows, width)

    def product(self, value, width):
        narrow = self.body.narrow

        def matrix(*shape, scale):
            return self.parameter(*shape, scale=scale).astype(narrow)

        return self.multiply(value.astype(narrow), matrix, width).astype(self.body.dtype)

    def multiply(self, value, matrix, width):
        depth = value.shape[-1]
        scale, kind = 0.7 / depth**0.5, self.rng.random()
        if kind < 0.2 and depth % 2 == width % 2 == 0:  # two heads
            heads = value.reshape(*value.shape[:-1], 2, -1)
            matrices = matrix(2, depth // 2, width // 2, scale=scale)
            return jnp.einsum("...hd,hde->...he", heads, matrices).reshape(*value.shape[:-1], -1)
        if kind < 0.4:
            return jnp.einsum("ed,...d->...e", matrix(width, depth, scale=scale), value)
        if kind < 0.5:
            return value @ matrix(depth, width + 2, scale=scale)[:, 1:-1]
        return value @ matrix(depth, width, scale=scale)

    def grow(self):
        rng, a = self.rng, self.pick()
        width, other = a.shape[-1], rng.choice(self.body.widths)
        kinds = ["smooth", "binary", "affine"] * 2 + ["kinked"] * 2 * self.body.has_kinks
        match rng.choice([*kinds, "gates", "joined", "masked", "timed", "padded", "cast", "far"]):
            case "smooth":
                return rng.choice(SMOOTH)(a)
            case "kinked":  # the offset keeps it from ties, which rounding would decide
                return rng.choice(KINKED)(a + self.offset(width))
            case "binary":
                return rng.choice(BINARY)(a, self.pick(width))
            case "affine":
                return self.product(a, other) + self.offset(other)
            case "gates":
                gate, value = jnp.split(self.product(a, 2 * other), 2, -1)
                return jax.nn.sigmoid(gate) * value
            case "joined":
                return self.product(jnp.concatenate([a, self.pick()], -1), other)
            case "masked":
                return jnp.where(self.mask, a, self.pick(width))
            case "timed":
                return a * jnp.where(self.time % 3 == 0, 0.5, 1).astype(a.dtype)
            case "cast":
                return jnp.tanh(a.astype(self.body.narrow)).astype(a.dtype)
            case "far":
                return self.with_far_input(a, self.far.shape[-1])
            case "padded":
                return (
                    jnp.pad(a[..., 1:], [(0, 0)] * (a.ndim - 1) + [(0, 1)]) + a if width > 1 else -a
                )

    def with_far_input(self, a, width):
        """The large input and its offset must meet before any small term joins them."""
        return self.product(a, width) + (self.far + self.way_back) + self.offset(width)

    def renewed(self, state):
        """Each state is bounded and forgets, or rounding errors would grow without limit."""
        width = state.shape[-1]
        if width == self.far.shape[-1] and self.rng.random() < 0.2:
            return self.body.squash(self.with_far_input(state, width))
        return self.body.squash(self.pick(width) * 0.5 + self.product(state, width) * 0.5)

    def added_up(self, h):
        """Returns the sums over time, some of which gain a term."""
        rows = h.reshape(-1, h.shape[-1])
        terms = {
            "loss": lambda: jnp.sum(self.pick() ** 2) / 100,
            "pool": lambda: h,
            "rows": lambda: rows @ rows.T,
            "units": lambda: rows.T @ rows,
        }
        return {
            name: total + terms[name]().astype(total.dtype) if self.rng.random() < 0.2 else total
            for name, total in self.totals.items()
        }

    def results(self):
        rng = self.rng
        for _ in range(rng.randint(2, 7)):
            self.pool.append(self.grow())
        new = list(map(self.renewed, self.states))
        if len(new) > 1 and new[0].shape == new[1].shape and rng.random() < 0.3:
            new[1] = self.states[0]
        self.pool += new
        ys = [self.pick(rng.choice([None, 5])) for _ in range(rng.randint(0, 2))]
        ys += [self.pick().mean()] * (rng.random() < 0.2)
        return (new, self.time + 1, self.added_up(new[0])), ys


def _assert_as_accurate(body, args, got, want):
    """Some steps amplify rounding. Ours must then be about as near to float64 as the scan is."""
    wide = copy.copy(body)
    wide.dtype = wide.narrow = "float64"
    args = *cast(args[:3], "float64"), (args[3][0], *cast(args[3][1:], "float64"))
    exact = wide.lowered(lax.scan, args).compile()(*args)
    for ours, theirs, true in zip(
        *map(jax.tree.leaves, cast((got, want, exact), "float64")), strict=True
    ):
        allowed = 3 * abs(theirs - true).max() + TOLERANCES[body.narrow] * abs(true).max(
            initial=0.01
        )
        np.testing.assert_allclose(ours, true, rtol=0, atol=allowed)


@jaxrnn.default_implementation("cpu")  # or the smallest steps would be left to XLA
def compare(seed, draws, order=2):
    """Returns what the body ran on, its number of kernel calls, and if float64 had to judge."""
    body, is_sensitive = Body(seed, order), False
    (entry,) = jaxrnn.explain(lambda *a: body.scan(jaxrnn.scan, *a), *body.draw(0))
    ours, theirs = (body.lowered(scan, body.draw(0)) for scan in (jaxrnn.scan, lax.scan))
    kernels = ours.as_text().count("custom_call @jaxrnn_")
    ours, theirs = ours.compile(), theirs.compile()
    for draw in range(draws):
        args = body.draw(draw)
        got, want = ours(*args), theirs(*args)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
        # XLA's own derivative of a maximum is 0 / 0 if it rounds the operand in two ways.
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(want)):
            print(seed, "has NaN unfused in draw", draw)
            continue
        assert all(np.isfinite(array).all() for array in jax.tree.leaves(got))
        try:  # Some derivatives are sums that cancel, as where a softmax follows a shift.
            assert_close(got, want, TOLERANCES[body.narrow], floor=0.01)
        except AssertionError:
            if body.narrow == "float64":
                raise
            _assert_as_accurate(body, args, got, want)
            is_sensitive = True
    args = body.draw(draws)
    args[2].flat[random.Random(seed).randrange(args[2].size)] = np.nan
    found = (jax.tree.map(np.isnan, run(*args)[0]) for run in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, *found)
    return entry, kernels, is_sensitive


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    gc.set_threshold(50_000, 50, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    warnings.filterwarnings("error", "jaxrnn")
    first, count, draws, order = map(int, [*sys.argv[1:], 2][:4])
    tally = collections.Counter()
    for seed in range(first, first + count):
        try:
            entry, kernels, is_sensitive = compare(seed, draws, order)
            outcome = entry.implementation + ", judged by float64" * is_sensitive
            reason = entry.reason * (entry.implementation == "scan")
            print(seed, outcome, f"with {kernels} kernel calls", reason, flush=True)
        except Exception as error:
            outcome = "WRONG"
            print(seed, outcome, repr(error)[:600], flush=True)
        tally[outcome] += 1
        if seed % 20 == 0:
            jax.clear_caches()
    print(dict(tally))
    sys.exit(tally["WRONG"] > 0)
