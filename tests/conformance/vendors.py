"""What cuDNN and MIOpen declare alike."""

from typing import ClassVar

import compositions as of
import pytest
from cases import COMMON_CELLS
from fakes import FLOAT

from conformance.programs import every_job
from conformance.sharding import every_mode
from conformance.suite import Suite
from conformance.transforms import every_derivative, every_transform
from conformance.values import every_type

_COUNTED = "forward calls", "backward calls", "weights calls"
_LIBRARY_CALLS = {
    of.checkpoint: [1, 1, 1],
    of.scan: [2, 2, 2],
    of.grad_of_vmap_over_data: [1, 1, 1],
    of.grad_of_vmap_over_weights: [2, 2, 2],
    of.vmap_with_constant_lengths: [1, 0, 0],
    of.vmap_of_grad_over_x: [2, 2, 2],
    of.vmap_of_grad_over_weights: [2, 2, 2],
    of.vmap_of_grad_over_flags: [2, 2, 2],
    of.many_cotangents: [1, 3, 0],
    of.transposed_pull_back: [0, 0, 0],
    of.jacobians_in_the_weights: [1, 6, 6],
}


class Vendor(Suite):
    """The library serves inference and first-order reverse mode."""

    calls: ClassVar = {"inference": {"forward": 1}, "grad": {"forward": 1, "backward": 1}}

    @every_job(*calls)
    def test_what_a_job_compiles_to(self, job, cell, dtype, flagged):
        super().test_what_a_job_compiles_to(job, cell, dtype, flagged)


@pytest.mark.gpu
class OnAGpu(Vendor):
    # At the default precision a library may multiply in TF32.
    tolerances: ClassVar = {"float32": 3e-3, "bfloat16": 2e-2, "float16": 3e-3}


@pytest.mark.usefixtures("fake")
class OnAFake(Vendor):
    """A fake also counts the calls that reach the library."""

    @pytest.mark.parametrize("cell", COMMON_CELLS)
    def test_a_bidirectional_stack(self, cell, fake):
        super().test_a_bidirectional_stack(cell)
        assert [fake[name] for name in _COUNTED] == [1, 1, 1]

    @every_type
    def test_the_default_precision(self, cell, dtype, layers, fake):
        super().test_the_default_precision(cell, dtype, layers)
        assert fake["forward type"] == fake["backward type"] == FLOAT

    @every_transform
    def test_a_transform(self, transform, cell, fake):
        super().test_a_transform(transform, cell)
        counts = [fake[name] for name in _COUNTED]
        # XLA may or may not merge a checkpoint's two forward calls.
        assert counts == _LIBRARY_CALLS[transform] or (transform, counts) == (
            of.checkpoint,
            [2, 1, 1],
        )

    @every_derivative
    def test_a_derivative(self, transform, cell, settings, fake):
        super().test_a_derivative(transform, cell, settings)
        if transform in (of.grad_of_jvp, of.checkpointed_penalty, of.hessian):
            assert [fake[name] for name in _COUNTED] == [0, 0, 0]  # nothing is computed twice

    @every_mode
    def test_a_sharded_batch_is_never_gathered(self, mode, cell, directions, order, devices, fake):
        super().test_a_sharded_batch_is_never_gathered(mode, cell, directions, order, devices)
        # One on each device. cuDNN may first try out its algorithms, with calls of its own.
        assert fake["weights calls"] >= 4 if order == 1 else fake["weights calls"] == 0
