"""docs/compatibility.md says what the code does."""

import re

from harness import ROOT, serve
from wire import fetch

from pyruntime.config.support import TABLE
from pyruntime.options.flags import FLAGS


def statuses(heading):
    """Each name in the first column of the section's table, with its status."""
    manual = (ROOT / "docs" / "compatibility.md").read_text()
    section = manual.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return sorted(
        (name, status)
        for names, status in re.findall(r"^\| (`.*?) \| ([\w ]+) \|", section, re.MULTILINE)
        for name in re.findall(r"`(.*?)`", names)
    )


def test_the_manual_gives_every_flags_status():
    assert statuses("Flags") == sorted(
        (f"--{name}", flag.status.value)
        for flag in FLAGS
        for name in (flag.name, flag.alias)
        if name
    )


def test_the_manual_gives_every_fields_status():
    rows = statuses("Config fields")
    for path, support in TABLE.items():
        found = [status for row, status in rows if f"{path}.".startswith(f"{row}.")]
        # Python models can be decoupled, and the table must not read as if none could.
        status = "honoured" if "python" in support.honoured_by else support.status.value
        assert found == [status], path


def test_the_manual_has_every_extension_that_the_server_lists(tmp_path):
    supported = {name for name, status in statuses("Extensions") if status == "supported"}
    with serve(tmp_path) as server:
        assert set(fetch(server.http, "/v2").json()["extensions"]) == supported - {"generate"}
