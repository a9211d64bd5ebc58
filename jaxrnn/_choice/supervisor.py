"""Runs a trial in child processes, since a faulty kernel can poison or hang its whole process."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from typing import Any

from jaxrnn._choice.records import Verdict
from jaxrnn._core.backend import Backend, Case
from jaxrnn._core.devices import platform_of

# How long a child may take to start, and then for each candidate.
START_SECONDS = CANDIDATE_SECONDS = 120.0
# These speak of the machine at this moment, and not of a back end.
_NO_ROOM = re.compile("RESOURCE_EXHAUSTED|out.of.memory|alloc(ation)?_?failed|MemoryError", re.I)
# A process brings only these on itself. Any other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}


class Inconclusive(Exception):
    """The trial says nothing of the back ends. The message continues "the trial ..."."""


def judge(case: Case, device: Any, candidates: list[Backend]) -> dict[str, Verdict]:
    """A verdict for each candidate, of which the first is the reference."""
    verdicts: dict[str, Verdict] = {}
    while remaining := candidates[len(verdicts) :]:
        with contextlib.ExitStack() as resources:
            try:
                child = _Child(resources, case, device, remaining)
            except (OSError, TypeError, ValueError) as error:  # as with no `sys.executable`
                raise Inconclusive(f"could not start a process: {error}") from None
            if problem := child.receive(START_SECONDS):
                raise Inconclusive(f"could not start: its process {problem.failure}")
            for candidate in remaining:
                verdict = verdicts[candidate.label] = child.receive(CANDIDATE_SECONDS)
                if _NO_ROOM.search(verdict.failure):
                    raise Inconclusive(f"had no room: {candidate.label} {verdict.failure}")
                if verdict.failure and candidate is candidates[0]:
                    raise Inconclusive(f"had no yardstick: the reference {verdict.failure}")
                if verdict.failure:
                    break  # a new child takes the rest
    return verdicts


class _Child:
    """A process that runs `measure.main`. It ends when `resources` does."""

    def __init__(
        self, resources: contextlib.ExitStack, case: Case, device: Any, candidates: list[Backend]
    ) -> None:
        from multiprocessing.connection import Pipe  # slow to import, and seldom needed

        platform = platform_of(device)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "JAX_PLATFORMS": platform,
            # This process may hold three quarters of the GPU's memory.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        # Libraries print as they please, so verdicts have a channel of their own.
        self.connection, theirs = map(resources.enter_context, Pipe())
        self.output = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        program = f"from jaxrnn._choice.measure import main; main({theirs.fileno()})"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            pass_fds=[theirs.fileno()],
        )
        resources.callback(self._stop)
        theirs.close()
        lifetime = START_SECONDS + CANDIDATE_SECONDS * len(candidates)
        self.connection.send((case, candidates, platform, device.local_hardware_id, lifetime))

    def receive(self, seconds: float) -> Any:
        """The child's next message, or a verdict that says why there is none."""
        try:
            if self.connection.poll(seconds):
                return self.connection.recv()
            return Verdict(f"hung for {seconds:.0f} s")
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        code = self.process.returncode or 0
        if code < 0 and -code not in _CRASHES:
            raise Inconclusive(f"was stopped from outside, by signal {-code}")
        ending = signal.Signals(-code).name if code < 0 else f"status {code}"
        self.output.seek(0)
        last_words = self.output.read().decode(errors="replace").strip().splitlines()[-1:]
        return Verdict(": ".join([f"crashed with {ending}", *last_words])[:400])

    def _stop(self) -> None:
        self.process.kill()
        # A process that is stuck in a GPU's driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
