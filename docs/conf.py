"""Sphinx's settings: `make docs`."""

import inspect
import sys
from pathlib import Path
from typing import Any

from sphinx.util.inspect import stringify_signature

sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxrnn

project, release = "jaxrnn", jaxrnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "jaxrnn"
html_show_copyright = False
html_static_path, html_css_files = ["_static"], ["style.css"]

myst_heading_anchors = 3
default_role = "literal"  # docstrings quote code as Markdown does
toc_object_entries_show_parents = "hide"

autodoc_default_options = {
    "members": True,
    "special-members": "__call__",
    # Those from our own base classes, but none from these.
    "inherited-members": "BaseException, Module, Pytree, RNN, Bidirectional",
    "exclude-members": "bias_init, param_dtype, recurrent_kernel_init",  # linen's defaults
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
# A dataclass's attributes are its constructor's parameters.
napoleon_custom_sections = [("Attributes", "params_style")]


def add_shared_sections(
    app: Any, what: str, name: str, thing: Any, options: Any, lines: list[str]
) -> None:
    """The networks, and each library's layers, have their parameters in a private base class."""
    if what == "class" and thing.__base__.__module__.startswith("jaxrnn"):
        _, *sections = inspect.cleandoc(thing.__base__.__doc__).splitlines()
        lines += [*sections, ""]


def show_constructor(app: Any, what: str, name: str, thing: Any, *_: Any) -> Any:
    """autodoc would show the signature of NNX's metaclass."""
    if what != "class" or not name.startswith("jaxrnn.nnx."):
        return None
    constructor = inspect.signature(inspect.getattr_static(thing, "__init__"))
    signature = inspect.Signature(list(constructor.parameters.values())[1:])
    return stringify_signature(signature, show_annotation=False), None


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", add_shared_sections, priority=0)  # before napoleon
    app.connect("autodoc-process-signature", show_constructor)
