"""What a program is lowered to, given the verdicts of its trial and of its kernels' checks."""

import dataclasses
import re

import jax
import numpy as np
import oracle
import pytest
from cases import assert_close, case, cast
from checks import custom_calls
from suspects import CASE
from trials import WANT, chosen, restart, taking

import jaxrnn
import jaxrnn.__main__
from jaxrnn._backends import BACKENDS
from jaxrnn._choice import first_use
from jaxrnn._choice.records import Verdict

pytestmark = pytest.mark.usefixtures("children")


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
