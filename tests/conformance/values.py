"""Values and gradients, for every cell, argument and type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CELLS, assert_close, cast
from problems import ALL_FLAGS, problem

import jaxrnn
from conformance.backend import Backend

every_type = pytest.mark.parametrize(
    ("cell", "dtype", "layers"),
    [("lstm", "bfloat16", 2), ("gru", "float16", 2), ("tanh", "float32", 1)],
)


def counter(directions=1, **options):
    """Its output is the running sum of its positive inputs."""
    one = np.ones((1, 1), "float32")
    return jaxrnn.SimpleRNN([[jaxrnn.Weights(one, one)] * directions], activation="relu", **options)


@functools.cache
def with_dropout(implementation, precision):
    p = problem("tanh", layers=2)
    options = {"precision": precision, "implementation": implementation}
    return jax.device_get(p.rnn(p.x, p.state, dropout=0.4, key=jax.random.key(1), **options))


class Values(Backend):
    def stack(self, cell):
        return problem(cell, self.flags, layers=1 if cell == "relu" else 2, directions=2)

    @pytest.mark.parametrize("cell", CELLS)
    def test_a_bidirectional_stack(self, cell):
        self.check(self.stack(cell))

    @pytest.mark.parametrize(
        ("cell", "flags", "settings"),
        [
            ("lstm", (), {"bias": False}),
            ("gru", (), {"bias": "hh", "reverse": True}),
            ("gru", ("lengths",), {"bias": "ih", "reverse": True}),
            ("lstm", ("mask",), {"bias": "hh"}),
            ("gru", ("resets",), {"directions": 2}),
            ("lstm", ("lengths",), {"bias": "ih", "reverse": True}),
            ("tanh", ("lengths",), {"steps": 1}),
        ],
    )
    def test_flags_directions_and_absent_biases(self, cell, flags, settings):
        self.check(problem(cell, flags, **settings))

    @pytest.mark.parametrize("cell", ["lstm", "gru"])
    def test_float64(self, cell):
        self.check(problem(cell, self.flags, dtype="float64", reverse=True), 1e-13)

    @pytest.mark.parametrize(
        ("cell", "settings"),
        [
            ("lstm", {"proj": 3, "layers": 2, "directions": 2}),
            ("lstm", {"peepholes": True, "gate_clip": 0.4}),
            ("lstm", {"activation": jnp.sin, "gate_activation": "hard_sigmoid"}),
            ("gru", {"reset_after": False, "reverse": True}),
            ("gru", {"bias": "ih", "gate_clip": 0.3, "activation": "relu"}),
            ("tanh", {"activation": "elu"}),
            ("relu", {"gate_clip": 0.5}),
        ],
    )
    def test_cell_variants(self, cell, settings):
        self.check(problem(cell, self.flags, **settings))

    @every_type
    def test_the_default_precision(self, cell, dtype, layers):
        p = problem(cell, dtype=dtype, layers=layers)
        p.check(self.implementation, None, self.tolerances[dtype])

    @pytest.mark.parametrize(
        ("rnn", "state", "flags", "y", "h"),
        [
            (counter(2), None, {"lengths": 2}, [[1, 11, 0, 0], [11, 10, 0, 0]], [11, 11]),
            (counter(reverse=True), None, {"mask": [1, 0, 1, 0]}, [[101, 0, 100, 0]], [101]),
            (
                counter(2),
                np.float32([[0.5], [0.25]]),
                {"resets": [1, 0, 0, 1]},
                [[1, 11, 111, 1000], [111, 110, 100, 1000.25]],
                [1000, 111],
            ),
        ],
        ids=ALL_FLAGS,
    )
    def test_a_worked_example(self, rnn, state, flags, y, h):
        with self.using(flags):
            got = self.call(rnn, np.float32([[1], [10], [100], [1000]]), state, **flags)
            assert (np.transpose(got[0]).tolist(), np.ravel(got[1]).tolist()) == (y, h)

    def test_a_long_sequence(self):
        _, h = self.call(counter(), np.ones((self.long_sequence, 1), "float32"))
        assert h.item() == self.long_sequence

    def test_an_empty_batch_and_no_steps(self):
        p = problem("lstm", directions=2)
        got = self.call(p.rnn, p.x[:, :0], p.state, lengths=[0, 0, 0])
        assert_close(got, (np.zeros((3, 0, 12)), p.state), 0)
        y, (h, _) = self.call(p.rnn, p.x[:0], lengths=[])
        assert (y.shape, h.shape) == ((0, 5, 12), (2, 0, 6))

    def test_one_key_gives_one_dropout_mask(self):
        got, p = with_dropout(*self.exact), problem("tanh", layers=2)
        assert_close(got, with_dropout("reference", "highest"))
        assert np.abs(got[0] - p.by_the_oracle(*cast(p.args, "float64"), {})[0]).max() > 0.01

    def test_runs_repeat_to_the_bit(self):
        assert_close(*(self.stack("relu").with_gradients(*self.exact) for _ in range(2)), 0)

    @pytest.mark.parametrize("cell", CELLS)
    def test_nan_stays_in_its_episode(self, cell):
        p, poisoned = self.stack(cell), np.zeros((3, 5, 1), bool)
        # One step between two resets, or without them the whole row.
        poisoned[2, 2 if "resets" in self.flags else slice(None)] = True
        x = np.where(poisoned, np.float32(np.nan), p.x)

        def elsewhere(results):
            (y, state), (_, dx, d_state) = results
            other_rows = jax.tree.map(lambda part: part[:, :2], (state, d_state))
            return np.where(poisoned, 0, y), np.where(poisoned, 0, dx), other_rows

        with self.using({cell}):
            got = (y, _), _ = p.with_gradients(*self.exact, (p.weights, x, p.state))
            assert np.isnan(y[2, 2]).all()
            assert_close(elsewhere(got), elsewhere(p.expected))

    def test_nan_in_the_state_of_an_empty_row_reaches_no_weight(self):
        p = self.stack("gru")
        state = p.state.copy()
        state[:, 1] = np.nan
        _, (got, _, _) = p.with_gradients(*self.exact, (p.weights, p.x, state))
        assert_close(got, p.expected[1][0])
