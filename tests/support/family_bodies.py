"""Runs the steps of `families.py`, and compares their fused and plain values and derivatives.

`python family_bodies.py FIRST COUNT` compares COUNT seeds of each family. It prints the seed and
the step of each failure, and then how many bodies of each family ran on the general kernel.
"""

import argparse
import collections
import contextlib
import functools
import gc
import math
import random
import sys
import warnings
from typing import NamedTuple

import bodies
import jax
import jax.numpy as jnp
import numpy as np
from cases import assert_close, score
from families import FAMILIES
from jax import lax

import jaxrnn

# A set of arrays is drawn again if a choice of the plain scan is closer to a tie than this.
LEAST_MARGINS = {"float64": 1e-9, "float32": 1e-5}
_MOST_ATTEMPTS = 300
_ROLES = "parameter", "state", "input"


class Array(NamedTuple):
    """An array that a step has asked for. An input has a leading axis of time besides."""

    role: str
    has_gradient: bool
    draw: object  # from a NumPy generator and the leading axes to its value
    is_complex: bool = False  # then it is drawn as pairs of reals, along a last axis


class Step:
    """What a family sees: random choices, arrays on request, and robust discrete operations.

    Without `arrays`, it notes each request in the body and makes the array up.
    """

    def __init__(self, body, arrays=None, has_margins=False):
        self.body, self.arrays, self.has_margins, self.margins = body, arrays, has_margins, []
        self.rng = random.Random(f"{body.family} step {body.seed}")

    def pick(self, *options):
        return self.rng.choice(options)

    def lasts(self, *lengths):
        self.body.steps = self.pick(*lengths)

    def _request(self, array):
        if self.arrays is not None:
            return next(self.arrays[array.role])
        self.body.requests.append(array)
        return _as_used(array, array.draw(np.random.default_rng(0), ()))

    def _floats(self, role, shape, scale=0.5, is_complex=False, grad=True):
        def draw(rng, leading):
            noise = rng.normal(size=(*leading, *shape, *[2] * is_complex))
            return np.asarray(noise * scale, self.body.dtype)

        return self._request(Array(role, grad, draw, is_complex))

    def _integers(self, role, shape, low, high, dtype="int32"):
        def draw(rng, leading):
            return rng.integers(low, high, (*leading, *shape), dtype)

        return self._request(Array(role, False, draw))

    def _key(self, role):
        def draw(rng, leading):
            return jax.random.wrap_key_data(rng.integers(2**32, size=(*leading, 2), dtype="uint32"))

        return self._request(Array(role, False, draw))

    def parameter(self, *shape, **options):
        return self._floats("parameter", shape, **options)

    def state(self, *shape, **options):
        return self._floats("state", shape, **options)

    def input(self, *shape, **options):
        return self._floats("input", shape, **options)

    def integer_parameter(self, *shape, **options):
        return self._integers("parameter", shape, **options)

    def integer_state(self, *shape, **options):
        return self._integers("state", shape, **options)

    def integer_input(self, *shape, **options):
        return self._integers("input", shape, **options)

    def key_state(self):
        return self._key("state")

    def key_input(self):
        return self._key("input")

    def _note_margin(self, distance, a):
        """Notes how close `a` is to a tie. A NaN is no tie: both programs must treat it alike."""
        if self.has_margins:
            distances = jnp.abs(distance(lax.stop_gradient(a)))
            self.margins.append(jnp.where(jnp.isnan(distances), 1, distances).min())

    def decides_between(self, scores):
        self._note_margin(_lead, scores)

    def argmax(self, scores):
        self.decides_between(scores)
        return jnp.argmax(scores, -1)

    def categorical(self, key, logits):
        self._note_margin(lambda a: _lead(a + jax.random.gumbel(key, a.shape, a.dtype)), logits)
        return jax.random.categorical(key, logits)

    def is_positive(self, a):
        self._note_margin(lambda a: a, a)
        return a > 0

    def truncated(self, a, dtype):
        self._note_margin(lambda a: jnp.where(jnp.abs(a) < 1e6, a - jnp.round(a), 1), a)
        return a.astype(dtype)


def _lead(scores):
    """Returns how far the largest score along the last axis is ahead of the next."""
    ordered = jnp.sort(scores)
    return ordered[..., -1] - ordered[..., -2] if scores.shape[-1] > 1 else jnp.ones_like(scores)


def _as_used(array, value):
    return lax.complex(value[..., 0], value[..., 1]) if array.is_complex else jnp.asarray(value)


def _as_compared(value):
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return jnp.stack([value.real, value.imag]) if jnp.iscomplexobj(value) else value


def _is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


