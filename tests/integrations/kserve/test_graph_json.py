"""--graph-json stands in for KServe's router."""

import json
import socket

import pytest
from harness import serve, write_expression
from inference_graphs import Mock, ask, node, predict, step

from pyruntime.options.resolve import parse_options

BODY = {"go": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_expression(models, "inc", "x + 1")
    with Mock() as mock:
        root = node("Switch", step(mock.url("tag/a"), serviceName="inc", condition="go"))
        timeouts = {"serverRead": 2, "serverIdle": 2}
        spec = {"nodes": {"root": root}, "resources": {}, "routerTimeouts": timeouts}
        flags = ["--model-control-mode=explicit", "--load-model=inc"]
        flags += ["--http-restricted-api=logging:key=s3cret"]
        with serve(models, "--graph-json", json.dumps(spec), *flags) as server:
            yield server


@pytest.mark.parametrize(
    "path", ["/", "/a/b?c=d", "/v1/models/mine:predict", "/v2/models/mine/infer", "/v2"]
)
def test_the_graph_is_at_every_path_and_its_url_wins(server, path):
    assert ask(server, path, BODY) == (200, {"by": "a", "got": BODY})


def test_our_own_routes_remain(server):
    assert predict(server, "inc", {"instances": [1]}).body == {"predictions": [2]}
    assert ask(server, "/v2/health/ready").status == 200
    assert ask(server, "/readyz") == (200, b"")
    assert ask(server, "/elsewhere").status == 404


def test_the_port_offers_no_control_that_has_no_key(server):
    for path, body in {
        "/v2/repository/models/inc/unload": {},
        "/v2/repository/models/inc/load": {},
        "/v2/repository/index": {},
        "/v2/trace/models/inference-graph/infer": BODY,
        "/v2/trace/setting": None,
        "/v2/models/inc/trace/setting": {},
        "/v2/systemsharedmemory/unregister": {},
        "/ui/state": None,
    }.items():
        status, answer = ask(server, path, body)
        assert (status, "--graph-json" in answer["error"]) == (403, True), path
    assert server.is_ready("inc")
    assert ask(server, "/v2/logging").status == 403
    assert ask(server, "/v2/logging", headers={"key": "s3cret"}).status == 200


def test_an_unmatched_switch_is_not_found(server):
    status, body = ask(server, "/", {"stay": 1})
    assert (status, body["error"]) == (404, "Failed to process request")


def test_idle_and_unfinished_connections_are_ended(server):
    host, port = server.http.split(":")
    with (
        socket.create_connection((host, int(port)), 60) as idle,
        socket.create_connection((host, int(port)), 60) as unfinished,
    ):
        idle.sendall(b"GET /readyz HTTP/1.1\r\n\r\n")
        unfinished.sendall(b"POST / HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert idle.makefile("rb").read().startswith(b"HTTP/1.1 200 OK")
        assert unfinished.recv(1) == b""


def test_the_port_is_kserves_unless_given():
    assert parse_options(["--graph-json={}"]).http.port == 8080
    assert parse_options(["--graph-json={}", "--http-port=8000"]).http.port == 8000
    assert parse_options(["--graph=g.yaml"]).http.port == 8000
