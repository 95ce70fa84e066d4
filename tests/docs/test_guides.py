"""The tutorial and the how-to guides work as they are printed. `readmes` has the conventions."""

import pytest
from harness import ROOT
from readmes import following

DOCS = ROOT / "docs"
PAGES = sorted([*DOCS.glob("tutorial.md"), *DOCS.glob("how-to/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_example_works_as_printed(tmp_path, page):
    assert "```console" in page.read_text("utf-8"), "a guide shows an example and its output"
    with following(page, tmp_path) as reader:
        assert any(reader.printed.values())
