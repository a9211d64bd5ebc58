"""The CPU sweeps do no work for a skipped step, and no row's result depends on another's mask."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, build, case, cast, random_like, score
from compilers import COMPILER, HERE, LIB

SKIP, RESET = 1, 2
INPUTS, HIDDEN = 37, 50  # as in padding_probe.cc
STEPS, BATCH = 40, 29
LARGE_CACHE, SMALL_CACHE = 512 << 10, 16 << 10  # threads share the rows, or else the columns


def masks(steps, batch):
    """Returns booleans [T, B] by name, which are true at the real steps."""
    rng, t = np.random.default_rng(0), np.arange(steps)[:, None]
    lengths = rng.integers(0, steps + 1, batch)
    scattered = rng.random((steps, batch)) < 0.5
    return {
        "full": np.ones((steps, batch), bool),
        "lengths": t < lengths,
        "sorted": t < np.sort(lengths),
        "left": t >= lengths,
        "scattered": scattered,
        "mixed": (t < steps // 3) | scattered & (t > 2 * steps // 3),
        "none": np.zeros((steps, batch), bool),
    }


MASKS = masks(STEPS, BATCH)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    program = tmp_path_factory.mktemp("probe") / "probe"
    names = "cpu/kernels", "cpu/sweeps", "runtime/scratch", "runtime/team"
    sources = [HERE / "padding_probe.cc", *(LIB / f"{name}.cc" for name in names)]
    macros = "-DJAXRNN_ISA=portable", "-DJAXRNN_VECTOR_BYTES=16", "-DJAXRNN_REGISTERS=16"
    subprocess.run([*COMPILER, *macros, "-pthread", "-I", LIB, *sources, "-o", program], check=True)

    def run(cell, real, reverse=False, batch_major=False, threads=1, cache=LARGE_CACHE):
        resets = np.random.default_rng(1).random(real.shape) < 0.1
        flags = "".join(map(str, np.where(real, RESET * resets, SKIP).ravel()))
        numbers = int(reverse), int(batch_major), threads, cache, real.shape[1]
        output = subprocess.check_output([program, cell, *map(str, numbers), flags], timeout=120)
        counts = {name.decode(): int(n) for name, n in map(bytes.split, output.splitlines())}
        assert counts["nans"] == 0  # it read no padding, and wrote every result
        return counts

    return run


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("cell", "reverse", "batch_major"), [("lstm", 0, 1), ("gru", 1, 0)])
def test_the_work_is_that_of_the_real_steps_alone(cell, reverse, batch_major, mask, probe):
    counts, real = probe(cell, MASKS[mask], reverse, batch_major), MASKS[mask].sum()
    columns, biases = oracle.GATES[cell] * HIDDEN, 1 + (cell == "gru")
    weights = (INPUTS + HIDDEN) * columns
    for_each_step = {
        "forward": (weights, 1),
        "adjoint": (2 * weights + biases * columns, 1),
        "tangent": (weights, 1),
        "second_order": (2 * weights, 2),
    }
    for sweep, (multiply_adds, cells) in for_each_step.items():
        assert counts[f"{sweep}_multiply_adds"] == real * multiply_adds
        assert counts[f"{sweep}_cells"] == real * cells


@pytest.mark.parametrize("mask", ["lengths", "sorted", "left", "scattered"])
def test_two_threads_get_nearly_equal_shares_of_the_real_steps(mask, probe):
    assert probe("gru", MASKS[mask])["larger_slices"] < 0.57 * MASKS[mask].sum()


@pytest.mark.parametrize(
    ("cell", "mask", "reverse", "batch_major"),
    [
        ("lstm", "full", 0, 1),
        ("gru", "lengths", 1, 1),
        ("lstm", "mixed", 1, 0),
        ("gru", "sorted", 0, 0),
    ],
)
def test_no_team_and_no_cache_changes_a_bit(cell, mask, reverse, batch_major, probe):
    """A negative number is a team whose size changes between jobs."""
    machines = [
        (1, LARGE_CACHE),
        (2, LARGE_CACHE),
        (5, SMALL_CACHE),
        (2, SMALL_CACHE),
        (-7, LARGE_CACHE),
        (-7, SMALL_CACHE),
    ]
    first, *others = (probe(cell, MASKS[mask], reverse, batch_major, *m) for m in machines)
    assert others == [first] * len(others)


def test_chunks_without_any_real_step(probe):
    real = np.zeros((700, 1), bool)
    real[300:303] = True
    assert probe("lstm", real)["adjoint_cells"] == 3


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
def test_every_mask_gives_the_values_and_gradients_of_the_oracle(cell):
    steps, batch = 18, 9
    c = case(cell, batch, steps, 3, 5, directions=2, dtype="float64")
    cotangent = random_like(np.empty((batch, steps, 10)))

    @jax.jit
    def ours(weights, x, state, mask):
        def network(weights, x, state):
            return build(cell, weights)(x, state, mask=mask, implementation="cpu")[0]

        y, pull_back = jax.vjp(network, weights, x, state)
        return y, pull_back(cotangent)

    for name in ("lengths", "left", "mixed"):
        real = masks(steps, batch)[name].T

        def network(*args, real=real):
            return oracle.run(cell, *args, real)[0]

        got = ours(c.weights, np.where(real[..., None], c.x, np.nan), c.state, real)
        assert_close(got, oracle.with_gradients(network, cast(c.args, "float64"), cotangent), 1e-12)


@pytest.mark.parametrize(
    ("cell", "hidden", "time_major"), [("lstm", 40, False), ("gru", 33, True), ("lstm", 190, True)]
)
def test_a_rows_bits_do_not_depend_on_the_other_rows(cell, hidden, time_major):
    c = case(cell, BATCH, STEPS, 21, hidden, layers=2, directions=2)

    def in_order(array):
        return array.swapaxes(0, 1) if time_major else array

    @jax.jit
    def run(x, state, mask):
        def network(x, state):
            options = {"mask": in_order(mask), "time_major": time_major, "implementation": "cpu"}
            y, last = c.rnn(in_order(x), state, **options)
            return in_order(y), last

        def slopes(x):
            return jax.grad(lambda *args: score(network(*args)), (0, 1))(x, state)

        (y, last), (dx, d_state) = network(x, state), slopes(x)
        curved = jax.grad(lambda x: jnp.sum(slopes(x)[0] ** 2))(x)
        return y, dx, curved, [a.swapaxes(0, 1) for a in jax.tree.leaves((last, d_state))]

    def rows_beside(own, others, rows=slice(3, None, 7)):
        real = others.T.copy()
        real[rows] = own.T[rows]
        results = run(np.where(real[..., None], c.x, np.nan), c.state, real)
        return jax.tree.map(lambda a: np.asarray(a)[rows], results)

    for own in (MASKS["full"], MASKS["lengths"], MASKS["scattered"]):
        first, *rest = (
            rows_beside(own, MASKS[name]) for name in ("full", "none", "sorted", "mixed")
        )
        assert_close(rest, [first] * len(rest), 0)
