"""A JAX plugin that prepares each process on the stand-in GPU, a trial's children included."""

import ctypes
import json
import os
import sys
import time

# The ledger's counts of the work that each implementation gives the GPU.
_COUNTS = {"cuda": ("our launches",), "cudnn": ("forward calls", "backward calls")}


class _BiasedClock:
    """Each reading is later than the last by a time that depends only on what ran in between."""

    FAVOURED_SECONDS, NEITHER_SECONDS, OTHER_SECONDS = 0.1, 1.0, 10.0

    def __init__(self, library, favoured):
        self.library, self.favoured = library, favoured
        self.now, self.counts = 0.0, self.read_counts()

    def read_counts(self):
        get = self.library.fake_get
        return {name: sum(get(count.encode()) for count in own) for name, own in _COUNTS.items()}

    def __call__(self):
        before, self.counts = self.counts, self.read_counts()
        ran = {name for name in _COUNTS if self.counts[name] != before[name]}
        if self.favoured in ran:
            self.now += self.FAVOURED_SECONDS
        else:
            self.now += self.OTHER_SECONDS if ran else self.NEITHER_SECONDS
        return self.now


def initialize():
    library = ctypes.CDLL("libcuda.so.1")
    library.fake_get.restype = ctypes.c_longlong
    settings = json.loads(os.environ["STAND_IN_SETTINGS"])
    for name, value in settings.items():
        library.fake_set(name.encode(), ctypes.c_longlong(value))
    library.emulator_configure(os.environb[b"STAND_IN_NVRTC"], os.environb[b"STAND_IN_EMULATED"])

    # JAX starts its CUDA plugin only where the kernel's driver has made this file.
    exists = os.path.exists
    os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)

    # Where nothing runs, every result is wrong. A trial must still go to its end, to show its cost.
    if settings["runs nothing"] and (comparison := sys.modules.get("jaxrnn._choice.comparison")):
        judge = comparison.judge
        comparison.judge = lambda *arguments: type(judge(*arguments))(error=0.0)

    # A trial's sequence is long for the sake of its timing, which here is made up.
    if "trial steps" in settings and (trial := sys.modules.get("jaxrnn._choice.trial")):
        trial._STEPS = settings["trial steps"], settings["trial steps"]

    if favoured := os.environ.get("STAND_IN_FAVOURS"):
        time.perf_counter = _BiasedClock(library, favoured)
