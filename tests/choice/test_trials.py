"""Real trials in child processes, of back ends that are right and of some that are not."""

import json
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, case, cast, child_environment
from checks import custom_calls
from fakes import FLOAT, HALF
from suspects import CASE, OtherSuspect, Suspect
from trials import WANT, chosen, restart, stored, taking

import jaxrnn
import jaxrnn.__main__
from jaxrnn._backends import BACKENDS
from jaxrnn._choice import choose, first_use, records, supervisor
from jaxrnn._choice.records import Verdict

pytestmark = pytest.mark.usefixtures("children")


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("values", "was off by .* in its values"),
        ("gradient", "was off by .* in its gradient"),
        pytest.param("nan", "gave NaN", marks=pytest.mark.slow),
        pytest.param("bits", "gave different bits on a repeat", marks=pytest.mark.slow),
        pytest.param("hang", "hung for 2 s", marks=pytest.mark.slow),
        pytest.param(
            "abort", "crashed with SIGABRT: Check failed: the cause", marks=pytest.mark.slow
        ),
    ],
)
def test_a_fault_ends_on_the_reference_with_one_warning(fault, reason, use, children, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 2 if fault == "hang" else 60)
    (warning,), (record,) = use(Suspect(fault)), stored()
    explanation = CASE.rnn.explain(CASE.x)
    for text in (warning, record["verdicts"]["cuda"]["failure"], explanation.passed_over["cuda"]):
        assert re.search(reason, text)
    assert (chosen(), len(children)) == ("reference", 1)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_trial_sees_one_dropped_row_in_bfloat16(cell, monkeypatch):
    monkeypatch.delitem(BACKENDS, "cpu")
    monkeypatch.setitem(BACKENDS, "cuda", Suspect("dropped row"))
    c = case(cell, steps=9, hidden=256, dtype="bfloat16")
    with pytest.warns(RuntimeWarning, match="cuda was off by .* in its values"):
        jax.eval_shape(c.rnn, c.x)


def test_after_a_crash_a_new_child_takes_the_rest(use, children):
    (warning,), (record,) = use(Suspect("crash"), OtherSuspect()), stored()
    assert "cuda crashed with SIGSEGV" in warning
    assert len(children) == 2
    passed = Verdict(**record["verdicts"]["cudnn"])
    assert not passed.failure and passed.error < 1e-5
    said = str(CASE.rnn.explain(CASE.x))
    assert "FAILED: it crashed" in said and f"{1e3 * passed.train:.3f}" in said


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow compilation", "slow first run"])
def test_slow_compilation_is_no_hang(fault, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 2)
    monkeypatch.setitem(BACKENDS, "cuda", Suspect(fault))
    jax.eval_shape(lambda: CASE.rnn(CASE.x))
    assert not stored()[0]["verdicts"]["cuda"]["failure"]


@pytest.mark.slow
def test_compilation_that_outlasts_all_patience_is_no_verdict(use, monkeypatch):
    monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 3)
    (warning,) = use(Suspect("slow compilation"))
    assert "still starting or compiling" in warning and stored() == []


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("memory", "had no room"),
        pytest.param(
            "abort for memory", "had no room: CUDA_ERROR_OUT_OF_MEMORY", marks=pytest.mark.slow
        ),
        pytest.param("signal", "from outside", marks=pytest.mark.slow),
    ],
)
def test_the_machines_trouble_is_no_verdict(fault, reason, use, children):
    (warning,) = use(Suspect(fault))
    assert reason in warning
    assert (chosen(), stored(), len(children)) == ("reference", [], 1)


