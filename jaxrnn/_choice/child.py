"""The main program of a trial's child process. `supervisor.py` is the other side.

The child is given a function and a list of items. For each item it calls the function, which
returns an attempt; sends `READY`; makes the attempt; and sends what that returns. Only what goes
wrong between those two messages is held against the item.
"""

import math
import signal
import threading
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxrnn._core import native

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

READY = "ready"
_SETTINGS = {
    "jax_debug_infs": False,
    "jax_debug_nans": False,  # the padding of a trial's data is NaN on purpose
    "jax_disable_jit": False,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_transfer_guard": "allow",
}


class Hung(NamedTuple):
    """The message that a program has run for too long."""

    seconds: float


class Raised(NamedTuple):
    """The message that an attempt raised an exception."""

    text: str


class _Run(NamedTuple):
    """One run of a program."""

    watched_above: int  # the count of launches beyond which it can hang


class Watchdog:
    """Reports a program that runs for too long, not counting the time in which it compiles.

    It counts its own ticks rather than reading a clock, so that a process which was suspended, or
    a machine which slept, does not seem to have hung.
    """

    _TICK_SECONDS = 0.25

    def __init__(self, report: Callable[[Hung], None], seconds: float) -> None:
        self._report, self._seconds = report, seconds
        self._run: _Run | None = None
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def watch(self, run: Callable[[], Any], is_first: bool = False) -> Any:
        """Runs a compiled program, waits for its results and returns them.

        In a program's first run XLA, NVRTC and a vendor's library all load or compile kernels,
        which may take minutes. That run is watched only once it has launched a kernel of ours.
        """
        self._run = _Run(_launch_count() if is_first else -1)
        try:
            return jax.block_until_ready(run())
        finally:
            self._run = None

    def _keep_watch(self) -> None:
        """Reports `Hung` once a single watched run has lasted for the whole limit."""
        seen, ticks = None, 0
        while ticks * self._TICK_SECONDS < self._seconds:
            time.sleep(self._TICK_SECONDS)
            run = self._run
            is_watched = run is not None and _launch_count() > run.watched_above
            ticks = ticks + 1 if is_watched and run is seen else 0
            seen = run
        self._report(Hung(self._seconds))


def _launch_count() -> int:
    return 0 if native.module is None else native.module.cuda_launch_count()


# An attempt does the work for one item, and runs its programs under the watchdog.
Attempt = Callable[[Watchdog], Any]


def main(connection: "Connection") -> None:
    """Receives the work from the parent, and sends back the outcome of each item in turn."""
    prepare, items, platform, hang_seconds, lifetime = connection.recv()
    signal.alarm(math.ceil(lifetime))  # in case the parent dies while a kernel hangs
    # The user's environment may have made JAX or Python stricter. That must not fail a candidate.
    warnings.simplefilter("ignore")
    for name, value in _SETTINGS.items():
        jax.config.update(name, value)
    # A GPU that cannot be opened fails here, before any item could be blamed.
    if platform is not None:
        jax.config.update("jax_default_device", jax.local_devices(backend=platform)[0])

    watchdog = Watchdog(connection.send, hang_seconds)
    for item in items:
        attempt = prepare(item)
        connection.send(READY)
        try:
            outcome = attempt(watchdog)
        except Exception as error:
            outcome = Raised(f"{type(error).__name__}: {error}")
        connection.send(outcome)
