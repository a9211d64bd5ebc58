import pytest
from cases import OWN_CELLS

from conformance.backend import CELL_VARIANTS
from conformance.vendors import OnAFake, OnAGpu


class Miopen:
    implementation = "miopen"
    unsupported = CELL_VARIANTS | {"mask", "resets", "symbolic", "float64", *OWN_CELLS}


@pytest.mark.slow  # `make test` has the vendors' shared code on cuDNN, and backends/test_miopen.py
class TestMiopenOnItsFake(Miopen, OnAFake):
    pass


class TestMiopenOnAGpu(Miopen, OnAGpu):
    platform = "rocm"
