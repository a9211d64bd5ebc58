from conformance.backend import CELL_VARIANTS
from conformance.programs import THREE_SWEEPS
from conformance.steps import Steps
from conformance.suite import Suite


class TestCpu(Suite, Steps):
    implementation = "cpu"
    unsupported = CELL_VARIANTS
    precision = None
    calls = THREE_SWEEPS
