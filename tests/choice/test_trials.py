"""Real trials in child processes, of back ends that are right and of some that are not."""

import dataclasses
import json
import os
import re
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
import oracle
import pytest
import suspects
from cases import assert_close, case, cast, child_environment
from checks import custom_calls
from fakes import FLOAT, HALF
from suspects import CASE, OtherSuspect, Suspect

import jaxrnn
import jaxrnn.__main__
from jaxrnn._backends import BACKENDS
from jaxrnn._choice import choose, first_use, records, supervisor
from jaxrnn._choice.records import Verdict
from jaxrnn._core.backend import Backend

WANT = oracle.run("tanh", *cast(CASE.args, "float64"))


@pytest.fixture(autouse=True)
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


def taking(seconds):
    return Verdict(error=1e-6, infer=seconds, train=3 * seconds)


def restart():
    first_use.memory = type(first_use.memory)()


def stored():
    return [json.loads(path.read_text()) for path in records.folder().glob("*.json")]


def chosen(c=CASE, **arguments):
    """What `explain` names, which must be what runs."""
    name = c.rnn.explain(c.x, **arguments).implementation
    program = jax.jit(lambda x: c.rnn(x, **arguments)).lower(c.x).as_text()
    assert bool(custom_calls(program)) == (name != "reference")
    return name


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("values", "was off by .* in its values"),
        ("gradient", "was off by .* in its gradient"),
        ("nan", "gave NaN"),
        ("bits", "gave different bits on a repeat"),
        ("hang", "hung for 2 s"),
        ("abort", "crashed with SIGABRT: Check failed: the cause"),
    ],
)
def test_a_fault_ends_on_the_reference_with_one_warning(fault, reason, use, children, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 2 if fault == "hang" else 60)
    (warning,), (record,) = use(Suspect(fault)), stored()
    explanation = CASE.rnn.explain(CASE.x)
    for text in (warning, record["verdicts"]["cuda"]["failure"], explanation.passed_over["cuda"]):
        assert re.search(reason, text)
    assert (chosen(), len(children)) == ("reference", 1)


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


@pytest.mark.parametrize("fault", ["slow compilation", "slow first run"])
def test_slow_compilation_is_no_hang(fault, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 2)
    monkeypatch.setitem(BACKENDS, "cuda", Suspect(fault))
    jax.eval_shape(lambda: CASE.rnn(CASE.x))
    assert not stored()[0]["verdicts"]["cuda"]["failure"]


def test_compilation_that_outlasts_all_patience_is_no_verdict(use, monkeypatch):
    monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 3)
    (warning,) = use(Suspect("slow compilation"))
    assert "still starting or compiling" in warning and stored() == []


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("memory", "had no room"),
        ("abort for memory", "had no room: CUDA_ERROR_OUT_OF_MEMORY"),
        ("signal", "from outside"),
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
    choose.settled.clear()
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


def loss(x, c, **arguments):
    return jax.numpy.sum(c.rnn(x, c.state, **arguments)[0] ** 2)


def penalty(x, c, **arguments):
    return jax.numpy.sum(jax.grad(loss)(x, c, **arguments) ** 2)


@pytest.mark.parametrize("name", [None, "cudnn"])
def test_a_vendors_higher_derivatives_go_to_the_next_best(name, fake, emulator, verdicts):
    verdicts["cudnn small_h"] = taking(0.1)
    jax.eval_shape(lambda: CASE.rnn(CASE.x))
    first, second = (
        jax.jit(jax.grad(lambda x, f=f: f(x, CASE, implementation=name))).lower(CASE.x).as_text()
        for f in (loss, penalty)
    )
    assert custom_calls(first) == ["jaxrnn_cudnn_forward_v1", "jaxrnn_cudnn_backward_v1"]
    assert first.count('algorithms = "small_h"') == 2
    assert "jaxrnn_cuda_tangent_v1" in custom_calls(second)


def test_naming_another_platforms_vendor_is_refused_whatever_the_record(use, verdicts):
    use(Suspect())
    with pytest.raises(jaxrnn.UnsupportedError, match="platform rocm"):
        CASE.rnn(CASE.x, implementation="miopen")


@pytest.mark.parametrize("winner", ["cuda", "cudnn standard"])
def test_a_program_traced_for_a_gpu_exports_and_moves(winner, fake, emulator, verdicts):
    verdicts[winner] = taking(0.1)
    c = case("lstm", steps=9, directions=2)
    gradient = jax.jit(jax.grad(lambda x: loss(x, c)))
    family = f"@jaxrnn_{winner.split()[0]}_"
    assert family in gradient.lower(c.x).as_text()
    assert "@jaxrnn" not in gradient.trace(c.x).lower(lowering_platforms=("tpu",)).as_text()
    assert family not in jaxrnn.export(gradient)(c.x).mlir_module()
    del verdicts["checks" if winner == "cuda" else winner]
    first_use.memory.known = {
        name: dataclasses.replace(record, checked={})
        for name, record in first_use.memory.known.items()
    }
    plain = jax.export.export(gradient)(c.x)
    assert "checks" not in verdicts
    assert "custom_call" not in plain.mlir_module()
    weights, x, state = cast(c.args, "float64")
    want = oracle.gradient(lambda x: (oracle.run("lstm", weights, x, state)[0] ** 2).sum(), x)
    assert_close(plain.call(c.x), want)


