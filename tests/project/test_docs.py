"""The manual's examples and the docstrings' run, and the API reference is current."""

import doctest
import re
from pathlib import Path

import pytest

from docs import make_api

ROOT = Path(__file__).parents[2]
NEEDS_A_GPU = re.compile(r'implementation="(cuda|cudnn|miopen)"')


def examples(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [block for block in blocks if not NEEDS_A_GPU.search(block)]


PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := examples(page, "python"))
}


@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    names = {}
    exec("\n".join(PAGES[page]), names)
    assert abs(names["y"]).max() > 0


@pytest.mark.usefixtures("lenient_promotion")
def test_the_docstrings_examples_run():
    start, runner = {}, doctest.DocTestRunner(verbose=False)
    exec(make_api.EXAMPLES_START, start)
    for block in examples(make_api.PAGE, "pycon"):
        runner.run(doctest.DocTestParser().get_doctest(block, start, "api.md", None, None))
    assert runner.tries > 0 == runner.failures


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run `make docs`"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
