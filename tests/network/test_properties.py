"""What must hold for every network and call. Each compiled program sees several data sets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cases import assert_close, build, cast, random_like
from hypothesis import example, given
from hypothesis import strategies as st
from strategies import WIDTHS, Design, designs, grids, random_steps, seeds, step_arguments

DATA_SETS = 3
# 16 bits add one rounding to float32's error.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2**-8 + 2e-5, "float16": 2**-11 + 2e-5}
VARIANTS = ("proj", "peepholes", "reset_after", "gate_clip")
ALL_STEPS = {"lengths", "mask", "resets"}
layouts = st.sampled_from(["batch-major", "time-major", "one sequence"])


def call_in_layout(rnn, x, state, steps, layout, **arguments):
    """Takes and returns batch-major arrays."""
    if layout == "batch-major":
        return rnn(x, state, **steps, **arguments)
    if layout == "time-major":
        flipped = {name: array.T for name, array in steps.items()}
        y, state = rnn(x.swapaxes(0, 1), state, time_major=True, **flipped, **arguments)
        return y.swapaxes(0, 1), state
    one = jax.vmap(lambda x, state, steps: rnn(x, state, **steps, **arguments), (0, 1, 0), (0, 1))
    return one(x, state, steps)


def check_against_the_plain_loop(design, grid, names, layout, implementation, seed):
    @jax.jit
    def run(steps, *args):
        def network(weights, x, state):
            rnn = build(design.cell, weights, **design.options)
            return call_in_layout(rnn, x, state, steps, layout, implementation=implementation)

        outputs, pull_back = jax.vjp(network, *args)
        return outputs, pull_back(random_like(outputs))

    dtype = design.sizes["dtype"]
    for n in range(seed, seed + DATA_SETS):
        c, (steps, real) = (
            design.case(n, batch=grid[0], steps=grid[1]),
            random_steps(names, *grid, n),
        )
        loops = functools.partial(
            oracle.run, design.cell, valid=real, resets=steps.get("resets"), **design.options
        )
        args = cast(c.args, "float64")
        want = oracle.with_gradients(loops, args, random_like(loops(*args)))
        got = run(steps, c.weights, np.where(real[..., None], c.x, c.x * np.nan), c.state)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {dtype}
        # At a kink, float32's rounding can choose the other slope.
        kinked = dtype != "float64" and (design.cell == "relu" or "gate_clip" in design.options)
        assert_close(got[: 2 - kinked], want[: 2 - kinked], TOLERANCES[dtype])


@given(
    designs(tuple(TOLERANCES), WIDTHS, ["reverse"]),
    grids(45),
    step_arguments,
    layouts,
    st.sampled_from(["cpu", "cpu", "reference"]),
    seeds,
)
def test_the_standard_cells_match_the_plain_loop(design, grid, names, layout, implementation, seed):
    check_against_the_plain_loop(design, grid, names, layout, implementation, seed)


@pytest.mark.slow
@given(
    designs(variants=[*VARIANTS, "reverse"], layers=[1]), grids(20), step_arguments, layouts, seeds
)
def test_the_cell_variants_match_the_plain_loop(design, grid, names, layout, seed):
    check_against_the_plain_loop(design, grid, names, layout, None, seed)


@pytest.mark.slow
@given(
    designs(["float64"], WIDTHS, ["reverse"], layers=[1]),
    grids(600),
    step_arguments,
    st.sampled_from(["cpu", "cpu", "reference"]),
    st.booleans(),
    seeds,
)
@example(
    Design("gru", {"inputs": 17, "hidden": 190, "dtype": "float64"}, {"reverse": True}),
    *((3, 70), ALL_STEPS, "cpu", True, 0),
)
def test_the_adjoint_is_the_tangents_transpose(design, grid, names, implementation, nested, seed):
    """<Jv, w> = <v, Jᵀw>, where J is the network's Jacobian or, if `nested`, its gradient's."""

    @jax.jit
    def both_ways(steps, v, *args):
        def network(weights, x, state):
            rnn = build(design.cell, weights, **design.options)
            return rnn(x, state, implementation=implementation, **steps)

        def gradient(*args):
            outputs, pull_back = jax.vjp(network, *args)
            return pull_back(outputs)

        function = gradient if nested else network
        pushed = jax.jvp(function, args, v)[1]
        w = jax.tree.map(lambda a: jnp.cos(7 * a), pushed)
        return pushed, w, jax.vjp(function, *args)[1](w)

    for n in range(seed, seed + DATA_SETS):
        c = design.case(n, batch=grid[0], steps=grid[1])
        v = random_like(c.args, n)
        pushed, w, pulled = cast(both_ways(random_steps(names, *grid, n)[0], v, *c.args), "float64")
        scale = oracle.inner(*jax.tree.map(np.abs, ((pushed, v), (w, pulled))))
        assert abs(oracle.inner(pushed, w) - oracle.inner(v, pulled)) <= 1e-13 * scale


@given(
    designs(widths=WIDTHS, variants=["proj", "reset_after"], both=False),
    grids(100),
    st.integers(2, 5),
    step_arguments,
    st.sampled_from([None, "reference"]),
    seeds,
)
def test_chunks_equal_one_call(design, grid, chunks, names, implementation, seed):
    batch, size = grid
    run = jax.jit(lambda rnn, *args, **steps: rnn(*args, implementation=implementation, **steps))
    for n in range(seed, seed + DATA_SETS):
        c = design.case(n, batch=batch, steps=chunks * size)
        steps, _ = random_steps(names, batch, chunks * size, n)
        state, pieces = c.state, []
        for start in range(0, chunks * size, size):
            own = {
                name: np.clip(a - start, 0, size) if name == "lengths" else a[:, start:][:, :size]
                for name, a in steps.items()
            }
            y, state = run(c.rnn, c.x[:, start:][:, :size], state, **own)
            pieces.append(y)
        whole = run(c.rnn, c.x, c.state, **steps)
        assert_close((np.concatenate(pieces, 1), state), whole, TOLERANCES[design.sizes["dtype"]])
