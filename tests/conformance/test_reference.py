from typing import ClassVar

import pytest

from conformance.steps import Steps
from conformance.suite import Suite


class TestReference(Suite, Steps):
    implementation = "reference"
    precision = None
    calls = None


@pytest.mark.gpu
class TestReferenceOnAGpu(TestReference):
    platform = "cuda"
    precision = "highest"
    tolerances: ClassVar = {"float32": 3e-3, "bfloat16": 2**-8 + 3e-3, "float16": 2**-11 + 3e-3}
