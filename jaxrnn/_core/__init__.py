"""The definitions that the whole package shares: weights, cells, checks and back ends."""
