"""What the server tells the live view."""

import json
import subprocess
import sys

import pytest
from drawn_graphs import HOSTILE
from harness import serve, wait_until, write_expression
from inference_graphs import ask, v2_body
from live_views import bottleneck_of, get_state, row_of, steps_of
from tritonclient.utils import InferenceServerException

# In a process of its own, to see what is imported. A pause that is too short only means another.
_LAPSING = """
import json, sys, time, urllib.request
import numpy as np
import pyruntime

with pyruntime.Server(sys.argv[1], http_port=0) as server:
    def seen():
        url = f"http://{server.addresses['http']}/ui/state?model=m"
        state = json.load(urllib.request.urlopen(url))
        return bool(state["chosen"]["slowest"]), state["rows"][0]["traffic"]["p50_ms"] is not None

    def infer():
        server.infer("m", {"X": np.ones(1, np.float32)})

    infer()
    assert not [name for name in sys.modules if "tools.ui.live" in name or "diagram" in name]
    assert seen() == (False, False)
    infer()
    while seen() != (True, True):
        time.sleep(0.01)
    sys.modules["pyruntime.tools.ui.live.view"].IDLE_TIMEOUT_S = 0.01
    while seen() != (False, False):
        time.sleep(0.1)
"""


def edges_of(server, name):
    """By the labels of their ends."""
    diagram = ask(server, f"/v2/models/{name}/graph").body
    labels = [node["label"] for node in diagram["nodes"]]
    return [(labels[e.pop("source")], labels[e.pop("target")], e) for e in diagram["edges"]]


def test_ensembles_edges_have_their_tensors_names_and_shapes(site):
    tensor = {"name": "Y", "datatype": "FP32", "shape": [-1], "renamed": "X", "alias": "t1"}
    assert edges_of(site.server, "chain")[1] == ("quick#1", "gated", {"tensors": [tensor]})


def test_pipelines_triggers_and_feeds_are_edges(site):
    first, second = [e for _, target, e in edges_of(site.server, "joined") if target == "gated"]
    assert (first["of_inputs"], first["tensors"][0]["name"]) == (True, "X")
    assert (second["is_trigger"], second["tensors"][0]["name"]) == (True, "Y")
    assert edges_of(site.server, "fed")[-1][:2] == ("joined.picky", "input")


def test_sequence_step_that_takes_the_request_waits_for_the_one_before(site):
    assert [(*ends, e.get("label")) for *ends, e in edges_of(site.server, "again")] == [
        ("input", "quick", None),
        ("quick", "root", None),
        ("input", "picky", None),
        ("root", "picky", "if outputs"),
        ("picky", "output", None),
        ("root", "output", "otherwise"),
    ]


def test_remote_steps_credentials_are_not_shown(site):
    text = json.dumps(get_state(site.server, "routed"))
    assert site.remote.url("echo") in text
    assert "s3cret" not in text


def test_single_model_has_no_graph_but_is_listed(site):
    assert ask(site.server, "/v2/models/quick/graph").status == 400
    assert ask(site.server, "/v2/models/absent/graph").status == 404
    assert row_of(site.server, "quick")["work"]["instances"] == 1
    assert get_state(site.server, "absent")["chosen"] is None


def test_node_that_is_inlined_twice_has_figures_for_each_path(site):
    get_state(site.server)
    assert ask(site.server, "/v2/models/routed/infer", v2_body([1])).status == 200
    ran = [(label, one["p50_ms"] is not None) for label, one in steps_of(site.server, "routed")]
    assert ran == [(HOSTILE, 0), ("far", 0), (HOSTILE, 1), ("far", 1), ("chain", 0)]


def test_error_is_counted_at_its_step_and_not_at_those_that_it_cancels(site):
    get_state(site.server)
    with site.gate:
        assert ask(site.server, "/v2/models/pair/infer", v2_body([-9])).status != 200
        counts = {label: one["total_errors"] for label, one in steps_of(site.server, "pair")}
    site.server.infer("gated", [0])  # after the cancelled call, which may still be running
    assert counts == {"gated": 0, "picky": 1}


def test_step_that_hangs_is_the_bottleneck_unless_nobody_waits_for_it(site):
    server = site.server
    with site.gate as gate:
        gate.start(server, [1], "line")
        for _ in range(3):
            gate.enqueue(server, [1], "line")
        server.infer("aside", [1])
        wait_until(lambda: bottleneck_of(server, "line") == "gated")
        assert row_of(server, "gated")["work"]["waiting"] >= 3
        assert bottleneck_of(server, "aside") != "gated"
    server.infer("gated", [0])  # after the side step


def test_waterfall_has_each_call_under_its_caller(site):
    get_state(site.server)
    site.server.infer("outer", [1])
    own, *bars = wait_until(lambda: get_state(site.server, "outer")["chosen"]["slowest"])["bars"]
    calls = [(bar["depth"], bar["name"]) for bar in bars]
    assert calls == [
        (1, "quick"),
        (1, "chain"),
        *((2, n) for n in ("quick#1", "gated", "picky", "quick#4")),
    ]
    for bar in bars:
        times = [own["start_ms"], bar["start_ms"], *(bar["compute_ms"] or ()), bar["end_ms"]]
        assert [*times, own["end_ms"]] == sorted([*times, own["end_ms"]])
    assert [bar["compute_ms"] is None for bar in bars] == [0, 1, 0, 0, 0, 0]


def test_model_that_did_not_load_says_why_and_its_graph_is_still_drawn(site):
    assert HOSTILE in row_of(site.server, "broken")["reason"]
    assert "'broken' failed to load" in row_of(site.server, "needy")["reason"]
    assert steps_of(site.server, "needy") == [("quick", None), ("broken", None)]


def test_graph_whose_step_was_unloaded_says_so(site):
    with site.server.grpc_client() as client:
        client.unload_model("picky")
        assert row_of(site.server, "again")["reason"] == "its step 'picky' is not loaded"
        client.load_model("picky")
    assert row_of(site.server, "again")["state"] == "READY"


def test_worker_that_cannot_restart_says_why_and_its_restart_is_counted(site):
    server, broken = site.server, site.gate.folder / "broken"
    broken.touch()
    with pytest.raises(InferenceServerException):
        server.infer("gated", [-2])
    wait_until(lambda: "the weights are gone" in row_of(server, "gated")["reason"])
    assert row_of(server, "line")["reason"] == "its step 'gated' is not ready"
    broken.unlink()
    wait_until(lambda: row_of(server, "gated")["restarts"] == 1)
    assert "signal 11" in row_of(server, "gated")["last_outage"]


def test_polling_leaves_the_users_traces_as_they_are(tmp_path):
    write_expression(tmp_path / "models", "m", "x")
    settings = f"triton,file={tmp_path / 'traces'}", "level=TIMESTAMPS", "rate=3"
    with serve(tmp_path / "models", *(f"--trace-config={one}" for one in settings)) as server:
        before = ask(server, "/v2/trace/setting")
        get_state(server)
        for number in range(1, 8):
            server.infer("m", [1], request_id=str(number))
            assert wait_until(lambda: get_state(server, "m")["chosen"]["slowest"])
        assert ask(server, "/v2/trace/setting") == before
    traces = json.loads((tmp_path / "traces").read_text())
    assert sorted(one["request_id"] for one in traces if "request_id" in one) == ["3", "6"]


def test_nothing_is_imported_before_the_first_poll_and_recording_stops_after_the_last(tmp_path):
    write_expression(tmp_path, "m", "x")
    subprocess.run([sys.executable, "-c", _LAPSING, tmp_path], check=True)
