"""The manual's examples and the docstrings' run, and it names what exists."""

import doctest
import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrnn

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text("utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# The pages for contributors show fragments of the package's own code.
FRAGMENTS = ("docs/adding.md", "docs/architecture.md")


def code_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def examples(page):
    return code_in(PAGES[page])


def recipe(title):
    """Runs one recipe after the start that they share, and returns its variables."""
    start, *sections = PAGES["docs/recipes.md"].split("\n## ")
    (section,) = (text for text in sections if text.startswith(title + "\n"))
    exec(code_in(start + section), variables := {})
    return types.SimpleNamespace(**variables)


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
def test_the_mingru_recipe_learns_to_repeat_unseen_input():
    own = recipe("Training a minGRU")
    x = np.random.default_rng(0).standard_normal((16, 20, 12), "float32")
    y = np.asarray(own.mingru(own.params, x))
    assert np.corrcoef(y[:, 1:].ravel(), x[:, :-1, 0].ravel())[0, 1] > 0.8


@pytest.mark.usefixtures("lenient_promotion")
def test_the_decoder_recipe_samples_on_the_general_kernel():
    own = recipe("Sampling from a decoder")
    assert own.tokens.shape == (8, 30) and len(np.unique(own.tokens)) > 25
    entries = jaxrnn.explain(jaxrnn.fuse(own.generate), own.decoder, own.prompt, own.key)
    assert [entry.implementation for entry in entries] == ["loop"]


@pytest.mark.usefixtures("lenient_promotion")
def test_the_mamba_recipes_second_form_holds_no_state_for_every_step():
    own = recipe("Mamba's selective scan")
    all_states = 4 * own.steps * own.channels * own.states

    def temporary_bytes(function):
        compiled = jax.jit(jaxrnn.fuse(function)).lower(*own.arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(own.discretised_before) > all_states
    assert temporary_bytes(own.discretised_inside) < all_states / 4
    training = jax.grad(lambda *a: (own.discretised_inside(*a) ** 2).sum(), range(5))
    assert temporary_bytes(training) < all_states
    (entry,) = jaxrnn.explain(jaxrnn.fuse(own.discretised_inside), *own.arguments)
    assert entry.implementation == "loop"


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
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    folders = "jaxrnn|lib|tests|benchmarks|docs|\\.ci"
    for page, text in PAGES.items():
        for path in re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*\w", text):
            assert (ROOT / path).exists(), f"{page} names {path}"
        for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE):
            assert target in targets, f"{page} names `make {target}`"
