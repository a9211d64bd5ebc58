"""What `shard_map` asks of an operation that JAX does not know."""

from typing import TypeVar

import jax
from jax import lax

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
