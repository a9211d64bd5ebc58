import contextlib
import gc
import os

import jax
import pytest

import jaxrnn
from jaxrnn._choice import choose

pytest_plugins = ["gpu_fixtures", "missing_libraries"]

# Only the tests of trials run any, or see a record.
os.environ |= {"JAXRNN_TUNE": "0", "JAXRNN_CACHE_DIR": os.devnull}
os.environ.pop("JAXRNN_IMPLEMENTATION", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes many objects and tracebacks, and tracing is much of the suite's time.
gc.set_threshold(50_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

with contextlib.suppress(ImportError):  # only the property tests need it
    from hypothesis import HealthCheck, Phase, settings

    _untimed = settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
    # An example costs a compilation, so the default is a few fixed ones, and no shrinking.
    settings.register_profile(
        "quick", _untimed, max_examples=6, derandomize=True, phases=[Phase.explicit, Phase.generate]
    )
    settings.register_profile("long", _untimed, max_examples=80, derandomize=False, print_blob=True)
    settings.load_profile("quick")


@pytest.fixture(autouse=True)
def unsettled():
    """Tests change the table of back ends, which a user's process never does."""
    choose.cache.clear()


@pytest.fixture
def lenient_promotion():
    """For other libraries, which rely on JAX's default rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def on_the_kernel():
    """Puts loops on the general kernel even if they are so small that XLA would be faster."""
    with jaxrnn.default_implementation("cpu"):
        yield
