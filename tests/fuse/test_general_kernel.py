"""The general kernel's numbers on each instruction set, and its checks of a program."""

import functools
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import _jaxrnn
import jax
import jax.numpy as jnp
import loop_probe
import loops
import numpy as np
import oracle
import pytest
import scipy.special
from cases import assert_close, cast, child_environment
from jax import lax

import jaxrnn
from jaxrnn._backends import general_kernel
from jaxrnn._ops.loop import program

BEST, *OTHERS = _jaxrnn.cpu_instruction_sets()
instruction_sets = pytest.mark.parametrize(
    "name", [BEST, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
IN_NUMPY = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt")},
    **{name: getattr(np, name) for name in ("sign", "floor", "ceil", "round", "sin", "cos")},
    "power": lambda x: x ** np.float64(np.float32(0.3)),
    "power of two and a half": lambda x: 2.5**x,
    **{"erf": scipy.special.erf, "erfc": scipy.special.erfc, "logistic": scipy.special.expit},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "max": lambda x: np.maximum(x, 1) + np.minimum(1, x),
    "largest": lambda x: x.reshape(2, -1, 2, 37).max(-1).repeat(37, -1),
    "finite": np.isfinite,
    "bfloat16": lambda x: x.astype("float32").astype(jnp.bfloat16),
    "float16": lambda x: x.astype("float32").astype("float16"),
}


@functools.cache
def probe(name, *options):
    command = [sys.executable, loop_probe.__file__, *options]
    done = subprocess.run(
        command,
        env=child_environment(JAXRNN_CPU_ISA=name, JAXRNN_IMPLEMENTATION="cpu"),
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(done.stdout)


@instruction_sets
def test_every_instruction_set_trains_and_has_accurate_functions(name):
    trained, applied = probe(name)
    for (_, by_hand, args), got in zip(loop_probe.MODELS, trained, strict=True):
        wide, in_autograd = cast(args, "float64"), functools.partial(by_hand, xp=oracle.np)
        want = oracle.with_gradients(in_autograd, wide, by_hand(*wide))
        assert_close(got, want, 2e-5 if args[1].dtype == "float32" else 1e-12)
    for dtype, results in applied.items():
        x, kind = loop_probe.POINTS.astype(dtype).astype("float64") + 0, np.finfo(dtype)
        for function, got in results.items():
            with np.errstate(all="ignore"):
                want = IN_NUMPY[function](x).astype(dtype)
            # The logistic function and erfc round an argument of up to 100 before the exponential.
            units = 100 if function in ("logistic", "erfc") else 4
            np.testing.assert_allclose(
                got, want, units * kind.eps, 4 * kind.tiny, err_msg=f"{function} in {dtype}"
            )


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_number_of_threads():
    jax.tree.map(np.testing.assert_array_equal, probe(BEST)[0], probe(BEST, "one processor")[0])


def test_a_16_bit_state_is_rounded_at_every_step():
    def function(first, x):
        def body(h, x):
            return h + x @ jnp.eye(20, dtype=x.dtype), None

        return lax.scan(lambda h, x: (jnp.abs(body(h, x)[0]), None), first, x)[0]

    first, x = jnp.full((3, 20), 256, jnp.bfloat16), jnp.full((50, 3, 20), 0.75, jnp.bfloat16)
    got = loop_probe.on_the_kernel(jaxrnn.fuse(function), first, x)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_array_equal(got, first)  # in float32 it would reach 293.5


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 6e-2), ("float16", 8e-3)])
def test_16_bit_gradients_are_those_of_the_scan(dtype, tolerance):
    args = cast(loops.arguments(hidden=9), dtype)
    assert loops.check(loops.model, *args, tolerance=tolerance) == (3, False)


def test_python_and_the_kernel_number_the_instructions_alike():
    header = Path(__file__).parents[2] / "lib/cpu/loop/instruction.h"
    assert tuple(re.findall(r"X\((\w+), \d\)", header.read_text())) == program.CODES


PROGRAMS = {
    "cell": (loops.gradient(loops.model), loops.arguments(steps=30), {"accumulate", "dot"}),
    "sampler": (loops.sampler, loops.sampler_arguments(), {"lookup", "argmax", "integer_div"}),
    "tiles": (
        loops.gradient(loops.selective),
        loops.selective_arguments(),
        {"dot", "sum_of_lines"},
    ),
}


@pytest.fixture
def call(monkeypatch, request, on_the_kernel):
    """Gives a real program, and a way to run another in its place. A cell's has every stage."""
    function, arguments, codes = PROGRAMS[getattr(request, "param", "cell")]
    rng, found = np.random.default_rng(0), []

    def spy(target, operands, types, sharded, program):
        arrays = [rng.integers(-99, 99, a.shape).astype(a.dtype) for a in operands]
        found.append((arrays, types, np.array(program)))
        return [jnp.zeros(t.shape, t.dtype) for t in types]

    monkeypatch.setattr(general_kernel, "positional_call", spy)
    jax.clear_caches()
    with jax.enable_x64(False):
        jax.jit(jaxrnn.fuse(function)).lower(*arguments)
    jax.clear_caches()  # or a later test could find the spy's zeros
    operands, types, words = found[-1]
    assert codes <= {program.CODES[n] for n in words[3 + 2 * words[1] + 1 :: 20]}

    def run(words, operands=operands):
        return jax.block_until_ready(
            jax.ffi.ffi_call(loops.KERNEL, types)(*operands, program=words)
        )

    run(words)
    return run, words, operands


def test_a_truncated_program_or_a_wrong_buffer_gets_an_error(call):
    run, words, (first, second, *rest) = call
    for length in (1, 2, 3, 4, len(words) - 20, len(words) - 1):
        with pytest.raises(jax.errors.JaxRuntimeError, match="header"):
            run(words[:length])
    wrong = {
        "outside its buffer": [first[..., :1], second, *rest],
        "all float32": [first, second.astype("float64"), *rest],
        "must broadcast": [first, np.ones((7, 1, 9), "float32"), *rest],
        "three axes": [first[0], second, *rest],
    }
    for message, operands in wrong.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run(words, operands)


@pytest.mark.parametrize("call", PROGRAMS, indirect=True)
def test_a_fuzzed_program_runs_or_gets_an_error(call):
    """`make sanitize` sees any bad access. A changed word may leave a valid program."""
    run, words, _ = call
    rng, cases, refused = np.random.default_rng(0), int(os.environ.get("JAXRNN_FUZZ_CASES", 60)), 0
    for _ in range(cases):
        changed = words.copy()
        for place in rng.integers(len(words), size=rng.integers(1, 3)):
            near = words[place] + rng.choice([-1, 1, 2, 16])
            changed[place] = rng.choice(
                [near, near, rng.integers(-1, 40), rng.choice([2**24, 2**31, 2**63 - 1, -(2**63)])]
            )
        try:
            run(changed)
        except jax.errors.JaxRuntimeError as error:
            assert "jaxrnn: " in str(error)
            refused += 1
    assert cases / 3 < refused < cases
