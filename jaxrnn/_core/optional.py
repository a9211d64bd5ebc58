"""Helpers for the optional libraries, such as Flax, that only some modules need."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import inside the block into an error that says how to install the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing. It comes with the extra jaxrnn[{extra}]: "
            f"run `pip install '.[{extra}]'` in jaxrnn's checkout",
            name=error.name,
        ) from error


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the named module: now if it is loaded, or else once someone imports it.

    This lets us register a class with a library that we never import ourselves.
    """
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _WatchingFinder(name, action))


@dataclasses.dataclass(eq=False)
class _WatchingFinder:
    """Finds one module as Python would have, and gives it a `_ReportingLoader`."""

    name: str
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = _ReportingLoader(spec.loader, self.action)
                return spec
        return None


@dataclasses.dataclass(eq=False)
class _ReportingLoader:
    """Loads a module with its real loader, and then calls `action` with it."""

    loader: Any
    action: Callable[[ModuleType], None]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        # Tracebacks and `inspect` read the module's source through its loader.
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.action(module)
