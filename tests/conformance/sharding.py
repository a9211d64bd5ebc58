"""Data parallelism, in each of JAX's three modes."""

import pytest
from problems import problem
from sharded import check_data_parallel

from conformance.backend import Backend

every_mode = pytest.mark.parametrize(
    ("mode", "cell", "directions", "order"),
    [
        ("automatic", "gru", 2, 1),
        ("explicit", "lstm", 1, 1),
        ("shard_map", "tanh", 2, 1),
        ("shard_map", "tanh", 1, 2),
    ],
)


class Sharding(Backend):
    @every_mode
    def test_a_sharded_batch_is_never_gathered(self, mode, cell, directions, order, devices):
        p = problem(cell, self.flags, batch=8, steps=3, directions=directions)
        check_data_parallel(p, *self.exact, mode, order, devices)
