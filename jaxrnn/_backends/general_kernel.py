"""Calls the general CPU kernel, in `lib/cpu/loop`, on the core of a loop."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._backends.custom_call import positional_call
from jaxrnn._core import native
from jaxrnn._core.arrays import widened_type
from jaxrnn._core.dispatch import report_work
from jaxrnn._core.mesh import explicit_mesh, run_on_auto_axes
from jaxrnn._ops.loop import graph
from jaxrnn._ops.loop.body import Part
from jaxrnn._ops.loop.planning import kernel_time
from jaxrnn._ops.loop.translation import Buffer, Translation

TARGET = "jaxrnn_loop_v1"

native.keep_batch_sharded((TARGET,))


def run(translation: Translation, devices: int, part: Part, operands: list[Any]) -> list[Any]:
    """XLA may spread the rows and groups over `devices`."""
    loop = part.loop
    known = dict(zip(loop.arguments, operands, strict=True))
    arrays = graph.evaluate(loop.ops, known, [buffer.value for buffer in translation.operands])
    types = [loop.stacked(b.value) if b.has_time else b.value.aval for b in translation.results]
    dtypes = [v.dtype for v in loop.results] + [widened_type(v.dtype) for v in part.terms]

    def call(*arrays: Any) -> list[Any]:
        results = _call(translation, devices, loop.length, *arrays)
        return [array.astype(dtype) for array, dtype in zip(results, dtypes, strict=True)]

    if (mesh := explicit_mesh(types)) is not None:
        return run_on_auto_axes(mesh, [t.sharding.spec for t in types], call, *arrays)
    varying = (tuple(sorted(t.manual_axis_type.varying)) for t in types)
    pairs = zip(call(*arrays), varying, strict=True)
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in pairs]


def _call(translation: Translation, devices: int, steps: Any, *arrays: Any) -> list[Any]:
    groups, rows = tuple(translation.groups.values()), math.prod(translation.rows.values())
    shared = (1,) * len(groups)
    numbers = jnp.asarray(
        np.array(translation.code.numbers, translation.dtype).reshape(*shared, 1, 1, -1)
    )
    operands = [report_work(numbers, kernel_time(translation) * steps)]
    operands += map(functools.partial(_packed, translation), translation.operands, arrays)
    if not translation.has_time:
        operands.append(jnp.zeros((*shared, steps, 1, 0), translation.dtype))
    shapes = [
        (*groups, steps if b.has_time else 1, rows if b.has_rows else 1, math.prod(_features(b)))
        for b in translation.results
    ]
    call = functools.partial(positional_call, TARGET, program=translation.program.words())
    types = [jax.typeof(jnp.zeros(shape, translation.dtype)) for shape in shapes]
    results = (
        _in_groups(call, math.gcd(rows, devices), operands, shapes)
        if devices > 1
        else call(operands, types, None)
    )
    return list(map(functools.partial(_unpacked, translation), translation.results, results))


def _in_groups(call: Any, parts: int, operands: list[Any], shapes: list[Any]) -> list[Any]:
    """Makes a group of each device's rows, since XLA shards only axes that lead in all buffers."""
    groups = shapes[0][:-3]

    def cut(shape: Any) -> tuple[Any, ...]:
        *_, steps, rows, width = shape
        return *groups, parts, steps, max(rows // parts, 1), width

    def split(array: jax.Array) -> jax.Array:
        *own, steps, rows, width = array.shape
        halves = (1, 1) if rows == 1 else (parts, rows // parts)
        return jnp.broadcast_to(
            array.reshape(*own, steps, *halves, width).swapaxes(-4, -3), cut(array.shape)
        )

    def join(array: jax.Array, shape: Any) -> jax.Array:
        is_total = shape[-2] == 1
        return array.sum(-4) if is_total else array.swapaxes(-4, -3).reshape(shape)

    types = [jax.typeof(jnp.zeros(cut(shape), operands[0].dtype)) for shape in shapes]
    return list(map(join, call(list(map(split, operands)), types, len(groups) + 1), shapes))


def _features(buffer: Buffer) -> list[int]:
    return [buffer.shape[axis] for axis in buffer.features]


def _order(translation: Translation, buffer: Buffer) -> list[int]:
    """Where each axis of the kernel's layout lies in the array, which has time first."""
    groups, rows = (
        [1 + buffer.labels.index(axis) for axis in kind if axis in buffer.labels]
        for kind in (translation.groups, translation.rows)
    )
    return [*groups, 0, *rows, *(1 + axis for axis in buffer.features)]


def _packed(translation: Translation, buffer: Buffer, array: Any) -> jax.Array:
    array = jnp.asarray(array).astype(translation.dtype)
    array = array if buffer.has_time else array[None]
    groups, rows = (
        [size if axis in buffer.labels else 1 for axis, size in kind.items()]
        for kind in (translation.groups, translation.rows)
    )
    all_rows = (
        rows if translation.rows.keys().isdisjoint(buffer.labels) else translation.rows.values()
    )
    leading, width = (*groups, array.shape[0]), math.prod(_features(buffer))
    array = array.transpose(_order(translation, buffer)).reshape(*leading, *rows, width)
    return jnp.broadcast_to(array, (*leading, *all_rows, width)).reshape(
        *leading, math.prod(all_rows), width
    )


def _unpacked(translation: Translation, buffer: Buffer, array: jax.Array) -> jax.Array:
    """Along an axis of the batch that the value lacks, the kernel has repeated it."""
    steps, groups, rows = array.shape[-3], translation.groups, translation.rows
    row_sizes = [size if buffer.has_rows else 1 for size in rows.values()]
    array = array.reshape(*groups.values(), steps, *row_sizes, *_features(buffer))
    kept = (
        [slice(None) if axis in buffer.labels else 0 for axis in kind] for kind in (groups, rows)
    )
    array = array[(*next(kept), slice(None), *next(kept))]
    array = array.transpose(np.argsort(_order(translation, buffer)))
    array = array.sum([1 + axis for axis in buffer.summed]) if buffer.summed else array
    shape = (steps, *buffer.value.shape) if buffer.has_time else buffer.value.shape
    return array.reshape(shape)
