import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    and page.name != "cudnn.md"  # which needs a card
}


@pytest.mark.usefixtures("lenient_promotion")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    names = {}
    exec("\n".join(PAGES[page]), names)
    assert abs(names["y"]).max() > 0
