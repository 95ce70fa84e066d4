"""The quickstart does what its README says."""

import json
import re
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from harness import ROOT, serve

EXAMPLE = ROOT / "examples/quickstart"
NAMES = np.array(b"zero one two three four five six seven eight nine".split(), object)


@pytest.fixture(scope="module")
def server():
    with serve(EXAMPLE / "models") as server:
        yield server


def test_the_demo_prints_the_answer_and_the_latency(tmp_path):
    demo = subprocess.run(
        [sys.executable, EXAMPLE / "demo.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert "A handwritten 2 " in demo.stdout
    assert re.search(r"Answer: +two .*\nLatency: \d+\.\d+ ms", demo.stdout)


def test_the_request_for_curl_is_answered(server):
    url = f"http://{server.http}/v2/models/digits/infer"
    with urllib.request.urlopen(url, (EXAMPLE / "request.json").read_bytes()) as reply:
        outputs = {output["name"]: output["data"] for output in json.load(reply)["outputs"]}
    assert outputs["LABEL"] == ["two"]


def test_the_ensemble_reads_digits_that_it_was_not_trained_on(server):
    with np.load(EXAMPLE / "held_out.npz") as held_out:
        images, digits = held_out["images"], held_out["digits"]
    labels = [server.infer("digits", {"IMAGE": batch})["LABEL"] for batch in np.split(images, 4)]
    assert np.mean(np.concatenate(labels)[:, 0] == NAMES[digits]) > 0.95
