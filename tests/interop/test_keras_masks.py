"""What a masked step outputs, which differs between Keras's back ends.

A process has only one of them, so the test for JAX runs this file as a script.
"""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from cases import assert_close, case, child_environment, random_like

from jaxrnn.interop import from_keras

MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


def designs(keras):
    """Yields layers, each with a `case` for its input and state, and that state in Keras's form."""
    layers = keras.layers
    c = case("gru")
    for unroll, zeros in itertools.product([False, True], repeat=2):
        layer = layers.GRU(7, return_sequences=True, unroll=unroll, zero_output_for_mask=zeros)
        yield layer, c, [c.state[0]]

    c = case("lstm", directions=2)
    first = [part[direction] for direction in (0, 1) for part in c.state]
    for unroll in [False, True] if keras.backend.backend() == "jax" else [False]:  # else refused
        layer = layers.Bidirectional(layers.LSTM(7, return_sequences=True, unroll=unroll))
        yield layer, c, first

    c = case("tanh")
    layer = layers.RNN(layers.SimpleRNNCell(7), return_sequences=True, go_backwards=True)
    yield layer, c, [c.state[0]]

    def stack():
        return layers.RNN([layers.GRUCell(7), layers.GRUCell(7)], return_sequences=True)

    c = case("gru", layers=2)
    yield stack(), c, [[h] for h in c.state]
    yield layers.Bidirectional(stack()), c._replace(state=None), None


def compare(keras):
    tensor = keras.ops.convert_to_tensor
    for layer, c, first in designs(keras):
        layer.build(c.x.shape)
        layer.set_weights([weight / 4 for weight in random_like(layer.get_weights())])
        first = None if first is None else keras.tree.map_structure(tensor, first)
        want = layer(tensor(c.x), initial_state=first, mask=tensor(MASK))
        rnn = from_keras(layer, ignore=["go_backwards"])
        y, _ = rnn(c.x, c.state, mask=MASK)
        try:
            assert_close(y[:, ::-1] if rnn.reverse else y, keras.ops.convert_to_numpy(want))
        except AssertionError as error:
            error.add_note(str(layer.get_config()))
            raise


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_on_pytorch():
    os.environ["KERAS_BACKEND"] = "torch"
    pytest.importorskip("torch")
    compare(pytest.importorskip("keras"))


@pytest.mark.slow
def test_on_jax():
    os.environ["KERAS_BACKEND"] = "torch"  # for this process, as in the other tests
    pytest.importorskip("keras")
    environment = child_environment(KERAS_BACKEND="jax", JAX_DEFAULT_MATMUL_PRECISION="highest")
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    import keras

    compare(keras)
