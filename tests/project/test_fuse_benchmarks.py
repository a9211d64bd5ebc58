"""The benchmarks of `fuse` compare like with like, and cover what they say. No time is judged."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close

from benchmarks import fuse, sweep, sweep_loops
from benchmarks.models import MODELS, OWN_SIZES
from benchmarks.models.building import Model, Sampled, Size, normal
from benchmarks.pairs import Disagreement, Program, check_agreement

SMALL = Size(steps=24, batch=3, inputs=8, hidden=16)


@pytest.fixture(autouse=True)
def jax_defaults(lenient_promotion):
    with jax.enable_x64(False):
        yield


def compiled(model, job, fused=False):
    program = Program(model, job, fused=fused)
    program.compile()
    return program


def printed_rows(command, options, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", *options.split(), "--seconds", "0.001"])
    command.main()
    return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("name", OWN_SIZES)
def test_a_model_has_the_same_gradient_when_fused(name):
    model = MODELS[name](SMALL)
    fused, plain = compiled(model, "train", fused=True), compiled(model, "train")
    assert all(np.any(gradient) for gradient in jax.tree.leaves(plain.run()[0]))
    assert check_agreement(fused, plain).diverged_rows == 0


def test_the_two_forms_of_mamba_are_one_model():
    models = MODELS["mamba_scan"](SMALL), MODELS["mamba_step"](SMALL)
    assert_close(*(model.apply(model.params, model.x) for model in models))


def chooser(flipped=(), wrong=()):
    """It chooses otherwise in the `flipped` rows, and only computes otherwise in the `wrong`."""
    rows = np.arange(40)[:, None]

    def apply(weight, x):
        choices = (x > 0) ^ np.isin(rows, flipped)
        return Sampled(weight * jnp.where(choices, x, 3 * x) + np.isin(rows, wrong), choices)

    return Model(apply, normal(6), normal(40, 6), rows=40)


@pytest.mark.parametrize("job", ["infer", "train"])
def test_only_a_few_rows_that_chose_otherwise_are_excused(job):
    def check(**faults):
        return check_agreement(compiled(chooser(**faults), job), compiled(chooser(), job))

    assert check(flipped=[3, 17]).diverged_rows == 2
    with pytest.raises(Disagreement, match="3 of 40 rows chose otherwise"):
        check(flipped=[3, 17, 20])
    with pytest.raises(Disagreement, match="differs by"):
        check(flipped=[3], wrong=[4])


def test_a_kind_is_summarised(monkeypatch, capsys):
    monkeypatch.setitem(OWN_SIZES, "deltanet", SMALL)
    rows = printed_rows(fuse, "--models deltanet", monkeypatch, capsys)
    assert [row[2] for row in rows if row[0] == "deltanet"] == ["infer", "train"]
    figures = ["speed-up, infer", "speed-up, train", "memory, train", "compile time"]
    assert [row[1] for row in rows if row[0] == "large"] == figures


@pytest.mark.parametrize("kind", sweep_loops.KINDS)
def test_the_sweep_reaches_the_ends_of_each_range(kind):
    cases = sweep.sample(kind, "infer", 16, seed=0)
    assert cases == sweep.sample(kind, "infer", 16, seed=0) != sweep.sample(kind, "infer", 16, 1)
    assert len(set(cases)) == 16 and all(map(sweep.is_affordable, cases))
    sizes = np.array([(case.batch, case.hidden, case.steps) for case in cases])
    assert tuple(zip(sizes.min(0), sizes.max(0), strict=True)) == sweep.RANGES
    model = sweep_loops.KINDS[kind].build(SMALL)
    outputs = jax.eval_shape(model.apply, model.params, model.x, *model.data)
    assert sorted(jax.tree.leaves(outputs)[0].shape) == (
        [3, 24] if kind == "read-out" else [3, 16, 24]
    )


def test_the_sweep_times_only_what_fuse_changes(monkeypatch, capsys):
    rows = printed_rows(
        sweep, "--kinds lstm --jobs infer --sizes 8,32,1 8,32,20", monkeypatch, capsys
    )
    one_step, longer, worst = (row for row in rows if row[0] == "lstm")
    assert one_step[5:7] == ["left as it was", ""]
    assert longer == worst and longer[5] != "XLA" and float(longer[8]) > 0
