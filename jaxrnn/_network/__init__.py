"""The networks as pytrees, and the code that takes a call from its arguments to its results."""
