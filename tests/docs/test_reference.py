"""The reference's hand-written lists agree with the server. The rest is generated from the code."""

import re

from harness import ROOT, serve
from wire import fetch


def test_the_manual_has_every_extension_that_the_server_lists(tmp_path):
    page = (ROOT / "docs/reference/compatibility.md").read_text("utf-8")
    first_column = "".join(re.findall(r"^\| `.*? \|", page, re.M))
    documented = set(re.findall(r"`(.*?)`", first_column)) - {"generate", "cuda_shared_memory"}
    with serve(tmp_path) as server:
        assert set(fetch(server.http, "/v2").json()["extensions"]) == documented
