"""The pages for contributors name only files that exist."""

import re

import pytest
from harness import ROOT


@pytest.mark.parametrize("page", ["docs/design/architecture.md", "CONTRIBUTING.md"])
def test_every_path_exists(page):
    paths = re.findall(r"`((?:csrc|pyruntime|tests|ci)/[\w./-]*)`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
