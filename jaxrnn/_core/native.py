"""Loads the extension module and registers its custom-call handlers with XLA."""

import importlib
from typing import Any

import jax

# The module lies beside the package, not in it, so that a source checkout in the working
# directory, which shadows the installed package, still finds it.
module: Any = None
missing: str | None = None  # why no native code can run, if so
TARGETS: list[str] = []
try:
    module = importlib.import_module("_jaxrnn")
except ImportError as error:
    missing = f"the extension module did not load ({error}); run `pip install .`"
else:
    for _platform, _targets in module.registrations().items():
        for _name, _handler in _targets.items():
            jax.ffi.register_ffi_target(_name, _handler, platform=_platform)
            TARGETS.append(_name)


def keep_batch_sharded(prefixes: tuple[str, ...]) -> None:
    """Tells XLA that the targets with these prefixes may carry `mesh.sharding_attributes`."""
    for name in TARGETS:
        if name.startswith(prefixes):
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
