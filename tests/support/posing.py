"""The GPU back ends with the CPU as their platform, on the fakes and the emulator."""

import functools
import json
import os
import types
from pathlib import Path

import emulation
import fakes

from jaxrnn._backends import BACKENDS, Cuda, Cudnn, Miopen
from jaxrnn._core import native


class Posing:
    platform = "cpu"

    def run_network(self, choice, stack):
        _load_in_a_child(os.environ.get("FAKES_OF_PARENT"))
        return super().run_network(choice, stack)


class EmulatedCuda(Posing, Cuda): ...


class FakeCudnn(Posing, Cudnn): ...


class FakeMiopen(Posing, Miopen): ...


def hand_to_children(monkeypatch, fake_path, **settings):
    """A trial's process then has the fakes and the emulator too, with these settings."""
    monkeypatch.setenv("FAKES_OF_PARENT", json.dumps([os.getpid(), str(fake_path), settings]))


@functools.cache
def _load_in_a_child(handed):
    if handed is None or json.loads(handed)[0] == os.getpid():
        return
    _, path, settings = json.loads(handed)
    fake = fakes.Fake(path)
    for target in fakes.targets():
        fake.register(target)
    emulation.configure(fake, Path(path))
    emulation.pose_as(fake, emulation.H100)
    for name, value in settings.items():
        fake[name] = value


def pose(monkeypatch, fake, *backends):
    """Puts the back ends in the table, and sends their questions about the machine to the fake."""
    answers = {}
    for backend in backends:
        monkeypatch.setitem(BACKENDS, backend.name, backend)
        answers[f"{backend.name}_unavailable"] = functools.partial(fake.fault, backend.name)
        answers[f"{backend.name}_versions"] = functools.partial(fake.versions, backend.name)
    answers["cuda_unsupported"] = lambda _, *case: emulation.unsupported(fake, 0, *case)
    monkeypatch.setattr(native, "module", types.SimpleNamespace(**vars(native.module) | answers))
