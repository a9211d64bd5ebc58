from cases import OWN_CELLS

from conformance.backend import CELL_VARIANTS
from conformance.vendors import OnAFake, OnAGpu


class Cudnn:
    implementation = "cudnn"
    unsupported = CELL_VARIANTS - {"w_proj"} | {"mask", "resets", "symbolic", *OWN_CELLS}


class TestCudnnOnItsFake(Cudnn, OnAFake):
    pass


class TestCudnnOnAGpu(Cudnn, OnAGpu):
    platform = "cuda"
