"""The networks as pytrees, and a call from its checked arguments to its results."""