@pytest.mark.parametrize("executable", ["/nonexistent", "/bin/false", None])
def test_a_child_that_cannot_start_is_no_verdict(executable, use, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    (warning,) = use(Suspect())
    assert "could not start" in warning
    assert (chosen(), stored()) == ("reference", [])


def as_a_user(*arguments, **variables):
    command = [sys.executable, "-c", "import suspects; suspects.main()", *map(str, arguments)]
    return subprocess.Popen(command, env=child_environment(**variables), stdout=subprocess.PIPE)


def outcomes(*processes):
    found = [json.loads(p.communicate(timeout=300)[0].splitlines()[-1]) for p in processes]
    assert_close([np.array(one["y"]) for one in found], [WANT[0]] * len(found))
    return found


@pytest.mark.slow
def test_one_trial_serves_two_processes_at_once_and_every_later_one(tmp_path):
    together = outcomes(as_a_user(), as_a_user())
    assert sorted(one["children"] for one in together) == [0, 1]
    assert together[0]["said"] == together[1]["said"] and len(stored()) == 1

    # In a distributed job a folder that was named counts, and a process's own does not.
    (tmp_path / "jaxrnn").symlink_to(records.folder())
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    at_home = {"JAXRNN_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)}
    named, unnamed = outcomes(as_a_user(address, 0), as_a_user(address, 1, **at_home))
    (warm,) = outcomes(as_a_user(**at_home))
    assert warm["children"] == named["children"] == unnamed["children"] == 0
    assert warm["said"] == named["said"] == together[0]["said"]
    (warning,) = unnamed["warned"]
    assert all("a distributed job runs none" in text for text in (warning, unnamed["said"]))
    assert not any(one["warned"] for one in (*together, named, warm))


@pytest.mark.parametrize(
    "first, second, want",
    [(0.5, 0.6, "cuda"), (0.6, 0.5, "cudnn"), (0.85, 2, "reference")],
)
def test_the_fastest_is_taken_if_it_is_clearly_faster(first, second, want, use, verdicts):
    verdicts |= {"cuda": taking(first), "cudnn": taking(second)}
    assert use(Suspect(), OtherSuspect()) == []
    assert chosen() == want


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("0.5", "NaN"),
        lambda text: text.replace("0.5", '"fast"'),
        lambda text: text.replace('"reference": {', '"other": {'),
        lambda text: text.replace("tanh", "relu"),
        lambda text: text.replace('"checked": {}', '"checked": ["forward"]'),
    ],
)
def test_an_unreadable_record_counts_as_none(spoil, use, verdicts):
    use(Suspect())
    (path,) = records.folder().glob("*.json")
    good = path.read_text()
    path.write_text(spoil(good))
    restart()
    assert use(Suspect()) == []
    assert (verdicts["trials"], path.read_text()) == (2, good)


def test_a_changed_library_or_build_needs_a_new_trial(use, verdicts, monkeypatch):
    for version, count in [("1.0", 1), ("1.0", 1), ("1.1", 2)]:
        restart()
        use(Suspect(version=version))
        assert verdicts["trials"] == len(stored()) == count
    monkeypatch.setattr(records, "_build", lambda: "another")
    restart()
    use(Suspect())
    assert verdicts["trials"] == 3


