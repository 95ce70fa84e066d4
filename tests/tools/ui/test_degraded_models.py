"""The live view and the metrics show a server that is in trouble."""

import os
import signal

import psutil
import pytest
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model
from inference_graphs import ask, v2_body
from live_views import bottleneck_of, get_state, row_of, steps_of
from pipelines import write_pipelines
from tritonclient.utils import InferenceServerException

_RACE = """
    steps: [{name: quick}, {name: slow}]
    output: {steps: [quick, slow], stepsJoin: any}
"""
_PID = "np.array([os.getpid()], np.float32)"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = tmp_path_factory.mktemp("trouble") / "models"
    Gate(models, "twins").write("instance_group { count: 2 }")
    Gate(models, "gated").write()
    write_expression(models, "quick", "x")
    write_expression(models, "slow", "time.sleep(0.2) or x")
    write_expression(models, "picky", "x[9:10] * x[9]")
    write_expression(models, "pid", _PID)
    write_expression(models, "edited", "x")
    for version in (1, 2):
        write_expression(models, "versioned", "x", X_TO_Y + "version_policy { all {} }", version)
    write_chain(models, "hanging", ["slow", "gated"])
    write_chain(models, "failing", ["quick", "picky"])
    write_chain(models, "fused", ["quick", "pid"])
    write_chain(models, "rewired", ["quick"])
    return models


@pytest.fixture(scope="module")
def server(models):
    pipelines = write_pipelines(models.parent / "pipelines.yaml", {"race": _RACE})
    control = "--model-control-mode=explicit", "--load-model=*"
    with serve(models, pipelines, "--fuse-steps=fused", *control) as running:
        get_state(running)
        yield running


def test_model_that_lacks_one_of_its_workers_says_so(server, models):
    assert row_of(server, "twins")["warnings"] == []
    (models / "twins" / "broken").touch()
    with pytest.raises(InferenceServerException):
        server.infer("twins", [-1])
    wait_until(lambda: "the weights are gone" in row_of(server, "twins")["last_outage"])
    row = row_of(server, "twins")
    assert (row["state"], row["work"]["running"], row["work"]["instances"]) == ("READY", 1, 2)
    assert "1 of 2" in row["warnings"][0]
    assert server.metric("pyruntime_model_instances", model="twins") == 2
    assert server.metric("pyruntime_model_instances_running", model="twins") == 1

    (models / "twins" / "broken").unlink()
    wait_until(lambda: not row_of(server, "twins")["warnings"])
    assert server.metric("pyruntime_model_instances_running", model="twins") == 2


def test_killed_fused_worker_is_a_restart_of_its_ensemble(server):
    own, fused = (server.infer(name, [0])["Y"][0] for name in ("pid", "fused"))
    assert own != fused
    assert psutil.Process(int(fused)) in psutil.Process(server.process.pid).children()
    os.kill(int(fused), signal.SIGKILL)
    wait_until(lambda: server.metric("pyruntime_worker_restarts_total", model="fused") == 1)
    row = row_of(server, "fused")
    assert row["restarts"] == 1
    assert "signal 9" in row["last_outage"]
    assert server.metric("pyruntime_worker_restarts_total", model="pid") == 0


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("edited", lambda at: write_model(at, "edited", X_TO_Y, "import absent"), "absent"),
        ("rewired", lambda at: write_chain(at, "rewired", ["quick", "nowhere"]), "nowhere"),
    ],
)
def test_refused_reload_is_shown_until_a_load_succeeds(server, models, name, spoil, cause):
    files = {path: path.read_bytes() for path in (models / name).rglob("*") if path.is_file()}
    spoil(models)
    with server.grpc_client() as client:
        with pytest.raises(InferenceServerException):
            client.load_model(name)
        row = row_of(server, name)
        assert row["state"] == "READY"
        assert cause in row["warnings"][0]
        assert server.metric("pyruntime_model_reload_refused", model=name) == 1
        for path, text in files.items():
            path.write_bytes(text)
        client.load_model(name)
    assert row_of(server, name)["warnings"] == []
    assert server.metric("pyruntime_model_reload_refused", model=name) == 0


def test_model_that_failed_to_load_is_in_the_metrics(server, models):
    write_model(models, "unloadable", X_TO_Y, "import absent")
    with server.grpc_client() as client, pytest.raises(InferenceServerException):
        client.load_model("unloadable")
    assert server.metric("pyruntime_model_ready", model="unloadable") == 0
    assert server.metric("pyruntime_model_ready", model="quick") == 1


def test_text_of_a_steps_error_can_be_read(server):
    assert ask(server, "/v2/models/failing/infer", v2_body([1])).status == 500
    texts = {label: traffic["last_error"] for label, traffic in steps_of(server, "failing")}
    assert texts["quick"] == ""
    assert "out of bounds" in texts["picky"]
    assert "out of bounds" in row_of(server, "picky")["traffic"]["last_error"]


@pytest.mark.parametrize(
    ("flags", "is_shown"),
    [
        (["--http-allowed-host=example.com"], False),
        (["--http-restricted-api=inference:key=k"], False),
        (["--http-allowed-host=example.com", "--http-restricted-api=trace:key=k"], True),
    ],
)
def test_error_that_quotes_a_callers_data_is_only_for_the_operator(tmp_path, flags, is_shown):
    write_expression(tmp_path, "quoting", "float(f'secret{x[0]}')")
    write_chain(tmp_path, "graph", ["quoting"])
    with serve(tmp_path, *flags) as server:

        def state():
            return ask(server, "/ui/state?model=graph", headers={"key": "k"}).body

        state()
        reply = ask(server, "/v2/models/graph/infer", v2_body([7]), headers={"key": "k"})
        assert "secret7" in str(reply.body)
        wait_until(lambda: state()["chosen"]["slowest"])
        assert ("secret7" in str(state())) == is_shown


def test_step_that_loses_the_race_to_an_any_join_is_not_the_bottleneck(server, models):
    get_state(server)
    for _ in range(3):
        server.infer("race", [1])
        server.infer("slow", [1])  # after the step that lost
    assert bottleneck_of(server, "race") == "quick"


def test_step_that_begins_to_hang_is_blamed_while_its_last_calls_are_in_the_window(server, models):
    for _ in range(5):
        server.infer("hanging", [1])
    assert bottleneck_of(server, "hanging") == "slow"
    with Gate(models, "gated") as gate:
        gate.start(server, [1], "hanging")
        wait_until(lambda: bottleneck_of(server, "hanging") == "gated")
        assert dict(steps_of(server, "hanging"))["gated"]["rate"] > 0
        wait_until(lambda: "No request has ended" in str(row_of(server, "gated")["warnings"]))
    assert row_of(server, "gated")["warnings"] == []


def test_each_version_has_its_own_waterfall(server):
    get_state(server)
    assert ask(server, "/v2/models/versioned/versions/1/infer", v2_body([1])).status == 200
    wait_until(lambda: get_state(server, "versioned&version=1")["chosen"]["slowest"])
    assert get_state(server, "versioned&version=2")["chosen"]["slowest"] is None
