"""The ends of the number line, and what 16-bit networks must still do in 32 bits."""

import functools

import jax
import numpy as np
import pytest
from cases import assert_close, cast, saturate
from problems import problem

import jaxrnn
from conformance.backend import Backend


def cancelling(count, axis=0, rank=1):
    """Terms whose sum is `count - 2` in float32, and 0 if a partial sum is kept in 16 bits."""
    return np.reshape([4096, *[1] * (count - 2), -4096], [-1] + [1] * (rank - 1 - axis))


class Numerics(Backend):
    @pytest.mark.parametrize("size", [88, 1e30])
    @pytest.mark.parametrize("where", ["x", "bias"])
    @pytest.mark.parametrize("cell", ["lstm", "gru"])
    def test_saturated_gates(self, cell, where, size):
        p = problem(cell, ("lengths",), bias="ih", reverse=True)
        args = saturate(p.args, where, size)
        # A saturated slope is a difference from 1, as in `1 - tanh(z) ** 2`.
        assert_close(p.with_gradients(*self.exact, args), p.gradients_by_the_oracle(args), floor=1)

    @pytest.mark.parametrize("scale", [2.0**-90, 2.0**100])
    def test_cotangents_keep_their_range(self, scale):
        p = problem("lstm", self.flags, layers=2, directions=2)
        scaled = jax.tree.map(lambda a: a * np.float32(scale), p.cotangents)
        _, gradients = p.with_gradients(*self.exact, cotangents=scaled)
        assert_close(gradients, jax.tree.map(lambda a: a * scale, p.expected[1]))

    @pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 256), ("float16", 2048)])
    def test_a_16_bit_state_is_carried_in_float32(self, dtype, start):
        """Each step adds 1 to `c`, which at this size the type would round away."""
        weights = jaxrnn.Weights(np.zeros((1, 24)), np.zeros((6, 24)), np.full(24, 20.0))
        state = np.zeros((1, 6)), np.full((1, 6), start)
        rnn, x, state = cast((jaxrnn.LSTM([[weights]]), np.zeros((8, 1)), state), dtype)
        _, (_, c) = rnn(x, state, implementation=self.implementation)
        assert c.dtype == dtype
        assert_close(c, np.full((1, 6), start + 8), 0)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_16_bit_numbers_are_summed_in_float32(self, dtype):
        """Every term and result is an integer that the type holds, so each must be exact."""
        p = problem("relu", dtype=dtype, bias="ih")
        batch, steps, inputs = p.x.shape

        def both(w_hh=0, x=1, h=1, dy=0):
            weights = {"weight_ih_l0": 1, "weight_hh_l0": w_hh, "bias_ih_l0": 1}
            data = jax.tree.map(
                lambda like, values: np.broadcast_to(values, like.shape).astype(like.dtype),
                (p.args, p.cotangents),
                ((weights, x, h), (dy, 0)),
            )
            got = p.with_gradients(self.implementation, None, *data)
            return got, cast(p.gradients_by_the_oracle(*data), dtype)

        # Over the inputs, and over the units, all of which feed the first.
        got, want = both(w_hh=np.eye(6, 1), x=cancelling(inputs), h=cancelling(6))
        assert_close(got[0], want[0], 0)
        # The gradients: over the rows, over the steps, and over the units of the first step.
        for changes in (
            {"dy": cancelling(batch, 0, 3)},
            {"dy": cancelling(steps, 1, 3)},
            {"dy": cancelling(6) * np.eye(steps, 1), "w_hh": 1 / 8},
        ):
            got, want = both(**changes)
            assert_close(got[1], want[1], 0)

    def test_a_float32_state_streams_a_bfloat16_network_without_loss(self):
        p = problem("lstm", dtype="bfloat16")
        rnn = functools.partial(p.rnn, implementation=self.implementation)
        start = cast(p.state, "float32")
        y, whole = rnn(p.x, start)
        streamed, _ = jax.lax.scan(
            lambda state, x: rnn(x[:, None], state)[::-1], start, p.x.swapaxes(0, 1)
        )
        assert (y.dtype, whole[1].dtype) == ("bfloat16", "float32")
        assert_close(streamed, whole, 1e-6)
