"""The manual's examples and the docstrings' run, and it names what exists."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import jaxrnn

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text("utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
# The pages for contributors show fragments of the package's own code.
FRAGMENTS = ("docs/adding.md", "docs/architecture.md")


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))


def public_modules():
    names = [entry.name for entry in pkgutil.iter_modules(jaxrnn.__path__)]
    modules = [importlib.import_module(f"jaxrnn.{n}") for n in names if not n.startswith("_")]
    return [module for module in (jaxrnn, *modules) if hasattr(module, "__all__")]


def public_objects():
    """Each name in an `__all__`, and the methods that we wrote for each class."""
    for module in public_modules():
        for name in module.__all__:
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", thing
            for own, method in inspect.getmembers(thing, inspect.isroutine):
                is_public = own == "__call__" or not own.startswith("_")
                is_ours = (getattr(method, "__module__", None) or "").startswith("jaxrnn")
                if inspect.isclass(thing) and is_public and is_ours:
                    yield f"{module.__name__}.{name}.{own}", method


@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p not in FRAGMENTS])
def test_the_examples_run(page):
    exec(compile(examples(page), page, "exec"), {"__name__": __name__})


@pytest.mark.usefixtures("lenient_promotion")
def test_the_docstrings_examples_run():
    start, runner = {}, doctest.DocTestRunner(verbose=False)
    exec(examples("docs/api.md"), start)
    for name, thing in public_objects():
        runner.run(doctest.DocTestParser().get_doctest(thing.__doc__ or "", start, name, None, 0))
    assert runner.tries > 0 == runner.failures


def test_every_public_name_is_in_the_reference():
    """`automodule` lists a module's `__all__`, but drops in silence what has no docstring."""
    listed = re.findall(r"^\.\. automodule:: (\S+)\n```", PAGES["docs/api.md"], re.MULTILINE)
    assert sorted(listed) == sorted(module.__name__ for module in public_modules())
    assert [name for name, thing in public_objects() if not thing.__doc__] == []


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
            assert ((ROOT / page).parent / target).exists(), f"{page} links to {target}"


def test_the_paths_and_make_targets_exist():
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    folders = "jaxrnn|lib|tests|benchmarks|docs|\\.ci"
    for page, text in PAGES.items():
        for path in re.findall(rf"(?<![\w./-])(?:{folders})/[\w./]*\w", text):
            assert (ROOT / path).exists(), f"{page} names {path}"
        for target in re.findall(r"(?:^|`)make (\w+)", text, re.MULTILINE):
            assert target in targets, f"{page} names `make {target}`"
