"""Runs work in child processes, since a faulty kernel can poison or hang its whole process.

This is the parent's side, and `child.py` the other. A failure that is the fault of the item being
tried becomes its `Verdict`. Any other, such as a lack of memory, raises `Inconclusive`.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrnn._choice import child
from jaxrnn._choice.records import Verdict

# One run of a compiled program takes milliseconds. After this long it counts as hung.
HANG_SECONDS = 60.0
# How long to wait for any message. A slow host can use this up, so it is no verdict.
PATIENCE_SECONDS = 300.0
# Errors that match this come from the state of the machine, and are no fault of a back end.
_NO_ROOM = re.compile(
    "RESOURCE_EXHAUSTED|out.of.memory|alloc(ation)?_?failed|MemoryError|bad_alloc"
    "|(cannot|failed to) allocate|no space left",
    re.IGNORECASE,
)
# Errors that match this are a clean refusal by a library or by the planner of our kernels.
_REFUSAL = re.compile("UNIMPLEMENTED|refuses")
# The lines of a crashed process's output that are likely to give the cause.
_CAUSE = re.compile(r"error|fatal|fail|abort|assert|what\(\)", re.IGNORECASE)
_LONGEST_LINE = 300
# A process brings only these on itself. Any other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}
# For each platform, the variables that list the GPUs a process sees. The first that is set applies.
_VISIBLE_DEVICES = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}


class Inconclusive(Exception):
    """Raised when the work says nothing of the back ends. Its text continues "the trial ..."."""


class DeviceAddress(NamedTuple):
    """A device, in terms that another process understands."""

    platform: str
    ordinal: int  # among those that the driver shows this process


def judge(
    prepare: Callable[[Any], child.Attempt], items: Sequence[Any], place: DeviceAddress | None
) -> list[Any]:
    """Returns the outcome of each item's attempt, up to and including the first that fails.

    A failure may have left the process unfit for more work. With no `place`, the child sees every
    device that this process would. Raises `Inconclusive`.
    """
    outcomes = []
    with contextlib.ExitStack() as resources:
        try:
            process = _Child(resources, prepare, items, place)
        except (OSError, TypeError, ValueError) as error:  # as with no `sys.executable`
            raise Inconclusive(f"could not start a process: {error}") from None
        for _ in items:
            if (message := process.receive()) != child.READY:
                raise Inconclusive(f"could not start: its process {message.failure}")
            outcomes.append(process.receive())
            if isinstance(outcomes[-1], Verdict) and outcomes[-1].failure:
                break
    return outcomes


def ask(question: Callable[[], Any]) -> Any:
    """Returns what a function returns in a child process. Raises `Inconclusive`."""
    (answer,) = judge(_as_attempt, [question], None)
    if isinstance(answer, Verdict):
        raise Inconclusive(f"could not start: its process {answer.failure}")
    return answer


def _as_attempt(question: Callable[[], Any]) -> child.Attempt:
    return lambda _: question()


def _environment(place: DeviceAddress | None) -> dict[str, str]:
    """Returns the child's environment, in which it sees only the device at `place` and the CPU."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        # This process may hold three quarters of the GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if place is None:
        return environment
    # The CPU gives the right answers.
    environment["JAX_PLATFORMS"] = ",".join(dict.fromkeys([place.platform, "cpu"]))
    if variables := _VISIBLE_DEVICES.get(place.platform):
        # JAX's own setting fails on a list without GPU 0, so the driver hides the others instead.
        environment.pop(f"JAX_{place.platform.upper()}_VISIBLE_DEVICES", None)
        listed = next(filter(None, map(os.environ.get, variables)), None)
        own = listed.split(",")[place.ordinal] if listed else str(place.ordinal)
        environment[variables[0]] = own.strip()
    return environment


def _shortened(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_LINE]


class _Child:
    """A running process that executes `child.main`. It is killed when `resources` is closed."""

    def __init__(
        self,
        resources: contextlib.ExitStack,
        prepare: Callable[[Any], child.Attempt],
        items: Sequence[Any],
        place: DeviceAddress | None,
    ) -> None:
        from multiprocessing.connection import Pipe  # slow to import, and seldom needed

        # Libraries print as they please, so messages have a channel of their own.
        self.connection, theirs = map(resources.enter_context, Pipe())
        self.output = resources.enter_context(tempfile.TemporaryFile("ab+"))  # noqa: SIM115
        program = (
            "from multiprocessing.connection import Connection; "
            f"from jaxrnn._choice.child import main; main(Connection({theirs.fileno()}))"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            env=_environment(place),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            pass_fds=[theirs.fileno()],
        )
        resources.callback(self._stop)
        theirs.close()
        lifetime = 2 * PATIENCE_SECONDS * len(items)
        self.connection.send((prepare, items, place and place.platform, HANG_SECONDS, lifetime))

    def receive(self) -> Any:
        """Returns the child's next message. A hang, an exception or a crash becomes a verdict."""
        try:
            if not self.connection.poll(PATIENCE_SECONDS):
                raise Inconclusive(
                    f"was still starting or compiling after {PATIENCE_SECONDS:.0f} s"
                )
            message = self.connection.recv()
        except (EOFError, OSError):
            return self._crash()
        if isinstance(message, child.Hung):
            return Verdict(f"hung for {message.seconds:.0f} s")
        if isinstance(message, child.Raised):
            _raise_if_out_of_space(message.text)
            refused = bool(_REFUSAL.search(message.text))
            return Verdict(f"raised {_shortened(message.text)}", refused=refused)
        return message

    def _crash(self) -> Verdict:
        """Returns the verdict on a child that has died, with the telling lines of its output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        if code < 0 and -code not in _CRASHES:
            raise Inconclusive(f"was stopped from outside, by signal {-code}")
        self.output.seek(0)
        output = self.output.read().decode(errors="replace")
        _raise_if_out_of_space(output)
        # The cause may be logged long before the end, and then be followed by a stack trace.
        lines = [line for line in output.splitlines() if line.strip()]
        causes = [line for line in lines if _CAUSE.search(line) and not line[0].isspace()]
        telling = dict.fromkeys([*causes[:2], *causes[-2:], *lines[-1:]])
        ending = signal.Signals(-code).name if code < 0 else f"status {code}"
        said = " | ".join(map(_shortened, telling))
        return Verdict(f"crashed with {ending}: {said}" if said else f"crashed with {ending}")

    def _stop(self) -> None:
        self.process.kill()
        # A process that is stuck in a GPU's driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)


def _raise_if_out_of_space(text: str) -> None:
    """Raises `Inconclusive` if any line of a failure's text says that memory or disk ran out."""
    if line := next(filter(_NO_ROOM.search, text.splitlines()), None):
        raise Inconclusive(f"had no room: {_shortened(line)}")
