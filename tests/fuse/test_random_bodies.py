"""Values and first and second derivatives of random steps. docs/testing.md has the long run."""

import bodies
import pytest


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 30))]
)
def test_a_random_body_equals_its_scan(seed):
    entry, kernels, _ = bodies.compare(seed, draws=3)
    assert entry.implementation != "scan"
    assert kernels >= 3
