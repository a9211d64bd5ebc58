"""Loads the extension module and registers its custom-call handlers with XLA."""

import importlib
from typing import Any

import jax

# The module lies beside the package, not in it, so that a source checkout in the working
# directory, which shadows the installed package, still finds it.
module: Any
TARGETS: list[str] = []
try:
    module = importlib.import_module("_jaxrnn")
except ImportError as error:
    module, _import_error = None, error
else:
    for _platform, _targets in module.registrations().items():
        for _name, _handler in _targets.items():
            jax.ffi.register_ffi_target(_name, _handler, platform=_platform)
            TARGETS.append(_name)
    for _name in module.registrations()["cpu"]:
        jax.ffi.register_ffi_target_as_batch_partitionable(_name)


def fault() -> str | None:
    """Why no native code can run, if so."""
    if module is None:
        return f"the extension module did not load ({_import_error}); run `pip install .`"
    return None


def cpu_fault() -> str | None:
    """Why the CPU kernels cannot run, if so."""
    return fault() or module.cpu_fault() or None


def cudnn_fault() -> str | None:
    """Why cuDNN cannot run, if so. Loads it."""
    return fault() or module.cudnn_fault() or None


def miopen_fault() -> str | None:
    """Why MIOpen cannot run, if so. Loads it."""
    return fault() or module.miopen_fault() or None
