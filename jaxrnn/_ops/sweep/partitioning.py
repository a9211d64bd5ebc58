"""Keeps a sharded batch sharded through a sweep's custom call.

XLA gathers the operands of a call that it does not know, unless the sharded axes come first in
every operand. A sweep's group axes, whose entries each have their own weights, do come first. So
the batch is cut into as many groups as there are devices, each with its own view of the weights.
That costs nothing if the batch is sharded that way.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn._core.arrays import Arrays
from jaxrnn._core.mesh import device_count
from jaxrnn._ops.primitive import NamedFunction
from jaxrnn._ops.sweep.primitive import PARAMETERS, SEQUENCES, Sweep, group_rank, stem


def in_groups(context: Any, sweep: Sweep) -> NamedFunction | None:
    """Returns a function that runs the sweep with its batch cut into groups.

    Returns None if there is only one device, or if the batch has been cut already.
    """
    if sweep.partitioned or (devices := device_count(context)) == 1:
        return None
    return functools.partial(_batch_as_groups, sweep, devices)


def _batch_as_groups(sweep: Sweep, devices: int, primals: Arrays, linear: Arrays) -> Arrays:
    """Runs the sweep on `[*G, *K, T, *(B/K), ...]` in place of `[*G, T, *B, ...]`.

    K is the number of parts of each batch axis. The parameters' cotangents are summed over them.
    """
    rank = group_rank(primals)
    batch = primals["h0"].shape[rank:-1]
    parts = tuple(math.gcd(size, devices) for size in batch)
    cut = [n for size, k in zip(batch, parts, strict=True) for n in (k, size // k)]
    group_axes = tuple(range(rank, rank + len(batch)))

    def first_batch_axis(name: str) -> int:
        return rank + (stem(name) in SEQUENCES)

    def part_axes(name: str) -> list[int]:
        return [first_batch_axis(name) + 2 * n for n in range(len(batch))]

    def split(name: str, array: jax.Array) -> jax.Array:
        if stem(name) in PARAMETERS:
            shape = array.shape[:rank] + parts + array.shape[rank:]
            return jnp.broadcast_to(jnp.expand_dims(array, group_axes), shape)
        first = first_batch_axis(name)
        array = array.reshape(*array.shape[:first], *cut, *array.shape[first + len(batch) :])
        return jnp.moveaxis(array, part_axes(name), group_axes)

    def join(name: str, array: jax.Array) -> jax.Array:
        if stem(name) in PARAMETERS:
            return array.sum(group_axes)
        array = jnp.moveaxis(array, group_axes, part_axes(name))
        return array.reshape(*array.shape[: first_batch_axis(name)], *batch, array.shape[-1])

    whole = [sweep.spread(arrays, primals) for arrays in (primals, linear)]
    primals, linear = ({k: split(k, v) for k, v in arrays.items()} for arrays in whole)
    cut_sweep = dataclasses.replace(sweep, partitioned=True, batch_major=0)
    results = cut_sweep.bind(primals, linear, sweep.results)
    return {name: join(name, array) for name, array in results.items()}
