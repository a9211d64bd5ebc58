"""The three sweeps over time (forward, tangent, adjoint) that carry every derivative."""

from jaxrnn._ops.sweep import batching, derivatives  # noqa: F401 (they register the rules)
