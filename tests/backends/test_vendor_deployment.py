"""Sharding and export, through the real handlers."""

import jax
import pytest
import sharded
from cases import assert_close, case

import jaxrnn


@pytest.mark.parametrize(
    ("mode", "traced_lengths"), [("automatic", False), ("explicit", True), ("shard_map", True)]
)
def test_a_sharded_batch_is_never_gathered(mode, traced_lengths, faked, fake):
    sharded.check_data_parallel(mode, faked.name, 1, traced_lengths)
    assert fake["weights calls"] == 1 + 4


def test_an_exported_gradient_runs(vendor):
    c = case("lstm")

    def gradient(implementation):
        return jax.jit(
            jax.grad(lambda x: c.rnn(x, lengths=[2, 0, 5], implementation=implementation)[0].sum())
        )

    loaded = jax.export.deserialize(jaxrnn.export(gradient(vendor.name))(c.x).serialize())
    assert_close(loaded.call(c.x), gradient(None)(c.x))
    vendor.assert_ledger({"backward calls": 1})
