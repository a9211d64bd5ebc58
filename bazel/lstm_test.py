"""The module that Bazel built runs an LSTM on the CPU kernels."""

import os
import unittest
from pathlib import Path

import _jaxrnn
import jax
import numpy as np

import jaxrnn


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def plain_loop(weights, x):
    w = jax.tree.map(lambda array: np.asarray(array, "float64"), weights)
    h = c = np.zeros((len(x), len(w.w_hh)))
    outputs = []
    for step in x.swapaxes(0, 1):
        i, f, g, o = np.split(step @ w.w_ih + w.b_ih + h @ w.w_hh + w.b_hh, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs, axis=1)


class LSTMTest(unittest.TestCase):
    def test_the_modules_are_bazels_and_not_installed_ones(self):
        for module in (jaxrnn, _jaxrnn):
            self.assertIn(Path(os.environ["TEST_SRCDIR"]), Path(module.__file__).parents)
        self.assertIn("bazel-out", Path(_jaxrnn.__file__).resolve().parts)

    def test_the_kernels_agree_with_a_plain_loop(self):
        lstm = jaxrnn.LSTM.init(jax.random.key(0), 5, 37)
        x = np.random.default_rng(0).normal(size=(3, 11, 5)).astype("float32")
        run = jax.jit(lambda x: lstm(x, implementation="cpu")[0])
        self.assertIn("jaxrnn_lstm_forward_v1", run.lower(x).as_text())
        np.testing.assert_allclose(run(x), plain_loop(lstm.layers[0][0], x), rtol=0, atol=1e-5)

    def test_the_vector_kernels_were_linked(self):
        processor = Path("/proc/cpuinfo")
        if not (processor.exists() and {"avx2", "fma"} <= set(processor.read_text().split())):
            self.skipTest("needs Linux and AVX2")
        self.assertIn("avx2", _jaxrnn.cpu_instruction_sets())


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    unittest.main()
