"""The primitives and their rules. Each leaves its lowering to a back end."""
