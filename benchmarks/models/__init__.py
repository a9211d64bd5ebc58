"""Recurrent models, each in the spelling and layout of its own users.

`MODELS[name](size)` builds one. The standard and custom cells are run at several sizes, and every
other model at the one in `OWN_SIZES`.
"""

from collections.abc import Callable, Iterable

from benchmarks.models import custom, large, linear, sampling, standard
from benchmarks.models.building import Model, Size

_BUILDERS: dict[str, Iterable[Callable[[Size], Model]]] = {
    "standard": standard.MODELS,
    "custom": custom.MODELS,
    "sampling": sampling.MODELS,
    "linear": linear.MODELS,
    "large": large.MODELS,
}
KINDS = {kind: [build.__name__ for build in builders] for kind, builders in _BUILDERS.items()}
MODELS = {build.__name__: build for builders in _BUILDERS.values() for build in builders}
OWN_SIZES = {
    build.__name__: size for build, size in (sampling.MODELS | linear.MODELS | large.MODELS).items()
}
