import emulation
import fakes
import jax
import posing
import pytest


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


@pytest.fixture
def fake(registered_fake, monkeypatch):
    """Makes both vendors' implementations run on the fakes, and fails a test that leaks."""
    posing.pose(monkeypatch, registered_fake, posing.FakeCudnn(), posing.FakeMiopen())
    registered_fake.reset()
    with jax.default_device(jax.devices("cpu")[0]):
        yield registered_fake
    assert registered_fake["live descriptors"] == registered_fake["live allocations"] == 0


@pytest.fixture(params=fakes.VENDORS)
def faked(request, fake):
    """Each vendor on its fake."""
    return fakes.Vendor(request.param, fake)


@pytest.fixture(params=[*fakes.VENDORS, *(f"{name}-gpu" for name in fakes.VENDORS)])
def vendor(request):
    """Each vendor on its fake, and on a GPU if there is one."""
    with fakes.reaching(request) as vendor:
        yield vendor


@pytest.fixture
def emulator(registered_fake, fake_path, monkeypatch):
    """Makes `implementation="cuda"` run on an H100 in software, and fails a test that leaks."""
    emulation.configure(registered_fake, fake_path)
    posing.pose(monkeypatch, registered_fake, posing.EmulatedCuda())
    emulation.pose_as(registered_fake, emulation.H100)
    with jax.default_device(jax.devices("cpu")[0]):
        yield registered_fake
    live = [registered_fake[f"live {name}"] for name in ("allocations", "contexts", "programs")]
    assert live == [0, 0, 0]


@pytest.fixture(params=["emulator", "gpu"])
def gpu(request):
    """The emulator, and a real one if there is one."""
    with emulation.reaching(request) as gpu:
        yield gpu


def pytest_itemcollected(item):
    """`-m gpu` picks the tests that need a real one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if any(parameters.get(name, "").endswith("gpu") for name in ("gpu", "vendor")):
        item.add_marker("gpu")