class FamilyBody(bodies.Body):
    """A body whose step comes from a family. It must be built and used inside `settings()`."""

    def __init__(self, family, seed, order=2):
        self.family, self.seed, rng = family, seed, random.Random(f"{family} {seed}")
        self.dtype = rng.choice(["float32", "float32", "float64"])
        self.steps, self.reverse = rng.choice([2, 3, 7, 7, 37]), rng.random() < 0.3
        self.mapped = rng.choice([None] * 5 + ["x", "parameters", "per example"])
        self.second_order = rng.choice(["reverse", "forward"]) if order > 1 else None
        self.requests = []
        with self.settings():
            jax.eval_shape(lambda: FAMILIES[family](Step(self)))

    def __str__(self):
        options = "dtype", "steps", "reverse", "mapped", "second_order"
        with self.settings():  # wrapped, `lax.scan` leaves the margins out
            program = jax.make_jaxpr(lambda *a: self.scan(functools.partial(lax.scan), *a))
            return f"{ {name: getattr(self, name) for name in options} }\n{program(*self.draw(0))}"

    @contextlib.contextmanager
    def settings(self):
        """These are a user's: JAX's own promotion, and 64-bit types only for a float64 body."""
        with (
            jax.enable_x64(self.dtype == "float64"),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    def draw(self, seed):
        """Returns the parameters, states and inputs that have a gradient, and then all others."""
        rng = np.random.default_rng([self.seed, seed])
        groups = {role: [] for role in (*_ROLES, None)}
        for array in self.requests:
            value = array.draw(rng, (self.steps,) if array.role == "input" else ())
            groups[array.role if array.has_gradient else None].append(value)
        return tuple(groups.values())

    def scan(self, scan, *arguments):
        """Returns the results, and the margins of the choices.

        Only `lax.scan` computes the margins, so the fused step has nothing but the family's work.
        """
        groups = dict(zip((*_ROLES, None), map(iter, arguments), strict=True))
        arrays = {role: [] for role in _ROLES}
        for array in self.requests:
            value = next(groups[array.role if array.has_gradient else None])
            arrays[array.role].append(_as_used(array, value))

        def step(states, inputs):
            now = arrays | {"state": states, "input": inputs}
            own = Step(self, {role: iter(values) for role, values in now.items()}, scan is lax.scan)
            new, outputs = FAMILIES[self.family](own)
            return new, (outputs, own.margins)

        last, (ys, margins) = scan(step, arrays["state"], arrays["input"], reverse=self.reverse)
        return list(map(_as_compared, [*last, *ys])), margins

    def derivatives(self, scan, *arguments):
        values, found = super().derivatives(scan, *arguments)
        if self.second_order == "forward":  # only the float results have tangents to compare
            first, ((tangents, _), second) = found
            found = first, list(filter(_is_float, tangents)), second
        return values, found

    def loss(self, results):
        """Its scale keeps the gradients near one, since a second derivative takes their cosines."""
        floats = filter(_is_float, results[0])
        return sum(score(array) / math.sqrt(array.size) for array in floats)


def _assert_alike(got, want, tolerance):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    for n, (ours, theirs) in enumerate(pairs):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"in result {n}"
        if _is_float(theirs):
            ours, theirs = np.asarray(ours), np.asarray(theirs)
            np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs), f"in result {n}")
            assert_close(np.nan_to_num(ours), np.nan_to_num(theirs), tolerance, floor=0.01)
        else:
            np.testing.assert_array_equal(ours, theirs, f"in result {n}")


def _without_ties(body, plain, draws, with_nan=False):
    """Yields sets of arguments on which no choice is near a tie, with the plain scan's results."""
    for attempt in range(_MOST_ATTEMPTS):
        arguments = body.draw(attempt)
        if with_nan:
            rng = random.Random(attempt)
            (x := rng.choice(arguments[2])).flat[rng.randrange(x.size)] = np.nan
        (values, margins), derivatives = plain(*arguments)
        if all(np.min(margin) > LEAST_MARGINS[body.dtype] for margin in margins):
            yield arguments, values, derivatives
            if not (draws := draws - 1):
                return
    raise AssertionError("nearly every set of arrays has a near tie")


@jaxrnn.default_implementation("cpu")  # or the smallest steps would be left to XLA
def compare(family, seed, draws=2, order=2):
    """Raises if the fused body differs. Returns why it is not on the general kernel, or None."""
    body = FamilyBody(family, seed, order)
    with body.settings():
        arguments, tolerance = body.draw(0), bodies.TOLERANCES[body.dtype]
        (entry,) = jaxrnn.explain(lambda *a: body.scan(jaxrnn.scan, *a), *arguments)
        ours, theirs = (body.lowered(scan, arguments) for scan in (jaxrnn.scan, lax.scan))
        kernels = ours.as_text().count("custom_call @jaxrnn_")
        ours, theirs = ours.compile(), theirs.compile()
        for arguments, values, derivatives in _without_ties(body, theirs, draws):
            assert not any(np.isnan(a).any() for a in filter(_is_float, values)), "the scan has NaN"
            (our_values, _), our_derivatives = ours(*arguments)
            _assert_alike(our_values, values, tolerance)
            _assert_alike(our_derivatives, derivatives, tolerance)
        for arguments, values, _ in _without_ties(body, theirs, 1, with_nan=True):
            _assert_alike(ours(*arguments)[0][0], values, tolerance)
    if entry.implementation != "loop":
        return f"{entry.implementation}, since {entry.reason}"
    # The values and each order of derivative take at least one call.
    return None if kernels > order else f"its derivatives call a kernel only {kernels} times"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--draws", type=int, default=2, help="sets of arrays for each body")
    parser.add_argument("--order", type=int, choices=[1, 2], default=2, help="of the derivatives")
    options = parser.parse_args()
    gc.set_threshold(50_000, 50, 100)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    warnings.filterwarnings("error", "jaxrnn")
    on_kernel, wrong = collections.Counter(), collections.defaultdict(list)
    for seed in range(options.first, options.first + options.count):
        for family in options.families:
            try:
                obstacle = compare(family, seed, options.draws, options.order)
            except Exception as error:
                wrong[family].append(seed)
                print(family, seed, "WRONG", f"{type(error).__name__}: {str(error)[:900]}")
                print(FamilyBody(family, seed, options.order), flush=True)
            else:
                on_kernel[family] += obstacle is None
                print(family, seed, obstacle or "on the general kernel", flush=True)
        jax.clear_caches()
    for family in options.families:
        failures = f", WRONG at seeds {wrong[family]}" if family in wrong else ""
        print(f"{family}: {on_kernel[family]} of {options.count} on the general kernel{failures}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
