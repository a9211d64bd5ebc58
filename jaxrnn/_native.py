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
            if _platform == "cpu" or _name.startswith("jaxrnn_cuda_"):
                jax.ffi.register_ffi_target_as_batch_partitionable(_name)


def fault() -> str | None:
    """Why no native code can run, if so."""
    if module is None:
        return f"the extension module did not load ({_import_error}); run `pip install .`"
    return None


def cpu_fault() -> str | None:
    """Why the CPU kernels cannot run, if so."""
    return fault() or module.cpu_unavailable() or None


def cards(platform: str = "cuda") -> list[Any]:
    """Asking also makes JAX load its own copies of the vendor's libraries, which ours must be."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def cuda_fault() -> str | None:
    """Why the CUDA kernels cannot run, if so. With no card, nothing stops lowering for one."""
    return (fault() or module.cuda_unavailable() or None) if cards() else None


def cuda_obstacle(cell: str, format: str, hidden: int) -> str | None:
    """Why some card cannot hold a cell's sweeps, if so. Needs there to be no `cuda_fault`."""
    reasons = (module.cuda_unsupported(c.local_hardware_id, cell, format, hidden) for c in cards())
    return next(filter(None, reasons), None)


def cudnn_fault() -> str | None:
    """Why cuDNN cannot run, if so. Loads it."""
    return fault() or module.cudnn_unavailable() or None


def miopen_fault() -> str | None:
    """Why MIOpen cannot run, if so. Loads it."""
    return fault() or module.miopen_unavailable() or None
