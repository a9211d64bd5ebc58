"""The single steps' kernels: one pass, in place, in every type, and their own checks."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, cast

from benchmarks.cells import JOBS, PLAIN, draw, gradient, second_gradient
from jaxrnn import cells


def kernels(compiled):
    """What a compiled program runs: operations by name, and custom calls by target."""
    entry = compiled.as_text().split("\nENTRY ")[1].split("\n}")[0]
    found = re.findall(r'= .*? ([a-z-]+)\((?:.*custom_call_target="(\w+)")?', entry)
    free = ("parameter", "tuple", "get-tuple-element")
    return [target or operation for operation, target in found if operation not in free]


def every_job(step, *arguments):
    return [job(step, *arguments) for job in JOBS.values()]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "float32"), ("gru", "bfloat16")])
def test_each_is_one_kernel(cell, dtype, job):
    function = jax.jit(functools.partial(JOBS[job], getattr(cells, cell)))
    compiled = function.lower(*draw(cell, (256,), 512, dtype)).compile()
    assert kernels(compiled) == [
        f"jaxrnn_{cell}_step_{'forward' if job == 'step' else 'linear'}_v1"
    ]
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def test_zeros_and_unwanted_results_are_not_built():
    def first(gates, c_prev, bar):
        return jax.vjp(lambda gates: cells.lstm(gates, c_prev)[0], gates)[1](bar)[0]

    def second(gates, c_prev, bar):
        return jax.vjp(lambda c_prev: first(gates, c_prev, bar), c_prev)[1](gates)[0]

    inputs, (bar, _), _ = draw("lstm", (2,), 3, "float32")
    for function, buffers in [
        (first, 'operands = "c_prev z dh", results = "dz"'),
        (second, 'operands = "bar_h c_prev z dz", results = "dc_prev"'),
    ]:
        assert buffers in jax.jit(function).lower(*inputs, bar).as_text()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("cell", PLAIN)
def test_in_place_gives_the_same_bits(cell, job):
    function = functools.partial(JOBS[job], getattr(cells, cell))
    arguments = draw(cell, (7,), 100, "float32")
    kept = jax.tree.map(jnp.array, arguments)
    want = jax.jit(function)(*kept)
    assert_close(kept, arguments, 0)

    def on_temporaries(*arguments):
        return function(*jax.tree.map(jnp.negative, arguments))

    negated = jax.tree.map(np.negative, arguments)
    compiled = jax.jit(on_temporaries).lower(*negated).compile()
    assert_close(compiled(*negated), want, 0)
    (aliases,) = re.findall(r"output_to_operand_aliasing=(.*?\)\})", compiled.as_text())
    assert aliases.count("(") == (1 if job == "step" else len(arguments[0]))
    assert "copy" not in kernels(compiled)


def test_donated_arguments_are_overwritten():
    inputs, cotangents, _ = draw("lstm", (7,), 100, "float32")
    function = jax.jit(functools.partial(gradient, cells.lstm), donate_argnums=0)
    compiled = function.lower(inputs, cotangents).compile()
    assert "output_to_operand_aliasing" in compiled.as_text()
    got = compiled(jax.tree.map(jnp.array, inputs), cotangents)
    assert_close(got, gradient(cells.lstm, inputs, cotangents), 0)


def test_an_operand_that_is_still_needed_survives():
    def both(gates, h_prev):
        gates = -gates
        return gradient(cells.gru, (gates, gates, h_prev), h_prev), gates

    (gates, _, h_prev), *_ = draw("gru", (7,), 100, "float32")
    want = gradient(cells.gru, (-gates, -gates, h_prev), h_prev), -gates
    assert_close(jax.jit(both)(gates, h_prev), want, 0)


# Rows far shorter and far longer than a tile, in enough tiles for two threads.
@pytest.mark.parametrize(
    ("cell", "batch", "hidden"), [("lstm", (3, 11), 1031), ("gru", (2, 3, 1201), 5)]
)
def test_large_steps_agree_with_autodiff(cell, batch, hidden):
    arguments = draw(cell, batch, hidden, "float32")
    want = jax.jit(functools.partial(every_job, PLAIN[cell]))(*cast(arguments, "float64"))
    ours = jax.jit(functools.partial(every_job, getattr(cells, cell)))
    assert_close(ours(*arguments), want, 2e-6)
    assert_close(ours(*cast(arguments, "float64")), want, 1e-13)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_float32_rounded_once(dtype):
    """The state and its cotangents take every 16-bit value, NaN and subnormals included."""
    (gates, _), _, directions = draw("lstm", (2**16 // 13 + 1,), 13, dtype)
    everything = np.resize(np.arange(2**16, dtype="uint16"), (len(gates), 13)).view(gates.dtype)
    gates[::2, :26] = 0  # gates of one half make ties
    arguments = (gates, everything), (everything[::-1], everything), directions
    ours = jax.jit(functools.partial(every_job, cells.lstm))
    with np.errstate(over="ignore", invalid="ignore"):
        got, want = ours(*arguments), cast(ours(*cast(arguments, "float32")), dtype)
        assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {gates.dtype}
        jax.tree.map(np.testing.assert_array_equal, cast(got, "float32"), cast(want, "float32"))


def test_saturated_gates_stay_finite_and_nan_stays_in_its_unit():
    (gates, c_prev), cotangents, directions = draw("lstm", (2,), 5, "float32")
    gates[0] *= 1e30
    gates[1, 3] = np.nan
    results = second_gradient(cells.lstm, (gates, c_prev), cotangents, directions)
    for leaf in jax.tree.leaves(results):
        rows, columns = np.nonzero(~np.isfinite(np.asarray(leaf)))
        assert set(zip(rows, columns % 5, strict=True)) == {(1, 3)}


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def call_directly(target="lstm_step_linear", results=None, names=None, **changes):
    operands = {"z": 0 * ones(2, 12), "c_prev": ones(2, 3)} | changes
    operands = {name: array for name, array in operands.items() if array is not None}
    results = results or {"dc_prev": ones(2, 3)}
    call = jax.ffi.ffi_call(f"jaxrnn_{target}_v1", list(results.values()))
    attributes = {"operands": names or " ".join(operands), "results": " ".join(results)}
    return jax.block_until_ready(call(*operands.values(), **attributes))


def test_the_version_1_signatures():
    """With sums of zero, every gate is one half and the candidate is zero."""
    state, sums = ones(2, 3), 0 * ones(2, 9)
    assert_close(call_directly("lstm_step_forward", {"c": state}), [state / 2], 0)
    assert_close(call_directly(dc=state), [state / 2], 0)
    assert_close(
        call_directly(results={"dc": state, "dz": ones(2, 12)}), [0 * state, 0 * ones(2, 12)], 0
    )
    gru = {"z": sums, "q": sums, "h_prev": state, "c_prev": None}
    assert_close(call_directly("gru_step_forward", {"h": state}, **gru), [state / 2], 0)
    got = call_directly("gru_step_linear", {"dh_prev": state}, bar_h=state, dq=sums + 1, **gru)
    assert_close(got, [state / 4], 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z": ones(2, 9)}, r"z must have shape \[2, 12\], got \[2, 9\]"),
        ({"z": ones(2, 12, dtype="float16")}, "z must have the type of c_prev"),
        ({"z": None}, "z is missing"),
        ({"c_prev": ones()}, "c_prev must have at least one axis"),
        ({"c_prev": ones(2, 3, dtype="int32")}, "c_prev must be float32, bfloat16"),
        ({"bar_c": ones(3, 2)}, "bar_c must have shape"),
        ({"dz": ones(24)}, "dz must have shape"),
        ({"q": ones(2, 12)}, "q is repeated, or no operand"),
        ({"names": "z"}, "operands must name every operand"),
        ({"names": " z"}, " is repeated, or no operand"),
        ({"results": {"dh": ones(1, 3)}}, "dh must have shape"),
        ({"results": {"dh": ones(2, 3, dtype="float16")}}, "dh must have the type"),
        ({"target": "lstm_step_forward"}, "dc_prev is repeated, or no result"),
        ({"target": "gru_step_linear"}, "c_prev is repeated, or no operand"),
    ],
)
def test_handlers_check_every_buffer(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"jaxrnn: {message}"):
        call_directly(**changes)
