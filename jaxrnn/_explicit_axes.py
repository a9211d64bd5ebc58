"""Meshes with explicit axes: a call states its results' sharding, and leaves the rest to XLA."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxrnn._arguments import Call, state_widths
from jaxrnn._problem import State

Results = tuple[jax.Array, State]


def with_automatic_axes(run: Callable[[Call, Any], Results], call: Call) -> Results:
    """`y` is sharded like `x` but for its last axis, and the state like the batch.

    `run` also gets the mesh axes of the batch, or None where the types do not tell.
    """
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(call)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return run(call, None)
    steps = tuple(jax.typeof(call.x).sharding.spec)[:-1]
    batch = () if call.x.ndim == 2 else steps[1:] if call.time_major else steps[:1]
    y = NamedSharding(mesh, PartitionSpec(*steps))
    part = NamedSharding(mesh, PartitionSpec(None, *batch))
    state = (part,) * len(state_widths(call.formula, call.sizes))
    batch_axes = tuple(jax.tree.leaves(batch))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda call: run(call, batch_axes), axes=mesh.explicit_axes, out_sharding=(y, state)
        )(call)
