import dataclasses

import emulator
import fakes
import jax
import pytest

from jaxrnn import _choice


@pytest.fixture(scope="session")
def double_path(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return fakes.build(cache.mkdir("doubles") if cache else tmp_path_factory.mktemp("doubles"))


@pytest.fixture(scope="session")
def registered_double(double_path):
    double = fakes.Double(double_path)
    for target in fakes.targets():
        double.register(target)
    return double


@pytest.fixture(scope="module")
def posing_double(registered_double):
    with fakes.cpu_posing_as_any_card():
        yield registered_double


@pytest.fixture
def double(posing_double):
    """Makes both vendors' implementations run on the doubles, and fails a test that leaks."""
    posing_double.reset()
    with jax.default_device(jax.devices("cpu")[0]):
        yield posing_double
    assert posing_double["live descriptors"] == posing_double["live allocations"] == 0


@pytest.fixture(params=fakes.VENDORS)
def doubled(request, double):
    """Each vendor on its double."""
    return fakes.Vendor(request.param, double)


@pytest.fixture(params=[*fakes.VENDORS, *(f"{name}-card" for name in fakes.VENDORS)])
def vendor(request):
    """Each vendor on its double, and on a card if there is one."""
    with fakes.reaching(request) as vendor:
        yield vendor


@pytest.fixture(scope="module")
def posing_as_cuda(registered_double, double_path):
    emulator.configure(registered_double, double_path)
    with emulator.cpu_posing_as_cuda():
        yield registered_double


@pytest.fixture
def software_card(posing_as_cuda):
    """Makes `implementation="cuda"` run on an H100 in software, and fails a test that leaks."""
    emulator.pose_as(posing_as_cuda, emulator.H100)
    with jax.default_device(jax.devices("cpu")[0]):
        yield posing_as_cuda
    live = [posing_as_cuda[f"live {name}"] for name in ("allocations", "contexts", "programs")]
    assert live == [0, 0, 0]


@pytest.fixture(params=["twin", "card"])
def gpu(request):
    """The card in software, and a real one if there is one."""
    with emulator.reaching(request) as gpu:
        yield gpu


@pytest.fixture
def promoted(monkeypatch):
    """As the table of implementations will be once the CUDA kernels have passed on a card."""
    cuda = dataclasses.replace(_choice.IMPLEMENTATIONS["cuda"], only_when_named=False)
    monkeypatch.setitem(_choice.IMPLEMENTATIONS, "cuda", cuda)


def pytest_itemcollected(item):
    """`-m card` picks the tests that need a real one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if any(parameters.get(name, "").endswith("card") for name in ("gpu", "vendor")):
        item.add_marker("card")
