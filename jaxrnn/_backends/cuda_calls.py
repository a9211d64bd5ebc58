"""The custom calls to our CUDA kernels, and descriptions of the launches that they lead to.

A launch's description holds all that the handler's choice of a compiled kernel and of its grid
depends on, apart from the GPU. So a check of one call speaks for every call with that description.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._backends.custom_call import custom_call
from jaxrnn._core.arrays import Arrays, cast, pick
from jaxrnn._core.cell import Cell
from jaxrnn._core.mesh import device_count, shard_shapes
from jaxrnn._ops.step.primitive import StepCall
from jaxrnn._ops.sweep.primitive import PARAMETERS, SEQUENCES, Sweep, group_rank, template

TILE_ROWS = 8  # `kTileRows` in `lib/cuda/kernels/plan.h`
BIASES = frozenset({"b_z", "b_q"})


class _Types(NamedTuple):
    """The types of values, saved gates and derivatives in device memory.

    They must agree with `TypesOf` in `lib/cuda/kernels/numbers.h`.
    """

    value: Any
    gate: Any
    derivative: Any


FORMATS = {
    "bf16": _Types(jnp.bfloat16, jnp.float16, jnp.bfloat16),
    "f16": _Types(jnp.float16, jnp.float16, jnp.float32),
    "tf32": _Types(jnp.float32, jnp.float32, jnp.float32),
    "f32": _Types(jnp.float32, jnp.float32, jnp.float32),
}


@dataclasses.dataclass(frozen=True)
class SweepLaunch:
    """Describes one launch of a sweep's kernel.

    The kernel is compiled for the sequences that it reads and writes. Its plan and its grid depend
    on the groups (the sets of weights) and on the tiles of `TILE_ROWS` rows in each, as
    `FindKernel` in `lib/cuda/launcher.cc` shows. The steps, their order, the biases and the states
    at either end are arguments of the kernel, and so no part of the description.
    """

    cell: Cell
    kind: str
    format: str
    hidden: int
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    has_flags: bool
    groups: int
    matrices: int  # how many different `w_hh` the groups have
    tiles: int

    def __str__(self) -> str:
        inputs = " ".join([*self.inputs, "flags"] if self.has_flags else self.inputs)
        text = f"{self.cell.name} {self.kind}({inputs} -> {' '.join(self.results)}) {self.format}"
        most_rows = self.tiles * TILE_ROWS
        text += f" H={self.hidden} rows={most_rows - TILE_ROWS + 1}..{most_rows}"
        if self.groups > 1:
            text += f" groups={self.groups} matrices={self.matrices}"
        return text


@dataclasses.dataclass(frozen=True)
class StepLaunch:
    """Describes one launch of a single step's kernel.

    The kernel is compiled for its kind and type, and takes any set of buffers.
    """

    cell: Cell
    kind: str
    dtype: np.dtype
    hidden: int
    rows: int

    def __str__(self) -> str:
        return f"{self.cell.name} {self.kind} step {self.dtype} H={self.hidden} rows={self.rows}"


def sweep_launches(
    devices: int,
    sweep: Sweep,
    format: str,
    primals: Arrays,
    inputs: Arrays,
    results: tuple[str, ...],
) -> Iterator[SweepLaunch]:
    """Yields each launch that `run_sweep` may lead to, however XLA shards it over the devices."""
    rank, hidden = group_rank(primals), primals["w_hh"].shape[-2]
    groups, batch = primals["h0"].shape[:rank], primals["h0"].shape[rank:-1]
    matrices = _stored_shape(sweep, "w_hh", primals["w_hh"], primals)[:rank]
    for shard in sorted(shard_shapes(groups, devices), key=math.prod):
        if 0 not in (*shard, *batch):  # or else the handler launches nothing
            yield SweepLaunch(
                cell=sweep.cell,
                kind=sweep.kind,
                format=format,
                hidden=hidden,
                inputs=tuple(sorted(SEQUENCES.intersection(inputs))),
                results=tuple(sorted(SEQUENCES.intersection(results))),
                has_flags="flags" in primals,
                groups=math.prod(shard),
                matrices=math.prod(map(min, shard, matrices)),
                tiles=-(-math.prod(batch) // TILE_ROWS),
            )


def step_launches(step: StepCall, context: Any) -> Iterator[StepLaunch]:
    """Yields each launch that the step being lowered may lead to, however XLA shards it."""
    state = step.named(context.avals_in)[0][step.cell.previous]
    *batch, hidden = state.shape
    for rows in sorted(set(map(math.prod, shard_shapes(batch, device_count(context)))) - {0}):
        yield StepLaunch(step.cell, step.kind, state.dtype, hidden, rows)


def run_sweep(
    sweep: Sweep, format: str, primals: Arrays, inputs: Arrays, results: tuple[str, ...]
) -> Arrays:
    """Returns one launch's results, in float32. `lib/cuda/sweep_call.h` gives the signatures."""
    types, rank, is_forward = FORMATS[format], group_rank(primals), sweep.kind == "forward"
    primal_types = {"w_hh": types.value, "h": types.value, "gates": types.gate, "flags": jnp.int32}
    input_types = dict.fromkeys(("z", "q", "h"), types.value if is_forward else types.derivative)
    input_types["gates"] = types.gate
    prefix = "" if is_forward else "d"

    read: tuple[str, ...] = ("w_hh", "flags")
    if not is_forward:
        read += sweep.cell.reads or ("h",)  # a ReLU lists none, but its slope needs the sign of h

    def stored(name: str, array: jax.Array, dtype: Any) -> jax.Array:
        return jnp.broadcast_to(array.astype(dtype), _stored_shape(sweep, name, array, primals))

    operands = {
        n: stored(n, a, primal_types.get(n, a.dtype)) for n, a in pick(primals, read).items()
    }
    operands |= {
        prefix + n: stored(n, a, input_types.get(n, jnp.float32)) for n, a in inputs.items()
    }

    def result_type(name: str) -> Any:
        like, shape = primals[template(name)], sweep.shape_of(name, primals)
        if name in BIASES:  # one partial sum for each row
            like, shape = primals["h0"], (*primals["h0"].shape[:-1], shape[-1])
        return jax.typeof(jnp.zeros_like(like, input_types.get(name, jnp.float32), shape))

    arrays = custom_call(
        f"jaxrnn_cuda_{sweep.kind}_v1",
        operands,
        {prefix + name: result_type(name) for name in results},
        rank if sweep.partitioned else None,
        cell=sweep.cell.name,
        format=format,
        reverse=sweep.reverse,
    )
    return {
        name: array.sum(range(rank, array.ndim - 1)) if name in BIASES else array
        for name, array in zip(results, cast(arrays, jnp.float32), strict=True)
    }


def _stored_shape(sweep: Sweep, name: str, array: jax.Array, primals: Arrays) -> tuple[Any, ...]:
    """Returns the shape that an operand has in the custom call.

    The kernels let groups share a parameter along the first and the last group axes. Any other
    shared operand is broadcast, so that each group has a copy.
    """
    own = [axis for axis in range(group_rank(primals)) if array.shape[axis] != 1]
    between = slice(own[0], own[-1]) if own else slice(0)
    if name in PARAMETERS and array.shape[between] == primals["h0"].shape[between]:
        return array.shape
    return sweep.shape_of(name, primals)
