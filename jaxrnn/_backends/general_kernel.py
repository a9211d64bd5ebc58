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
from jaxrnn._ops.loop import costs, graph
from jaxrnn._ops.loop.body import Part
from jaxrnn._ops.loop.buffers import Buffer
from jaxrnn._ops.loop.translation import Translation

TARGET = "jaxrnn_loop_v2"

native.keep_batch_sharded((TARGET,))


def run(translation: Translation, devices: int, part: Part, operands: list[Any]) -> list[Any]:
    """Runs a part on the kernel, and returns its results. XLA may spread it over `devices`."""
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
    """Puts the operands in the kernel's layout, emits the custom call, and unpacks its results."""
    axes, floats = translation.axes, translation.dtype
    groups = [axes.sizes[axis] for axis in axes.groups]
    rows, shared = math.prod(axes.sizes[axis] for axis in axes.rows), (1,) * len(groups)
    numbers = jnp.asarray(np.array(translation.code.numbers, floats).reshape(*shared, 1, 1, -1))
    step_time = costs.in_kernel(translation) / graph.nominal(steps)
    multiply_adds = math.ceil(step_time / costs.KERNEL_PRICES["multiply-add"]) * steps
    operands = [report_work(numbers, multiply_adds)]
    for buffer, array in zip(translation.operands, arrays, strict=True):
        operands.append(buffer.packed(axes, jnp.asarray(array).astype(buffer.dtype(floats))))
    if not translation.has_time:
        operands.append(jnp.zeros((*shared, steps, 1, 0), floats))

    def result_type(buffer: Buffer) -> Any:
        leading = steps if buffer.has_time else 1, rows if buffer.has_rows else 1
        return jax.typeof(jnp.zeros((*groups, *leading, buffer.width), buffer.dtype(floats)))

    call = functools.partial(positional_call, TARGET, program=translation.program.words())
    types = list(map(result_type, translation.results))
    if devices > 1:
        results = _in_groups(call, math.gcd(rows, devices), operands, types)
    else:
        results = call(operands, types, None)
    return [b.unpacked(axes, array) for b, array in zip(translation.results, results, strict=True)]


def _in_groups(call: Any, parts: int, operands: list[Any], types: list[Any]) -> list[Any]:
    """Makes a group of each device's rows, since XLA shards only axes that lead in all buffers."""
    shapes = [each.shape for each in types]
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
        return array.sum(-4, array.dtype) if is_total else array.swapaxes(-4, -3).reshape(shape)

    types = [jax.typeof(jnp.zeros(cut(each.shape), each.dtype)) for each in types]
    return list(map(join, call(list(map(split, operands)), types, len(groups) + 1), shapes))
