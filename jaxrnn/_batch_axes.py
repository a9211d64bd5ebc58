"""Automatic mesh axes: XLA gathers a custom call's operands unless it is told how they split."""

import string
from typing import Any

from jax.interpreters import mlir


def sharding_attributes(context: Any, rank: int) -> dict[str, Any]:
    """Tells XLA that the first `rank` axes may be sharded alike in all buffers, and no other."""
    letters = string.ascii_lowercase[8:]  # Shardy's factors are i to z, then z_1 and so on
    sizes = list(context.avals_in[0].shape[:rank])

    def factor(n: int) -> str:
        return letters[n] if n < len(letters) else f"z_{n - len(letters) + 1}"

    def mapping(aval: Any) -> str:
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
