"""Writes api.md from the docstrings of every public module's `__all__`: `make docs`."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxrnn

PAGE = Path(__file__).with_name("api.md")
EXAMPLES_START = """\
import jax, jax.numpy as jnp, jaxrnn

lstm = jaxrnn.LSTM.init(jax.random.key(0), input_size=12, hidden_size=64)
x = jnp.ones((8, 20, 12), jnp.float32)
y, state = lstm(x)
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n((?:(?: .*)?\n)*)", re.M)
_COLUMNS = {"Args": "Argument", "Attributes": "Attribute"}


def public_modules() -> list[ModuleType]:
    names = [entry.name for entry in pkgutil.iter_modules(jaxrnn.__path__)]
    modules = [importlib.import_module(f"jaxrnn.{n}") for n in names if not n.startswith("_")]
    return [module for module in (jaxrnn, *modules) if hasattr(module, "__all__")]


def markdown(thing: Any) -> str:
    """Its own docstring, which is in Google's style."""
    if not thing.__doc__:
        raise ValueError(f"{thing!r} has no docstring")
    text, *sections = _SECTION.split(inspect.cleandoc(thing.__doc__) + "\n")
    parts = [text]
    for title, body, after in zip(*[iter(sections)] * 3, strict=True):
        parts += [_section(title, textwrap.dedent(body).strip()), after]
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def _section(title: str, body: str) -> str:
    if title in _COLUMNS:
        entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body))
        rows = [
            f"| `{names.replace(', ', '`, `')}` | " + meaning.replace("|", r"\|") + " |"
            for names, meaning in entries
        ]
        return "\n".join([f"| {_COLUMNS[title]} | Meaning |", "|---|---|", *rows])
    if ">>>" in body:
        return f"```pycon\n{body}\n```"
    if title == "Raises":
        body = re.sub(r"^(\w+):", r"`\1`:", body, flags=re.M)
    return f"**{title}** " + " ".join(body.split())


def _signature(name: str, function: Any) -> str:
    """Without annotations or reprs, whose text changes with the versions of other libraries."""

    def default(value: Any) -> str:
        if value is None or isinstance(value, int | float | str):
            return repr(value).replace("'", '"')
        return value.__name__ if isinstance(value, type) else "..."

    words: list[str] = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = "*" * (p.kind is p.VAR_POSITIONAL) + "**" * (p.kind is p.VAR_KEYWORD)
        if p.name not in ("self", "parent"):  # linen adds the second
            words.append(
                stars + p.name + ("" if p.default is p.empty else f"={default(p.default)}")
            )
    lines = textwrap.fill(f"{name}({', '.join(words)})", 96, subsequent_indent="    ")
    return f"```text\n{lines}\n```"


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "jaxrnn"


def _methods(cls: type, label: str) -> Iterator[str]:
    for name, member in vars(cls).items():
        is_method = inspect.isroutine(member) and name not in inspect.get_annotations(cls)
        if is_method and (name == "__call__" or not name.startswith("_")):
            method = getattr(cls, name)
            yield from (f"#### `{label}.{name}`", _signature(name, method), markdown(method))


def _entry(module: ModuleType, name: str) -> Iterator[str]:
    thing = getattr(module, name)
    yield f"### `{module.__name__}.{name}`"
    if not isinstance(thing, type):
        yield from (_signature(name, thing), markdown(thing))
    elif issubclass(thing, Exception):
        yield from (markdown(thing), f"It is a `{thing.__bases__[0].__name__}`.")
    elif thing.__bases__[0].__name__ == name:  # a drop-in, whose arguments are its library's
        yield markdown(thing)
    else:
        yield from (_signature(name, inspect.getattr_static(thing, "__init__")), markdown(thing))
        yield from _methods(thing, name)


def _module(module: ModuleType) -> Iterator[str]:
    yield from (f"## `{module.__name__}`", markdown(module))
    things = {name: getattr(module, name) for name in module.__all__}
    heirs: dict[type, list[str]] = {}
    for name, thing in things.items():
        if isinstance(thing, type) and _is_ours(thing.__bases__[0]):
            heirs.setdefault(thing.__bases__[0], []).append(name)
    for base, names in heirs.items():
        yield from (f"### Common to {', '.join(f'`{name}`' for name in names)}", markdown(base))
        yield from _methods(base, "rnn")
    for name, thing in things.items():
        if not inspect.ismodule(thing):
            yield from _entry(module, name)


def page() -> str:
    modules = public_modules()
    parts = [
        "# API reference",
        "`make docs` writes this page from the docstrings.",
        " · ".join(f"[`{m.__name__}`](#{m.__name__.replace('.', '')})" for m in modules),
        "B is the batch size, T the number of steps, I the input's width and H the number of "
        "units. The examples start from:",
        f"```python\n{EXAMPLES_START}```",
        *(part for module in modules for part in _module(module)),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
