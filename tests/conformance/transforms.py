"""Derivatives of every mode and order, `vmap` and control flow, all against the oracle."""

import compositions as of
import jax
import numpy as np
import pytest
from cases import CELLS, OWN_CELLS, assert_close, cast
from problems import problem

from conformance.backend import Backend


def _name(value):
    return getattr(value, "__name__", None)


every_derivative = pytest.mark.parametrize(
    ("transform", "cell", "settings"),
    [
        *((of.jvp, cell, {"reverse": n % 2 == 1}) for n, cell in enumerate(CELLS)),
        (of.jvp_of_jvp, "lstm", {}),
        (of.grad_of_grad, "lstm", {"reverse": True}),
        (of.grad_of_jvp, "gru", {"reverse": True}),
        (of.jvp_of_grad, "gru", {}),
        (of.hessian, "tanh", {}),
        (of.checkpointed_penalty, "relu", {}),
        # Only a penalty reaches the CPU kernels' `Curve`: a tangent of the weights is left to XLA.
        *((second, cell, {}) for cell in OWN_CELLS for second in (of.penalty, of.jvp_of_grad)),
    ],
    ids=_name,
)
every_transform = pytest.mark.parametrize(
    ("transform", "cell"),
    [
        (of.checkpoint, "tanh"),
        (of.scan, "tanh"),
        (of.grad_of_vmap_over_data, "lstm"),
        (of.grad_of_vmap_over_weights, "gru"),
        (of.vmap_with_constant_lengths, "gru"),
        (of.vmap_of_grad_over_x, "tanh"),
        (of.vmap_of_grad_over_weights, "tanh"),
        (of.vmap_of_grad_over_flags, "tanh"),
        (of.many_cotangents, "tanh"),
        (of.transposed_pull_back, "tanh"),
        (of.jacobians_in_the_weights, "tanh"),
    ],
    ids=_name,
)


class Transforms(Backend):
    @every_derivative
    def test_a_derivative(self, transform, cell, settings):
        """With NaN in the padding, and in the widest type that the back end has."""
        dtype, tolerance = ("float64", 1e-11)
        if dtype in self.unsupported:
            dtype, tolerance = "float32", 2e-5
        p = problem(cell, self.flags, dtype=dtype, **settings)
        with self.using({cell}):
            p.check_transform(transform, *self.exact, tolerance)

    @every_transform
    def test_a_transform(self, transform, cell):
        problem(cell, self.flags).check_transform(transform, *self.exact, spoil=False)

    def test_vmap_over_nothing(self):
        p = problem("tanh")

        def loss(rnn, xs):
            return jax.vmap(lambda x: self.call(rnn, x))(xs)[0].sum()

        gradient = jax.jit(jax.grad(loss))(p.rnn, p.x[None][:0])
        assert_close(gradient, jax.tree.map(np.zeros_like, p.rnn), 0)

    def test_disable_jit(self):
        p = problem("tanh")
        with jax.disable_jit():
            outputs, pull_back = jax.vjp(lambda *args: p.on(*self.exact)(*args, {}), *p.args)
            assert_close((outputs, pull_back(p.cotangents)), p.expected)

    def test_eager_calls_compile_once_for_all_lengths_and_cotangents(self, caplog):
        p = problem("tanh", ("lengths",))

        def run(lengths):
            def call(x):
                return self.call(p.rnn, x, p.state, lengths=lengths)

            _, pull_back = jax.vjp(call, p.x)
            results = call(p.x), pull_back(p.cotangents), pull_back(p.cotangents)
            return jax.block_until_ready(results)  # or a call still running would count as a leak

        run(np.int32([1, 4, 3]))
        with jax.log_compiles():
            outputs, first, again = run(p.flags["lengths"])
            full, _, _ = run(np.int32([5, 5, 5]))
            assert "Compiling" not in caplog.text
            jax.jit(lambda x: x + 1)(p.x)
            assert "Compiling" in caplog.text
        assert_close((outputs, first), (p.expected[0], p.expected[1][1]))
        assert_close(again, first, 0)
        assert_close(full, p.by_the_oracle(*cast(p.args, "float64"), {}))
