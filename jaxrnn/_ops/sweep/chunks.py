"""Runs long inference a chunk of steps at a time, which bounds the memory of its temporaries.

A back end that multiplies all of `x` by `w_ih` at once would otherwise hold the pre-activations `z`
of the whole sequence.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrnn._core.arrays import Arrays, pick
from jaxrnn._core.devices import GPU_PLATFORMS
from jaxrnn._ops.sweep.primitive import SEQUENCES, Sweep, group_rank

# The most elements of x and z together in one chunk: 4 MB and 256 MB in float32. A GPU needs long
# chunks to keep busy. Both values are estimates.
ON_A_CPU, ON_A_GPU = 1 << 20, 1 << 26

# Such a function runs the sweep that it is given, on primals and linear inputs.
SweepFunction = Callable[[Sweep, Arrays, Arrays], Arrays]


def in_chunks(
    run: SweepFunction, platform: str | None, sweep: Sweep, primals: Arrays, linear: Arrays
) -> Arrays:
    """Returns `run(sweep, primals, linear)`, computed in chunks of time if it is long inference.

    The loop carries the states from chunk to chunk, and writes each chunk's outputs into place.
    """
    most = ON_A_GPU if platform in GPU_PLATFORMS else ON_A_CPU
    *rows, columns = sweep.shape_of("z", primals)
    rank = group_rank(primals)
    size = math.prod(rows) * (columns + primals["x"].shape[-1])
    is_inference = sweep.kind == "forward" and "gates" not in sweep.results
    if not is_inference or jax.export.is_symbolic_dim(size) or size <= most or rows[rank] == 1:
        return run(sweep, primals, linear)

    steps = rows[rank]
    longest = max(1, most * steps // size)
    # An even division spares the compilation of a last, shorter chunk.
    length = next((n for n in range(longest, longest // 2, -1) if steps % n == 0), longest)
    finals = {f"{s}0": f"{s}_last" for s in sweep.cell.states}
    results = tuple(sorted({*sweep.results, *finals.values()}))
    part = dataclasses.replace(sweep, results=results)
    given = {n: sweep.as_given(n, a, rank) for n, a in pick(primals, sorted(SEQUENCES)).items()}

    def advance(done: jax.Array | int, count: int, carry: Arrays) -> Arrays:
        """Runs the `count` steps that follow the first `done`, and returns the new carry."""
        start = steps - done - count if sweep.reverse else done

        def cut(name: str) -> jax.Array:
            piece = lax.dynamic_slice_in_dim(given[name], start, count, sweep.time_axis(name, rank))
            return sweep.time_major(name, piece, rank)

        new = run(part, primals | pick(carry, finals) | {name: cut(name) for name in given}, {})

        def pasted(name: str) -> jax.Array:
            piece, axis = sweep.as_given(name, new[name], rank), sweep.time_axis(name, rank)
            return lax.dynamic_update_slice_in_dim(carry[name], piece, start, axis)

        return {name: new[finals[name]] if name in finals else pasted(name) for name in carry}

    def blank(name: str) -> jax.Array:
        """Returns a buffer for a whole result, which the chunks will overwrite."""
        # Any filling will do. XLA would allocate zeros at the start, for all layers at once.
        first = lax.slice_in_dim(given["x"], 0, 1, axis=sweep.time_axis("x", rank))[..., :1]
        filled = jnp.broadcast_to(sweep.time_major("x", first, rank), sweep.shape_of(name, primals))
        return sweep.as_given(name, filled, rank)

    sequences = [name for name in sweep.results if name in SEQUENCES]
    carry = pick(primals, finals) | {name: blank(name) for name in sequences}
    carry = lax.fori_loop(0, steps // length, lambda n, c: advance(n * length, length, c), carry)
    if rest := steps % length:
        carry = advance(steps - rest, rest, carry)
    states = {last: carry[first] for first, last in finals.items()}
    return states | {name: sweep.time_major(name, carry[name], rank) for name in sequences}
