import dataclasses

import emulation
import fakes
import jax
import pytest

from jaxrnn import _choice


@pytest.fixture(scope="session")
def fake_path(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return fakes.build(cache.mkdir("fakes") if cache else tmp_path_factory.mktemp("fakes"))


@pytest.fixture(scope="session")
def registered_fake(fake_path):
    fake = fakes.Fake(fake_path)
    for target in fakes.targets():
        fake.register(target)
    return fake


@pytest.fixture(scope="module")
def posing_fake(registered_fake):
    with fakes.cpu_posing_as_any_card():
        yield registered_fake


@pytest.fixture
def fake(posing_fake):
    """Makes both vendors' implementations run on the fakes, and fails a test that leaks."""
    posing_fake.reset()
    with jax.default_device(jax.devices("cpu")[0]):
        yield posing_fake
    assert posing_fake["live descriptors"] == posing_fake["live allocations"] == 0


@pytest.fixture(params=fakes.VENDORS)
def faked(request, fake):
    """Each vendor on its fake."""
    return fakes.Vendor(request.param, fake)


@pytest.fixture(params=[*fakes.VENDORS, *(f"{name}-gpu" for name in fakes.VENDORS)])
def vendor(request):
    """Each vendor on its fake, and on a GPU if there is one."""
    with fakes.reaching(request) as vendor:
        yield vendor


@pytest.fixture(scope="module")
def posing_as_cuda(registered_fake, fake_path):
    emulation.configure(registered_fake, fake_path)
    with emulation.cpu_posing_as_cuda():
        yield registered_fake


@pytest.fixture
def emulator(posing_as_cuda):
    """Makes `implementation="cuda"` run on an H100 in software, and fails a test that leaks."""
    emulation.pose_as(posing_as_cuda, emulation.H100)
    with jax.default_device(jax.devices("cpu")[0]):
        yield posing_as_cuda
    live = [posing_as_cuda[f"live {name}"] for name in ("allocations", "contexts", "programs")]
    assert live == [0, 0, 0]


@pytest.fixture(params=["emulator", "gpu"])
def gpu(request):
    """The emulator, and a real one if there is one."""
    with emulation.reaching(request) as gpu:
        yield gpu


@pytest.fixture
def promoted(monkeypatch):
    """As the table of implementations will be once the CUDA kernels have passed on a GPU."""
    cuda = dataclasses.replace(_choice.IMPLEMENTATIONS["cuda"], only_when_named=False)
    monkeypatch.setitem(_choice.IMPLEMENTATIONS, "cuda", cuda)


def pytest_itemcollected(item):
    """`-m gpu` picks the tests that need a real one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if any(parameters.get(name, "").endswith("gpu") for name in ("gpu", "vendor")):
        item.add_marker("gpu")
