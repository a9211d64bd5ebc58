"""Libraries that only some modules need."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: turns a missing library into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing. It comes with the extra jaxrnn[{extra}]: "
            f"run `pip install '.[{extra}]'` in jaxrnn's checkout",
            name=error.name,
        ) from error
