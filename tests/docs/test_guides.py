"""The tutorial and the how-to guides work as they are printed."""

import contextlib
import re

import pytest
from harness import ROOT
from readmes import Command, Reader, assert_reads_as

DOCS = ROOT / "docs"
PAGES = sorted([*DOCS.glob("tutorial.md"), *DOCS.glob("how-to/*.md")])


def commands_in(kind, block):
    lines = block.replace("\\\n", " ")
    for piece in lines.splitlines() if kind == "sh" else re.split(r"^\$ ", lines, flags=re.M):
        text, _, shown = piece.partition("\n")
        if text := re.sub(r"(^|\s+)# .*", "", text):
            yield Command(text, shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_example_works_as_printed(tmp_path, page):
    text = page.read_text("utf-8")
    if "```console" not in text or page.stem in ("check", "generate", "verify"):
        pytest.skip("the page has no example yet")
    with contextlib.ExitStack() as servers:
        reader = Reader(tmp_path, servers, None, ())
        blocks = re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', text, re.M | re.S)
        for kind, title, block in blocks:
            if title:
                file = reader._folder / title
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(reader._readdressed(block) if reader.server else block)
            elif kind in ("sh", "console"):
                for command in commands_in(kind, block):
                    plain = command.text.startswith(("mkdir ", "cp ", "cat ", "grep "))
                    printed = (reader._call if plain else reader.run)(command.text)
                    if command.shown:
                        assert_reads_as(printed, command.shown)