def test_a_chosen_vendor_gives_way_where_xla_would_gather_its_batch(fake, verdicts):
    verdicts["cudnn standard"] = taking(0.1)
    c = case("lstm", batch=4, steps=9)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    gradient = jax.grad(lambda x: loss(x, c))
    sharded = jax.jit(gradient, in_shardings=rows)
    assert "all-gather" not in sharded.lower(c.x).compile().as_text()
    assert_close(sharded(c.x), jax.jit(gradient)(c.x))
    assert fake["backward calls"] == 1  # on one device


def test_a_chosen_vendor_gives_way_where_vmap_would_loop_over_it(fake, verdicts):
    verdicts["cudnn standard"] = taking(0.1)

    def of_one(x, implementation=None):
        return (CASE.rnn(x, implementation=implementation)[0] ** 2).sum()

    assert "cudnn" in jax.jit(jax.grad(of_one)).lower(CASE.x[0]).as_text()
    per_example = jax.jit(jax.vmap(jax.grad(of_one)))
    assert "cudnn" not in per_example.lower(CASE.x).as_text()
    assert_close(per_example(CASE.x), jax.grad(of_one)(CASE.x, "reference"))


@pytest.mark.parametrize(
    "sequences, at_that_batch, algorithms",
    [
        (1, None, ["persist_static"]),
        (256, "cudnn small_h", ["small_h"]),
        (256, "cuda", []),
        (2049, "cudnn persist_static", []),
    ],
)
def test_a_vendors_algorithm_is_used_only_near_its_batch(
    sequences, at_that_batch, algorithms, fake, emulator, verdicts
):
    """`vmap` joins single sequences, so the call is traced with a batch of one."""
    verdicts["cudnn persist_static"] = taking(0.1)
    jax.eval_shape(lambda x: CASE.rnn(x), CASE.x[0])
    verdicts |= {"cudnn persist_static": taking(5), at_that_batch: taking(0.1)}
    gradient = jax.grad(lambda x: jax.vmap(CASE.rnn)(x)[0].sum())
    program = jax.jit(gradient).lower(np.repeat(CASE.x[:1], sequences, 0)).as_text()
    assert re.findall(r'algorithms = "(\w*)"', program) == 2 * algorithms
    assert ("jaxrnn_cuda_adjoint" in program) == (not algorithms)


def test_a_kernel_is_checked_once_and_only_when_a_program_has_it(emulator, verdicts):
    def kinds_checked_for(function, x):
        verdicts["checks"] = []
        jax.jit(function).lower(x)
        return sorted(re.search(r" (\w+)\(", launch)[1] for launch in verdicts["checks"])

    def gradient_of(function):
        return jax.grad(lambda x: function(x, CASE))

    assert kinds_checked_for(gradient_of(loss), CASE.x) == ["adjoint", "forward"]
    restart()
    assert kinds_checked_for(gradient_of(loss), np.tile(CASE.x, (1, 2, 1))) == []
    assert "tangent" in kinds_checked_for(gradient_of(penalty), CASE.x)
    # More rows make another launch, though the call that is traced is the same.
    assert kinds_checked_for(jax.vmap(gradient_of(loss)), np.stack([CASE.x] * 3)) == [
        "adjoint",
        "forward",
    ]
    assert verdicts["trials"] == 1


def test_a_failed_check_takes_the_kernels_out_of_the_whole_case(emulator, verdicts):
    verdicts["adjoint"] = Verdict("was off")
    gradient = jax.jit(jax.grad(lambda x: loss(x, CASE)))
    with pytest.warns(RuntimeWarning, match="cuda was off") as caught:
        program = gradient.lower(CASE.x).as_text()
    assert len(caught) == 1 and custom_calls(program) == ["jaxrnn_cuda_forward_v1"]
    restart()
    assert CASE.rnn.explain(CASE.x).passed_over["cuda"] == "in its trial it was off"


def test_the_reference_stands_in_for_a_failed_kernel_on_a_sharded_batch(emulator, verdicts):
    verdicts["adjoint"] = Verdict("was off")
    c = case("lstm", batch=4, steps=9)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))
    gradient = jax.jit(jax.grad(lambda x: loss(x, c, precision="highest")), in_shardings=rows)
    with pytest.warns(RuntimeWarning, match="cuda was off"):
        got = gradient(c.x)
    assert_close(got, jax.grad(loss)(c.x, c, implementation="reference"))
    # XLA may leave a device one, two or all four of the groups that the batch is cut into.
    assert [launch.count("groups=") for launch in verdicts["checks"]] == [0, 1, 1] * 2


def test_where_checks_are_forbidden_only_checked_kernels_run(emulator, verdicts, monkeypatch):
    monkeypatch.delitem(BACKENDS, "cpu")
    assert_close(CASE.rnn(CASE.x, CASE.state), WANT, 3e-3)
    monkeypatch.setenv("JAXRNN_TUNE", "0")
    restart()
    assert chosen() == "cuda"
    program = jax.jit(jax.grad(lambda x: loss(x, CASE))).lower(CASE.x).as_text()
    assert custom_calls(program) == ["jaxrnn_cuda_forward_v1"] and len(verdicts["checks"]) == 1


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
