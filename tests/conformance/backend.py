"""What a back end declares about itself."""

import contextlib
from typing import ClassVar

import jax
import pytest
from problems import ALL_FLAGS

import jaxrnn

CELL_VARIANTS = frozenset(
    {"w_proj", "peepholes", "activation", "gate_activation", "gate_clip", "reset_after"}
)
# Computing in float32 and rounding each result once.
ROUNDED_ONCE = {"float32": 2e-5, "bfloat16": 2**-8 + 2e-5, "float16": 2**-11 + 2e-5}


class Backend:
    implementation: str
    # Where the tests run. The emulator and the fakes run on "cpu".
    platform = "cpu"
    # Any of OWN_CELLS, CELL_VARIANTS, "mask", "resets", "float64" and "symbolic". All the rest
    # must work.
    unsupported: frozenset = frozenset()
    # The `precision` that gives true float32, and the tolerances at the default one.
    precision: str | None = "highest"
    tolerances: ClassVar = ROUNDED_ONCE
    # For each job in `programs.JOBS`, its custom calls by kind. None for a scan.
    calls: ClassVar[dict | None]
    # More than 16 bits can count.
    long_sequence = 70_000

    @pytest.fixture(autouse=True)
    def devices(self):
        """The suite's only skip is for hardware that this machine does not have."""
        try:
            devices = jax.devices(self.platform)
        except RuntimeError:
            pytest.skip(f"no {self.platform} GPU")
        with jax.default_device(devices[0]):
            yield devices

    @property
    def exact(self):
        return self.implementation, self.precision

    @property
    def flags(self):
        """As many of lengths, mask and resets as it takes."""
        return tuple(name for name in ALL_FLAGS if name not in self.unsupported)

    def call(self, rnn, *args, **kwargs):
        return rnn(*args, precision=self.precision, implementation=self.implementation, **kwargs)

    @contextlib.contextmanager
    def using(self, features):
        """The block must pass, or else raise an error that names each unsupported feature."""
        lacking = self.unsupported.intersection(features)
        if not lacking:
            yield
            return
        with pytest.raises(jaxrnn.UnsupportedError, match=repr(self.implementation)) as error:
            yield
        for feature in lacking:
            error.match(rf"\b{feature}\b")

    def check(self, problem, tolerance=2e-5):
        with self.using(problem.features):
            problem.check(*self.exact, tolerance)
