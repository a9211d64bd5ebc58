from conformance.numerics import Numerics
from conformance.programs import Programs
from conformance.sharding import Sharding
from conformance.transforms import Transforms
from conformance.values import Values


class Suite(Values, Numerics, Transforms, Programs, Sharding):
    """All that a network must do. `backend.Backend` lists what a subclass declares."""
