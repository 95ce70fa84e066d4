"""The benchmark suite writes well-formed results, and outlasts a crash of a peer."""

import importlib
import json
import os
import signal
import subprocess
import sys

import pytest
from harness import ROOT
from programs import program

PARTS = ["micro", "at-rest", "end-to-end", "scaling"]


def test_the_parts_give_tables_and_json(tmp_path):
    program("h2load")
    command = [sys.executable, ROOT / "benchmarks/run.py", "--parts", *PARTS, "--servers=pyruntime"]
    command += ["--rounds=1", "--seconds=0.02", "--factor=2", f"--output={tmp_path}"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["hardware"]["CPU"] and results["versions"]["pyruntime"]
    assert list(results["parts"]) == PARTS
    assert len(results["parts"]["end-to-end"]["End to end"]) == 10
    for tables in results["parts"].values():
        for title, rows in tables.items():
            assert rows and f"### {title}\n" in run.stdout
            for name, row in rows.items():
                assert f"\n| {name} | " in run.stdout
                assert row and all(figure.keys() == {"value", "unit"} for figure in row.values())


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("servers")


@pytest.mark.parametrize(
    ("is_peer", "crashes", "rounds"), [(True, 1, 2), (True, 9, 4), (False, 1, 1)]
)
def test_a_round_is_repeated_a_few_times_if_a_peer_crashes(
    servers, capsys, is_peer, crashes, rounds
):
    def write(root):
        root.mkdir()
        return root

    def one_round(server):
        pids.append(server.pid)
        if len(pids) <= crashes:
            os.kill(server.pid, signal.SIGKILL)
            sys.exit("some requests failed")
        return json.loads(server.get("/v2"))["name"]

    pids = []
    with servers.Entrant(servers.Contestant("It", servers.PYRUNTIME, write, is_peer=is_peer)) as it:
        if rounds > crashes:
            assert it.run(one_round)
        else:
            with pytest.raises(SystemExit, match="some requests failed"):
                it.run(one_round)
    assert len(set(pids)) == rounds
    assert capsys.readouterr().err.count("It crashed") == rounds - 1
