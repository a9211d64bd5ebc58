"""The sweep primitive, which runs one direction of one layer over all steps.

A forward sweep computes the values, a tangent sweep their JVP, and an adjoint sweep their VJP.
Every derivative of every order is made of these three. Start with `primitive.py`.
"""

from jaxrnn._ops.sweep import batching, derivatives  # noqa: F401 (they register the rules)
