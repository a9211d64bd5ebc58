"""The argument checks, errors and warnings that the conversions share."""

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxrnn._core.weights import Layers, Sizes
from jaxrnn._network.networks import Network, checked_layers


def class_name(value: Any) -> str:
    """Returns the name of a value's class with its module, since every library has an LSTM."""
    kind = type(value)
    module = "jaxrnn" if isinstance(value, Network) else kind.__module__
    return kind.__name__ if module == "builtins" else f"{module}.{kind.__name__}"


def layers_of(name: str, network: Any) -> tuple[Layers, Sizes]:
    """Returns the checked layers and sizes of the argument `name`, which must be a network."""
    if isinstance(network, Network):
        return checked_layers(network)
    is_layer = any(kind.__module__.startswith("jaxrnn.") for kind in type(network).__mro__)
    advice = "; interop.from_parameters makes one from a layer's parameters" if is_layer else ""
    raise TypeError(
        f"{name} must be a network (jaxrnn.LSTM, GRU or SimpleRNN), got {class_name(network)}"
        + advice
    )


def check_ignore(ignore: Any, known: Iterable[str]) -> set[str]:
    """Returns the names in `ignore`, which must all be `known`.

    Each names something that a network does not carry, and that the caller will see to.
    """
    if not isinstance(ignore, Iterable) or isinstance(ignore, Mapping):
        raise TypeError(f"ignore must be a list of names, got {ignore!r}")
    names, choices = [ignore] if isinstance(ignore, str) else list(ignore), sorted(known)
    if unknown := [name for name in names if name not in choices]:
        raise ValueError(f"ignore must hold only names from {choices}, got {unknown}")
    return set(names)


@contextlib.contextmanager
def refusing(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of these kinds into a `ValueError` that begins with `what`."""
    try:
        yield
    except kinds as error:
        raise ValueError(f"{what}: {error}") from error


def warn(message: str) -> None:
    """Warns at the line that called the importer.

    This is only for an import whose inference is right all the same. Any other must be refused.
    """
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
