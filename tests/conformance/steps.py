"""`jaxrnn.cells`, for the back ends that have single steps."""

import functools

import compositions as of
import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, cast, random_like
from checks import custom_calls

from conformance.backend import Backend
from jaxrnn import cells

TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "bfloat16": 2**-8, "float16": 2**-11}


def to_second_order(lib, step, args, cotangents, direction):
    gradient, pull_back = lib.vjp(lambda a, d: lib.vjp(step, *a)[1](d), args, cotangents)
    return step(*args), gradient, pull_back(direction)


def forward_mode(lib, step, args, cotangents, direction):
    return lib.jvp(lambda *a: lib.vjp(step, *a)[1](cotangents), args, direction)


@functools.cache
def inputs_and_expected(transform, cell):
    """More units than a GPU's block has threads, in numbers that every type holds."""
    widths = (4, 1) if cell == "lstm" else (3, 3, 1)
    args = random_like(tuple(np.empty((2, 4, 37 * width)) for width in widths), 0)
    step = functools.partial(oracle.single_step, cell)
    data = args, *random_like((step(*args), args))
    return data, transform(oracle, step, *data)


class Steps(Backend):
    def check_step(self, transform, cell, dtype):
        data, want = inputs_and_expected(transform, cell)
        step = functools.partial(getattr(cells, cell), implementation=self.implementation)
        program = jax.jit(functools.partial(transform, of.JAX, step)).lower(*cast(data, dtype))
        got = program.compile()(*cast(data, dtype))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {dtype}
        assert_close(got, want, TOLERANCES[dtype])
        return custom_calls(program.as_text())

    @pytest.mark.parametrize("dtype", TOLERANCES)
    @pytest.mark.parametrize("cell", ["lstm", "gru"])
    def test_a_step_to_second_order(self, cell, dtype):
        with self.using({dtype}):
            calls = self.check_step(to_second_order, cell, dtype)
            assert len(calls) == (3 if self.calls else 0)

    @pytest.mark.parametrize("cell", ["lstm", "gru"])
    def test_a_step_in_forward_mode(self, cell):
        assert bool(self.check_step(forward_mode, cell, "float32")) == bool(self.calls)
