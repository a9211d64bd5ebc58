"""One suite that every back end inherits. It uses only the public API.

Each `test_*.py` here subclasses `suite.Suite`, to say how a back end is reached and what it lacks.
What is particular to one back end belongs in `tests/backends`.
"""

import pytest

_MODULES = "backend", "values", "numerics", "transforms", "programs", "sharding", "steps", "vendors"
pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))
