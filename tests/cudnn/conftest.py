import cudnn_double
import jax
import pytest


@pytest.fixture(scope="session")
def double_path(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return cudnn_double.build(cache.mkdir("cudnn") if cache else tmp_path_factory.mktemp("cudnn"))


@pytest.fixture(scope="session")
def registered_double(double_path):
    double = cudnn_double.Double(double_path)
    double.register()
    return double


@pytest.fixture(scope="module")
def posing_double(registered_double):
    with cudnn_double.cpu_posing_as_cuda(), jax.default_device(jax.devices("cpu")[0]):
        yield registered_double


@pytest.fixture
def double(posing_double):
    """Makes `implementation="cudnn"` run on the double, and fails a test that leaks."""
    posing_double.reset()
    yield posing_double
    assert posing_double["live descriptors"] == posing_double["live allocations"] == 0
