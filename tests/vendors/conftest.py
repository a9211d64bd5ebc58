import doubles
import jax
import pytest


@pytest.fixture(scope="session")
def double_path(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return doubles.build(cache.mkdir("doubles") if cache else tmp_path_factory.mktemp("doubles"))


@pytest.fixture(scope="session")
def registered_double(double_path):
    double = doubles.Double(double_path)
    for target in doubles.targets():
        double.register(target)
    return double


@pytest.fixture(scope="module")
def posing_double(registered_double):
    with doubles.cpu_posing_as_any_card():
        yield registered_double


@pytest.fixture
def double(posing_double):
    """Makes both vendors' implementations run on the doubles, and fails a test that leaks."""
    posing_double.reset()
    with jax.default_device(jax.devices("cpu")[0]):
        yield posing_double
    assert posing_double["live descriptors"] == posing_double["live allocations"] == 0


@pytest.fixture(params=doubles.VENDORS)
def doubled(request, double):
    """Each vendor on its double."""
    return doubles.Vendor(request.param, double)


@pytest.fixture(params=[*doubles.VENDORS, *(f"{name}-card" for name in doubles.VENDORS)])
def vendor(request):
    """Each vendor on its double, and on a card if there is one."""
    with doubles.reaching(request) as vendor:
        yield vendor
