"""What the ports say while the server starts, and once it has been told to stop."""

import pytest
from harness import (
    EXPRESSION_MODEL,
    X_TO_Y,
    free_ports,
    launch,
    serve,
    wait_until,
    write_expression,
    write_model,
)
from manifest_writing import sequence, write_manifests
from tritonclient.utils import InferenceServerException
from wire import fetch, infer_json, is_refused


def write_slow(repository):
    """It loads once the file that is returned exists."""
    go = repository / ".go"
    waits = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.01)\n"
    write_model(repository, "slow", X_TO_Y, waits + EXPRESSION_MODEL.format("x + 1"))
    return go


@pytest.mark.parametrize(
    "flags", [["--grpc-transport=native"], ["--grpc-transport=grpcio", "--strict-readiness=false"]]
)
def test_a_slow_start_is_live_but_not_ready_and_asks_clients_to_come_back(tmp_path, flags):
    models = tmp_path / "models"
    write_expression(models, "quick", "x")
    go = write_slow(models)
    manifests = write_manifests(tmp_path / "graph.yaml", sequence("graph", "quick"))
    explicit = ("--model-control-mode=explicit", "--load-model=*", f"--graph={manifests}")
    with launch(models, *explicit, *flags) as server, server.grpc_client() as client:
        wait_until(lambda: "loaded the graph 'graph'" in server.log())
        assert server.answers("/v2/health/live") and client.is_server_live()
        assert not server.answers("/v2/health/ready") and not client.is_server_ready()
        for name in ("slow", "quick", "graph"):
            assert not server.is_ready(name)
            assert fetch(server.http, f"/v2/models/{name}/infer", infer_json([1])).status == 503
            v1 = fetch(server.http, f"/v1/models/{name}:predict", b'{"instances": [1]}')
            assert v1.status == 503
            with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
                server.infer(name, [1])
        for action in ("load", "unload"):
            assert fetch(server.http, f"/v2/repository/models/quick/{action}", b"").status == 503
        assert server.metric("nv_inference_request_success", model="quick") == 0
        assert "Started " not in server.log()

        go.touch()
        wait_until(client.is_server_ready)
        assert server.infer("slow", [1])["Y"] == [2]
        assert fetch(server.http, "/v2/models/absent/infer", infer_json([1])).status == 404


def test_the_platforms_ports_open_early_and_a_shared_port_does_not(tmp_path):
    go = write_slow(tmp_path)
    sagemaker, vertex_ai = free_ports(2)
    flags = ["--reuse-http-port=true", "--allow-http=true"]
    for name, port in (("sagemaker", sagemaker), ("vertex-ai", vertex_ai)):
        flags += f"--allow-{name}=true", f"--{name}-port={port}", f"--{name}-address=127.0.0.1"
    env = {"AIP_PREDICT_ROUTE": "/predict", "AIP_HEALTH_ROUTE": "/health"}
    doors = {
        f"127.0.0.1:{sagemaker}": ("/ping", "/invocations"),
        f"127.0.0.1:{vertex_ai}": ("/health", "/predict"),
    }
    with launch(tmp_path, *flags, env=env) as server:
        wait_until(lambda: not any(map(is_refused, doors)))
        assert is_refused(server.http)  # or it would take connections from a server that is ready
        for address, (health, predict) in doors.items():
            assert fetch(address, health).status != 200
            assert fetch(address, predict, infer_json([1])).status == 503
        go.touch()
        wait_until(lambda: "Started " in server.log())
        assert server.answers("/v2/health/ready")
        for address, (_, predict) in doors.items():
            assert fetch(address, predict, infer_json([1])).y() == [2]


@pytest.mark.parametrize("strict", [True, False])
def test_readiness_is_false_during_the_exit_delay(tmp_path, strict):
    write_expression(tmp_path, "inc", "x + 1")
    with serve(tmp_path, "--exit-delay-secs=3600", f"--strict-readiness={strict}") as server:
        server.process.terminate()
        wait_until(lambda: "serving for 3600 s more" in server.log())
        with server.grpc_client() as client:
            assert not server.answers("/v2/health/ready") and not client.is_server_ready()
        assert not server.is_ready("inc")
        assert server.answers("/v2/health/live") and server.infer("inc", [1])["Y"] == [2]
