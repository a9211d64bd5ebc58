"""Keeps our primitives right, and their batch sharded, on a mesh of devices.

JAX has three kinds of mesh axis, and each needs its own care:

- Inside `shard_map` an axis is manual, and all operands must vary over the same axes.
- An explicit axis shows in an array's type, so an operation must state its results' sharding.
- An automatic axis is left to XLA, which gathers a custom call's operands unless it has a rule.
"""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core.primitives import convert_element_type_p
from jax.interpreters import mlir

Tree = TypeVar("Tree")


def vary_alike(tree: Tree) -> Tree:
    """Marks every leaf as varying over the mesh axes that any of them varies over.

    The transpose of this cast is the sum over devices that a weight gradient needs.
    """

    def varying(leaf: jax.Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def placed_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Gives the operands the same mesh axes, whether those are explicit or manual."""
    return vary_alike(_sharded_alike(operands))


def _sharded_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the operands with each axis sharded in all, if an explicit axis shards it in any."""
    shardings = [jax.typeof(operand).sharding for operand in operands]
    mesh = next((s.mesh for s in shardings if s.mesh.explicit_axes), None)
    if mesh is None:
        return list(operands)
    names_by_axis = zip(*(sharding.spec for sharding in shardings), strict=True)
    spec = jax.P(*(next((name for name in names if name), None) for names in names_by_axis))
    common = jax.NamedSharding(mesh, spec)
    alike = all(sharding == common for sharding in shardings)
    return list(operands) if alike else _resharded(list(operands), common)


# Where no mesh is set, `jit` finds the devices from those operands that are on them.
_resharded = jax.jit(jax.sharding.reshard, static_argnums=1)


def explicit_mesh(types: Iterable[Any]) -> Any:
    """Returns the current mesh or that of one of `types`, if it has explicit axes, or else None."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def run_on_auto_axes(mesh: Any, specs: Any, function: Callable[..., Tree], *operands: Any) -> Tree:
    """Returns `function(*operands)`, run with the mesh's explicit axes made automatic.

    `specs` states how the results are sharded. XLA decides for the values in between.
    """
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
        return run(*operands)


def device_count(context: Any) -> int:
    """Returns over how many devices XLA may still spread the operation that is being lowered."""
    if any(jax.export.is_symbolic_dim(n) for aval in context.avals_in for n in aval.shape):
        return 1
    mesh = context.avals_in[0].sharding.mesh
    if mesh.manual_axes:
        return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return getattr(context.module_context.axis_context, "num_devices", 1)


def shard_shapes(shape: Sequence[int], devices: int) -> set[tuple[int, ...]]:
    """Returns every shape that one device may be left with, if XLA may split any of these axes."""
    if not shape:
        return {()}
    return {
        (-(-shape[0] // parts), *rest)
        for parts in range(1, devices + 1)
        if devices % parts == 0
        for rest in shard_shapes(shape[1:], devices // parts)
    }


def sharding_attributes(context: Any, rank: int) -> dict[str, Any]:
    """Returns the attributes that let XLA shard a custom call along its first `rank` axes.

    Those axes must be sharded alike in all buffers, and every other axis stays whole. Without these
    attributes XLA gathers the operands. The rule is written twice, once for each of XLA's
    partitioners: Shardy and GSPMD.
    """
    letters = string.ascii_lowercase[8:]  # Shardy's factors are i to z, then z_1 and so on
    sizes = list(context.avals_in[0].shape[:rank])

    def factor(n: int) -> str:
        return letters[n] if n < len(letters) else f"z_{n - len(letters) + 1}"

    def mapping(aval: Any) -> str:
        """Returns one buffer's factors. It adds the sizes of its unshared axes to `sizes`."""
        own = range(len(sizes), len(sizes) + aval.ndim - rank)
        sizes.extend(aval.shape[rank:])
        return f"[{', '.join(map(factor, [*range(rank), *own]))}]"

    operands, results = (", ".join(map(mapping, a)) for a in (context.avals_in, context.avals_out))
    all_sizes = ", ".join(f"{factor(n)}={size}" for n, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(rank, len(sizes))))
    rule = f"({operands})->({results}) {{{all_sizes}}} need_replication={{{whole}}}, custom"
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>"),
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(rank)}),
    }


def as_type(array: jax.Array, aval: Any) -> jax.Array:
    """Returns the array with the dtype, weak type and mesh axes of `aval`."""
    own = jax.typeof(array)
    if (own.dtype, own.weak_type) != (aval.dtype, aval.weak_type):
        params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
        array = convert_element_type_p.bind(array, **params)
    if aval.sharding.mesh.explicit_axes and own.sharding != aval.sharding:
        array = jax.sharding.reshard(array, aval.sharding)
    missing = aval.manual_axis_type.varying - own.manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array
