from typing import ClassVar

import pytest
import stand_in

from conformance.backend import CELL_VARIANTS
from conformance.programs import THREE_SWEEPS
from conformance.steps import Steps
from conformance.suite import Suite


class Cuda(Suite, Steps):
    implementation = "cuda"
    unsupported = CELL_VARIANTS | {"float64"}
    # What rounding the product's operands and the stored values costs, with some room.
    tolerances: ClassVar = {"float32": 3e-3, "float16": 4e-3, "bfloat16": 3e-2}
    calls = THREE_SWEEPS


@pytest.mark.slow  # `make test` has backends/test_cuda_kernels.py
@pytest.mark.usefixtures("emulator")
class TestCudaOnTheEmulator(Cuda):
    long_sequence = 40  # it runs each thread of each step in turn


@pytest.mark.gpu
class TestCudaOnAGpu(Cuda):
    platform = "cuda"
    long_sequence = (TestCudaOnTheEmulator if stand_in.IS_IN_USE else Cuda).long_sequence
