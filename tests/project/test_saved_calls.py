"""Programs that users exported, for every custom call that a release has had.

Never write a file in `saved/` again. `save_release.py` adds the programs in `PROGRAMS`. An entry
must keep its arguments and its meaning for as long as a saved file has its name.
"""

import dataclasses
import functools

import jax
import loops
import numpy as np
import oracle
import pytest
from cases import assert_close, build, case, cast, random_like, score
from checks import custom_calls
from saved_files import SAVED

import jaxrnn
from jaxrnn._core import native

LENGTHS = np.array([2, 0, 5], np.int32)
PLATFORMS = {"cpu": "cpu", "cuda": "cuda", "cudnn": "cuda", "miopen": "rocm"}


def network(cell, lengths=None, dtype="float32", precision="highest", **sizes):
    """Arguments, the function of them, and its oracle. Lengths are "known" or "traced"."""
    c = case(cell, dtype=dtype, hidden=6, **sizes)
    real = np.arange(5) < LENGTHS[:, None] if lengths else None

    def ours(implementation, weights, x, state):
        given = {"known": LENGTHS, "traced": jax.numpy.asarray(LENGTHS) + 0}.get(lengths)
        options = {"lengths": given, "precision": precision, "implementation": implementation}
        return build(cell, weights)(x, state, **options)

    return c.args, ours, lambda *args: oracle.run(cell, *args, real)


def step(cell):
    widths = {"lstm": (12, 3), "gru": (9, 9, 3)}[cell]

    def ours(implementation, *args):
        return getattr(jaxrnn.cells, cell)(*args, implementation=implementation)

    by_hand = functools.partial(oracle.single_step, cell)
    return random_like(tuple(np.empty(width, "float32") for width in widths)), ours, by_hand


def loop(model, by_hand, arguments):
    """Returns the same three things for a fused loop on the general kernel."""

    def ours(implementation, *args):
        with jaxrnn.default_implementation(implementation):
            return model(*args, scan=jaxrnn.scan)

    return arguments, ours, functools.partial(by_hand, xp=oracle.np)


def elu():
    def ours(implementation, x):
        return jaxrnn.activations.elu(x, 0.5, implementation=implementation)

    x = random_like(np.empty((2, 5), "float32")) + np.float32(1 / 64)  # off the kink
    return (x,), ours, lambda x: oracle.np.where(x > 0, x, 0.5 * oracle.np.expm1(x))


# Each name begins with its implementation, and that of a fused loop with "cpu_loop". The number is
# the highest derivative.
PROGRAMS = {
    "cpu_lstm_step": (step("lstm"), 2),
    "cpu_gru_step": (step("gru"), 2),
    "cpu_gru_bfloat16": (network("gru", "traced", "bfloat16"), 1),  # batch-major, and narrow
    "cpu_loop": (loop(loops.model, loops.by_hand, loops.arguments(steps=30)), 2),
    "cpu_loop_wide": (loop(loops.model, loops.by_hand, loops.arguments(20, 9, 7, 19)), 2),
    "cpu_loop_sampler": (loop(loops.sampler, loops.sampler_by_hand, loops.sampler_arguments()), 2),
    "cpu_loop_tiles": (
        loop(loops.selective, loops.selective_by_hand, loops.selective_arguments()),
        2,
    ),
    "cuda_lstm_step": (step("lstm"), 2),
    "cuda_gru_step": (step("gru"), 2),
    "cuda_lstm": (network("lstm", "traced", directions=2), 2),
    "cuda_gru_bfloat16": (network("gru", dtype="bfloat16", precision=None), 2),
    "cudnn_lstm": (network("lstm", "known", layers=2, proj=4), 1),
    "cudnn_gru": (network("gru", directions=2), 1),
    "cudnn_elu": (elu(), 1),
    "miopen_lstm": (network("lstm", "traced", directions=2), 1),
}


def derivatives(function, order, args, xp, gradient):
    """The values, the gradient of a loss and perhaps that of a loss of the gradient, as a list."""
    results, differentiated = [function(*args)], function
    for _ in range(order):
        differentiated = functools.partial(gradient, lambda *a, f=differentiated: score(f(*a), xp))
        results.append(differentiated(*args))
    return jax.tree.leaves(results)


def export(name):
    (args, ours, _), order = PROGRAMS[name]
    implementation, (leaves, structure) = name.partition("_")[0], jax.tree.flatten(args)

    def program(*leaves):
        function = functools.partial(ours, implementation)
        gradient = lambda loss, *a: jax.grad(lambda a: loss(*a))(a)  # noqa: E731
        return derivatives(function, order, structure.unflatten(leaves), jax.numpy, gradient)

    exported = jaxrnn.export(jax.jit(program), platforms=[PLATFORMS[implementation]])(*leaves)
    # A loop that was left to XLA would give right results, and guard nothing of ours.
    prefix = "jaxrnn_loop" if name.startswith("cpu_loop") else "jaxrnn_"
    calls = custom_calls(exported.mlir_module())
    assert any(call.startswith(prefix) for call in calls), f"{name} calls no {prefix}* kernel"
    return exported


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def as_parameter(path):
    marks = pytest.mark.slow if path.stem.startswith("cuda_") else ()  # the emulator compiles them
    return pytest.param(path, id=f"{path.parents[1].name}-{path.stem}", marks=marks)


@pytest.mark.parametrize("path", [as_parameter(path) for path in sorted(SAVED.glob("*/calls/*"))])
def test_a_saved_program_runs_and_means_the_same(path, request):
    (args, _, by_hand), order = PROGRAMS[path.stem]
    if not path.stem.startswith("cpu"):
        request.getfixturevalue("emulator" if path.stem.startswith("cuda_") else "fake")
    on_the_cpu = dataclasses.replace(load(path), platforms=("cpu",))
    want = derivatives(by_hand, order, cast(args, "float64"), oracle.np, oracle.gradient)
    tolerance = 6e-2 if path.stem.endswith("bfloat16") else 2e-5
    assert_close(on_the_cpu.call(*jax.tree.leaves(args)), want, tolerance)


def test_every_custom_call_is_in_a_saved_program():
    programs = (load(path).mlir_module() for path in SAVED.rglob("*.jaxexport"))
    called = {name for text in programs for name in custom_calls(text) if "jaxrnn" in name}
    assert called == set(native.TARGETS)
