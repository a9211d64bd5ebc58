"""Values and first and second derivatives of random steps. docs/testing.md has the long run."""

import bodies
import pytest

QUICK = (0, 1, 2, 3, 9, 19)  # the last two have 16-bit values


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in range(30)]
)
def test_a_random_body_equals_its_scan(seed):
    entry, kernels, _ = bodies.compare(seed, draws=3)
    assert entry.implementation != "scan"
    assert kernels >= (3 if bodies.Body(seed).second_order else 2)
