"""The GPU back ends with the CPU as their platform, on the fakes and the emulator."""

import functools
import types

import emulation

from jaxrnn._backends import BACKENDS, Cuda, Cudnn, Miopen
from jaxrnn._core import native


class Posing:
    platform = "cpu"


class EmulatedCuda(Posing, Cuda): ...


class FakeCudnn(Posing, Cudnn): ...


class FakeMiopen(Posing, Miopen): ...


def pose(monkeypatch, fake, *backends):
    """Puts the back ends in the table, and sends their questions about the machine to the fake."""
    answers = {}
    for backend in backends:
        monkeypatch.setitem(BACKENDS, backend.name, backend)
        answers[f"{backend.name}_unavailable"] = functools.partial(fake.fault, backend.name)
        answers[f"{backend.name}_versions"] = functools.partial(fake.versions, backend.name)
    answers["cuda_unsupported"] = lambda _, *case: emulation.unsupported(fake, 0, *case)
    monkeypatch.setattr(native, "module", types.SimpleNamespace(**vars(native.module) | answers))
