"""Values and first and second derivatives of random steps. docs/testing.md has the long run."""

import bodies
import family_bodies
import pytest
from families import FAMILIES

QUICK = (0, 1, 2, 3, 9, 19)  # the last two have 16-bit values
FEW = (1, 2)  # the last has integers that float32 would round


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in range(30)]
)
def test_a_random_body_equals_its_scan(seed):
    entry, kernels, _ = bodies.compare(seed, draws=3)
    assert entry.implementation != "scan"
    assert kernels >= (3 if bodies.Body(seed).second_order else 2)


@pytest.mark.parametrize(
    "seeds", [FEW, pytest.param(range(3, 11), marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_bodies_equals_its_scans(family, seeds):
    """A body that is left to XLA agrees trivially, so at least half must be on the kernel."""
    obstacles = {seed: family_bodies.compare(family, seed) for seed in seeds}
    assert 2 * list(obstacles.values()).count(None) >= len(seeds), obstacles