def test_with_a_read_only_home_a_record_lives_in_memory(use, verdicts, monkeypatch):
    for name in ("JAXRNN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.devnull)  # in which not even root can make a folder
    assert use(Suspect()) == []
    assert (chosen(), verdicts["trials"]) == ("cuda", 1)


def test_records_apply_where_trials_are_forbidden_and_may_be_shipped(use, verdicts, monkeypatch):
    use(Suspect())
    monkeypatch.setenv("JAXRNN_TUNE", "0")
    monkeypatch.setattr(records, "SHIPPED", records.folder())
    monkeypatch.setenv("JAXRNN_CACHE_DIR", os.devnull)
    restart()
    assert chosen() == "cuda"
    assert chosen(case("tanh", steps=9, hidden=8)) == chosen(precision="highest") == "reference"
    assert verdicts["trials"] == 1


def test_one_trial_serves_other_steps_inputs_and_layers_but_not_other_flags(use, verdicts):
    use(Suspect())
    assert chosen(case("tanh", batch=5, steps=30, inputs=2, layers=2)) == "cuda"
    assert verdicts["trials"] == 1
    for arguments in ({"lengths": [1, 2, 3]}, {"resets": np.eye(3, 9)}, {"mask": np.eye(3, 9)}):
        jax.eval_shape(lambda arguments=arguments: CASE.rnn(CASE.x, **arguments))
    assert verdicts["trials"] == 3


def test_what_starts_no_trial(verdicts, monkeypatch):
    jax.block_until_ready(CASE.rnn(CASE.x))  # on a CPU
    monkeypatch.setitem(BACKENDS, "cuda", Suspect())
    choose.cache.clear()
    assert "the first call runs one" in CASE.rnn.explain(CASE.x).passed_over["cuda"]
    for x in (CASE.x[:, :2], CASE.x[:0]):
        CASE.rnn(x)
    CASE.rnn(CASE.x, implementation="cuda")
    jaxrnn.export(jax.jit(lambda x: CASE.rnn(x)))(CASE.x)
    assert "trials" not in verdicts


def test_a_process_stops_trying_when_its_time_is_spent(use, verdicts):
    first_use.memory.seconds = first_use.TOTAL_SECONDS
    (warning,) = use(Suspect())
    assert "python -m jaxrnn tune" in warning and "trials" not in verdicts


def test_an_unavailable_library_is_warned_of_once(use, monkeypatch):
    monkeypatch.setattr(Suspect, "unavailable", lambda _: "it has no compiler")
    (warning,) = use(Suspect())
    assert "cuda is unavailable: it has no compiler" in warning


def test_a_cell_has_its_trial(verdicts, monkeypatch):
    monkeypatch.delitem(BACKENDS, "cpu")
    monkeypatch.setitem(BACKENDS, "cuda", Suspect())
    for hidden, seconds, calls in [(2, 2, []), (3, 0.5, ["jaxrnn_lstm_step_forward_v1"])]:
        verdicts["cuda"] = taking(seconds)
        step = jax.jit(jaxrnn.cells.lstm).lower(np.zeros((5, 4 * hidden)), np.zeros((5, hidden)))
        assert custom_calls(step.as_text()) == calls


def test_naming_another_platforms_vendor_is_refused_whatever_the_record(use, verdicts):
    use(Suspect())
    with pytest.raises(jaxrnn.UnsupportedError, match="platform rocm"):
        CASE.rnn(CASE.x, implementation="miopen")


def test_one_record_serves_calls_that_a_vendor_cannot(fake, emulator, verdicts):
    verdicts["cudnn standard"] = taking(0.1)
    assert jaxrnn.__main__.main(["tune", "--hidden-size=7", "--batch-size=3", "--cell=tanh"]) == 0
    restart()
    assert (chosen(), chosen(all_states=True), verdicts["trials"]) == ("cudnn", "cuda", 1)


def test_only_a_named_cudnn_with_a_record_keeps_a_float16_state(fake, verdicts):
    c = case("gru", batch=2, steps=9, hidden=200, dtype="float16")
    want = oracle.run("gru", *cast(c.args, "float64"))

    def computed_in(state, **arguments):
        assert_close(c.rnn(c.x, state, **arguments), want, 5e-3)
        return fake["forward type"]

    verdicts["cudnn persist_static float16"] = taking(0.1)
    assert computed_in(c.state) == FLOAT
    assert computed_in(c.state, implementation="cudnn") == HALF
    assert computed_in(c.state.astype("float32"), implementation="cudnn") == FLOAT


def test_tune_reports_stores_and_fails_on_a_fault(capsys, monkeypatch):
    assert jaxrnn.__main__.main(["tune", "--hidden-size=5", "--cell=relu", "--lengths"]) == 0
    report, (record,) = capsys.readouterr().out, stored()
    assert "relu network H=5 B~32 float32 precision=default lengths" in report
    assert f"{record['verdicts']['cpu']['error']:.1e}" in report and jax.__version__ in report

    monkeypatch.setitem(BACKENDS, "cpu", type("Cpu", (Suspect,), {"name": "cpu"})())
    monkeypatch.setattr(supervisor, "judge", lambda *_: [taking(1), Verdict("gave NaN")])
    monkeypatch.setattr(supervisor, "ask", lambda question: question())
    assert jaxrnn.__main__.main(["tune"]) == 1
    assert capsys.readouterr().out.count("FAILED: it gave NaN") == 5


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--hidden-size 0", "--hidden-size: must be a whole number"),
        ("--hidden-size 4 --batch-size 99999999999", "--batch-size: must be a whole number"),
        ("--cell gru", "--hidden-size is needed"),
        ("--hidden-size 4 --precision best", "--precision must be"),
        ("--hidden-size 4 --cell gru --proj-size 2", "--proj-size needs"),
        ("--hidden-size 4 --cell relu --single-step", "--single-step needs"),
    ],
)
def test_tune_refuses_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        jaxrnn.__main__.main(["tune", *arguments.split()])
    assert message in capsys.readouterr().err
