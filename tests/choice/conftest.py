"""Fixtures for the tests of trials, and of the lowerings that depend on their verdicts."""

import subprocess
import sys
import warnings

import jax
import pytest
import suspects
from cases import assert_close
from suspects import CASE
from trials import WANT, taking

from jaxrnn._backends import BACKENDS
from jaxrnn._choice import first_use, supervisor
from jaxrnn._choice.records import Verdict
from jaxrnn._core.backend import Backend


@pytest.fixture
def children(monkeypatch, tmp_path, tmp_path_factory):
    """Lets trials run, as in a new process with no records. Lists the processes that they start."""
    monkeypatch.delenv("JAXRNN_TUNE")
    monkeypatch.setenv("JAXRNN_CACHE_DIR", str(tmp_path / "records"))
    # The children compile much the same.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "xla"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setattr(first_use, "memory", type(first_use.memory)())
    started = []
    counting = suspects.counting_children(started)
    monkeypatch.setattr(supervisor, "subprocess", type(sys)("subprocess"))
    vars(supervisor.subprocess).update(vars(subprocess), Popen=counting)
    with jax.default_device(jax.devices("cpu")[0]):
        yield started
    assert all(child.returncode is not None for child in started)


@pytest.fixture
def use(monkeypatch):
    """Puts back ends in the table, and gives the warnings of two calls, which must be right."""

    def use(*backends):
        monkeypatch.delitem(BACKENDS, "cpu", raising=False)
        for backend in backends:
            monkeypatch.setitem(BACKENDS, backend.name, backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert_close(CASE.rnn(CASE.x, CASE.state), WANT)
        return [str(warning.message) for warning in caught]

    return use


@pytest.fixture
def verdicts(monkeypatch):
    """Set by a test in place of a child's, where the outcome must not depend on a clock."""
    given = {"reference": taking(1)}

    def judge(prepare, items, place):
        if not isinstance(items[0], Backend):
            given.setdefault("checks", []).extend(map(str, items))
            return [given.get(launch.kind, Verdict(error=1e-6)) for launch in items]
        given["trials"] = given.get("trials", 0) + 1
        return [given.get(one.label, taking(0.5)) for one in items]

    monkeypatch.setattr(supervisor, "judge", judge)
    monkeypatch.setattr(supervisor, "ask", lambda question: question())
    return given
