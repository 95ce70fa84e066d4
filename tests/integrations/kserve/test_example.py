"""examples/inference-graph does what its README says."""

import runpy

import numpy as np
import pytest
from harness import ROOT
from inference_graphs import predict
from readmes import following

EXAMPLE = ROOT / "examples/inference-graph"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(EXAMPLE / "train.py")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with following(EXAMPLE, tmp_path_factory.mktemp("inference-graph")) as reader:
        yield reader.server


def test_the_panel_knows_flowers_that_it_was_not_trained_on(server, script):
    _, (x, species) = script["split"]()
    outputs = server.infer("panel", {"flowers": x})
    assert list(outputs) == ["linear.predict", "forest.predict", "boosted.predict"]
    assert all(np.mean(guesses.ravel() == species) > 0.9 for guesses in outputs.values())


def test_clear_cases_are_split_eighty_to_twenty(server):
    for _ in range(400):
        assert predict(server, "triage", {"instances": [[5, 3.4, 1.5, 0.2]]}).body == {
            "predictions": [0]
        }
    count = server.metric("pyruntime_graph_step_success", model="canary", step="boosted")
    assert 32 < count < 128  # six standard deviations
    assert server.metric("pyruntime_graph_step_success", model="triage", step="clear") == 400
