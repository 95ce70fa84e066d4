"""Another site's page can neither use nor read a server on loopback. The headers are browsers'."""

import types

import pytest
from harness import free_ports, serve, wait_until, write_expression
from wire import Http, infer_json, post

from pyruntime.frontends.http.guard import OriginCheck
from pyruntime.frontends.http.messages import Request
from pyruntime.options.resolve import parse_options

POSTS = [
    ("http", "/v2/models/inc/infer"),
    ("http", "/v1/models/inc:predict"),
    ("sagemaker", "/invocations"),
    ("http", "/v2/repository/models/inc/unload"),
    ("http", "/v2/repository/models/inc/load"),
    ("http", "/v2/repository/index"),
    ("http", "/v2/systemsharedmemory/unregister"),
    ("http", "/v2/cudasharedmemory/unregister"),
    ("http", "/v2/trace/setting"),
    ("http", "/v2/logging"),
    ("sagemaker", "/models"),
    ("vertex", "/predict"),
]
PAGES = {
    "cross-site": ["Host: localhost:1", "Origin: https://a.example", "Sec-Fetch-Site: cross-site"],
    "sandboxed": ["Host: localhost:1", "Origin: null"],
    "another port": ["Host: localhost:1", "Origin: http://localhost:2"],
    "another address": ["Host: 127.0.0.1:1", "Origin: http://192.0.2.1:1"],
    "allowed lookalike": ["Host: localhost:1", "Origin: https://allowed.example.a.example"],
    "rebound": ["Host: a.example:1", "Origin: http://a.example:1"],
    "rebound lookalike": ["Host: 127.0.0.1.a.example:1", "Origin: http://127.0.0.1.a.example:1"],
}
CLIENTS = {
    "plain": ["Host: localhost:1"],
    "no host": [],
    "a name under localhost": ["Host: Models.LOCALHOST "],
    "a container": ["Host: host.docker.internal:1"],
    "a proxy's upstream": ["Host: model_servers"],
    "a forwarded address": ["Host: 192.0.2.1:1"],
    "an allowed proxy": ["Host: allowed.example:8443", "X-Forwarded-For: 192.0.2.1"],
    "its page": ["Host: 127.0.0.1:1", "Origin: http://allowed.example:8443"],
    "own page": ["Host: 127.0.0.1:1", "Origin: http://127.0.0.1:1"],
    "own page by IPv6": ["Host: [::1]:1", "Origin: http://[::1]:1"],
    "page behind a local proxy": ["Origin: http://localhost:2", "Sec-Fetch-Site: same-origin"],
    "page behind a proxy": ["Origin: https://models.example", "Sec-Fetch-Site: same-origin"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_expression(models, "inc", "x + 1")
    sagemaker, vertex, *own = free_ports(5)
    flags = ["--model-control-mode=explicit", "--load-model=inc"]
    flags += ["--http-allowed-host=Allowed.Example"]
    flags += ["--allow-sagemaker=true", f"--sagemaker-port={sagemaker}"]
    flags += ["--allow-vertex-ai=true", f"--vertex-ai-port={vertex}"]
    routes = {"AIP_PREDICT_ROUTE": "/predict", "AIP_HEALTH_ROUTE": "/health"}
    ports = dict(zip(("http", "grpc", "metrics"), own, strict=True))
    with serve(models, *flags, env=routes, ports=ports) as server:
        server.sagemaker, server.vertex = f"127.0.0.1:{sagemaker}", f"127.0.0.1:{vertex}"
        wait_until(lambda: "Started" in server.log())
        yield server


def send(address, path, body, headers):
    with Http(address) as client:
        return client.send(post(path, body, "Content-Type: text/plain", *headers)).reply()


@pytest.mark.parametrize("page", PAGES)
def test_another_sites_page_runs_and_changes_nothing(server, page):
    before = server.statistics("inc").inference_count
    for port, path in POSTS * 2:  # a head that comes again skips the parser
        reply = send(getattr(server, port), path, infer_json([1]), PAGES[page])
        assert reply.status == 403, path
        assert "--http-allowed-host" in reply.json()["error"]
    assert server.statistics("inc").inference_count == before


@pytest.mark.parametrize(
    "host",
    [
        "a.example:1",
        "a.example.",
        "localhost.a.example",
        "127.0.0.1.a.example",
        "allowed.example.a.example",
    ],
)
def test_a_rebound_page_reads_nothing(server, host):
    for port, path in {
        "http": "/v2/models/inc/config",
        "metrics": "/metrics",
        "sagemaker": "/models",
        "vertex": "/health",
    }.items():
        head = f"GET {path} HTTP/1.1\r\nHost: {host}\r\nX-Forwarded-For: 192.0.2.1\r\n\r\n"
        with Http(getattr(server, port)) as client:
            reply = client.send(head.encode()).reply()
        assert (reply.status, f"Host {host!r}" in reply.json()["error"]) == (403, True)


@pytest.mark.parametrize("client", CLIENTS)
def test_other_clients_are_served(server, client):
    assert send(server.http, "/v2/repository/index", b"", CLIENTS[client]).status == 200
    assert send(server.http, "/v2/models/inc/infer", infer_json([1]), CLIENTS[client]).y() == [2]


@pytest.mark.parametrize(
    ("is_loopback", "flags", "is_served"),
    [
        (False, [], True),
        (False, ["--http-allowed-host=other.example"], False),
        (False, ["--http-allowed-host=models.example", "--http-allowed-host=app.example"], True),
        (True, ["--http-allowed-host=*"], True),
    ],
)
def test_a_port_that_was_opened_takes_any_site_unless_some_are_named(is_loopback, flags, is_served):
    """With no server, so that the test opens no port to the network."""
    address = parse_options(["--model-store=m", *flags]).http
    check = OriginCheck(types.SimpleNamespace(address=address, is_loopback=is_loopback))
    headers = {b"host": b"models.example", b"origin": b"https://app.example"}
    refusal = check.refusal(Request(headers=headers))
    assert (refusal is None) == is_served


@pytest.mark.parametrize("name", ["https://a.example", "a.example:80", "*.example", ""])
def test_an_allowed_host_is_only_a_name(name, capsys):
    with pytest.raises(SystemExit):
        parse_options(["--model-store=m", f"--http-allowed-host={name}"])
    assert "expected a host's name" in capsys.readouterr().err
