"""--http-max-input-size and --http-header-forward-pattern."""

import gzip
import json

import pytest
from harness import serve, signature, write_chain, write_expression
from wire import Http, post

LIMIT = 100_000
INFER = "/v2/models/reporter/infer"
CONFIG = signature(fields="dims: [1]", datatype="STRING")
TENSOR = {"name": "X", "datatype": "BYTES", "shape": [1], "data": [""]}
BODY = json.dumps({"inputs": [TENSOR], "parameters": {"X-User": "body", "own": 1}}).encode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("flags")
    write_expression(root, "reporter", "np.array([request.parameters()], object)", CONFIG)
    write_chain(root, "chain", ["reporter", "reporter"], CONFIG)
    flags = (f"--http-max-input-size={LIMIT}", "--http-header-forward-pattern=x-user|^timeout")
    with serve(root, *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with Http(server.http) as connected:
        yield connected


def parameters(client, request):
    return json.loads(client.send(request).reply().y()[0])


@pytest.mark.parametrize(("pack", "coding"), [(bytes, "identity"), (gzip.compress, "gzip")])
def test_the_limit_is_on_the_body_as_the_model_would_get_it(client, pack, coding):
    header = f"Content-Encoding: {coding}"
    assert client.send(post(INFER, pack(BODY.ljust(LIMIT)), header)).reply().status == 200
    reply = client.send(post(INFER, pack(BODY.ljust(LIMIT + 1)), header)).reply()
    assert reply.status == 413
    assert f"{LIMIT} bytes; use --http-max-input-size" in reply.json()["error"]


@pytest.mark.parametrize("model", ["reporter", "chain"])
def test_matching_headers_reach_the_model_and_outrank_the_body(client, model):
    headers = ("X-User: one", "X-User: zoë ", "my-x-user-id: 7", "Authorization: secret")
    request = post(f"/v2/models/{model}/infer", BODY, *headers)
    assert parameters(client, request) == {"X-User": "zoë", "own": 1, "my-x-user-id": "7"}
    assert parameters(client, post(INFER, BODY)) == {"X-User": "body", "own": 1}


def test_generate_forwards_headers_too(client):
    reply = client.send(post("/v2/models/reporter/generate", b'{"X": ""}', "X-User: a")).reply()
    assert json.loads(reply.json()["Y"]) == {"X-User": "a"}


def test_a_header_is_forwarded_as_written_after_an_offer_of_http_2(client):
    request = post(INFER, BODY, "Connection: Upgrade", "Upgrade: h2c", "X-User: a")
    assert parameters(client, request) == {"X-User": "a", "own": 1}


def test_a_trailer_is_not_forwarded(client):
    head = f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\nX-User: a\r\n\r\n".encode()
    request = head + b"%x\r\n%b\r\n0\r\nX-User: b\r\n\r\n" % (len(BODY), BODY)
    assert parameters(client, request)["X-User"] == "a"


@pytest.mark.parametrize(
    ("header", "complaint"), [(b"timeout: 3", "reserved"), (b"X-User: \xff", "UTF-8")]
)
def test_a_header_that_cannot_be_a_parameter_is_refused(client, header, complaint):
    reply = client.send(post(INFER, BODY, "HEADER").replace(b"HEADER", header)).reply()
    assert reply.status == 400
    assert complaint in reply.json()["error"]
