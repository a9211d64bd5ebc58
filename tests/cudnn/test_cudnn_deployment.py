"""Sharding and export, through the real handlers."""

import jax
import pytest
import sharded
from cases import assert_close, case

import jaxrnn


@pytest.mark.parametrize(
    ("mode", "traced_lengths"), [("automatic", False), ("explicit", True), ("shard_map", True)]
)
def test_a_sharded_batch_is_never_gathered(mode, traced_lengths, double):
    sharded.check_data_parallel(mode, "cudnn", 1, traced_lengths)
    assert double["cudnnRNNBackwardWeights_v8"] == 1 + 4


def test_an_exported_gradient_runs(double):
    c = case("lstm")

    def gradient(implementation):
        return jax.jit(
            jax.grad(lambda x: c.rnn(x, lengths=[2, 0, 5], implementation=implementation)[0].sum())
        )

    loaded = jax.export.deserialize(jaxrnn.export(gradient("cudnn"))(c.x).serialize())
    assert_close(loaded.call(c.x), gradient("cpu")(c.x))
    assert double["cudnnRNNBackwardData_v8"] == 1
