"""The benchmark of real pipelines measures pyruntime, catches wrong answers, and judges fairly."""

import importlib
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import ROOT


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    names = "compare publish servers real.cache real.contenders real.results real.suite"
    bench = SimpleNamespace(
        **{name.removeprefix("real."): importlib.import_module(name) for name in names.split()}
    )
    monkeypatch.setattr(bench.cache, "FOLDER", tmp_path / "cache")
    return bench


def test_pyruntime_is_measured_after_a_rival_that_is_wrong_and_one_that_does_not_start(
    bench, tmp_path
):
    contestant = bench.servers.Contestant("pyruntime", bench.servers.PYRUNTIME, None)
    (ours,) = bench.contenders.chosen(["pyruntime"], [contestant], None)

    def launch_with_an_error(deployment):
        launch = ours.launch(deployment)
        (blend,) = Path(deployment.folder).glob("models/tabular_blend/1/model.py")
        blend.write_text(blend.read_text().replace("(*inputs))", "(inputs[0] * 0.99, inputs[1]))"))
        return launch

    def run(contenders, pipelines, modes):
        selection = bench.suite.Selection(contenders, pipelines, modes, path, update=True)
        plan = bench.compare.Plan([], [], tmp_path, None, rounds=1, seconds=0.01, factor=1)
        return {table.title: table.rows for table in bench.suite.run(selection, plan)}

    path = tmp_path / "real.json"
    wrong = replace(ours, name="Wrong", launch=launch_with_an_error)
    absent = replace(ours, name="Absent", launch=lambda deployment: (["false"], {}))
    run([wrong, absent], ["tabular"], ["latency"])
    tables = run([ours], ["tabular", "mixed"], bench.suite.MODES)

    cells = {(one["server"], one["mode"]): one for one in json.loads(path.read_text())}
    assert "wrong answer: SCORE" in cells["Wrong", "latency"]["error"]
    assert "did not become ready" in cells["Absent", "latency"]["error"]
    assert not cells["pyruntime", "poisson"]["error"]
    for mode in "latency", "saturated", "mixed":
        assert cells["pyruntime", mode]["value"] > 0 and cells["pyruntime", mode]["base"] > 0
    assert str(tables["Summary"]["tabular, one at a time"]["Wrong"]) == "failed"
    assert len(tables["Targets"]) == 3


def test_targets_are_judged_against_the_best_setting_of_the_best_rival(bench, tmp_path):
    results = bench.results.Results(tmp_path / "real.json", update=False)
    for cell in [
        ("embed", "saturated", "pyruntime", "defaults", 96, 100),
        ("embed", "saturated", "mosec", "a worker per core", 70, 100),
        ("embed", "saturated", "mosec", "batching", 45, 50),  # while the machine was slower
        ("embed", "saturated", "Triton", "batching", 80, 100),
        ("tabular", "latency", "pyruntime", "defaults", 640e-6, 500e-6),
        ("tabular", "latency", "mosec", "one worker", 600e-6, 500e-6),
        ("mixed", "mixed", "pyruntime", "defaults", 4e-3, 1e-3),
    ]:
        results.add(bench.results.Cell(*cell))

    place = "<!-- table: {} -->\nold\n<!-- end -->\n"
    page = place.format("Targets") + place.format("Not run")
    page = bench.publish.filled(page, (tmp_path / "real.md").read_text())
    assert page.endswith(place.format("Not run"))
    assert page.replace("\N{MULTIPLICATION SIGN}", "x").splitlines()[4:9] == [
        "| tabular, one at a time: at most 150 µs over the floor | 140 µs | yes |",
        "| tabular, one at a time: ahead of every rival | 0.938x | **no** |",
        "| embed, saturated: 0.95 of the floor | 0.960 | yes |",
        "| embed, saturated: 1.2x the best rival | 1.067x | **no** |",
        "| mixed: p99 within 3x of its own alone | 4.0x | **no** |",
    ]
