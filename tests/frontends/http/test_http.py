"""HTTP/1.1 on the wire."""

import json
import socket

import numpy as np
import pytest
from harness import wait_until
from wire import Http, fetch, infer_json, post, post_infer

INFER = "/v2/models/add_one/infer"
CHUNKED = f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"
BODY_LIMIT = 64 << 20


@pytest.fixture
def client(server):
    with Http(server.http) as connected:
        yield connected


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def test_a_request_may_arrive_a_byte_at_a_time(client):
    for byte in post_infer("add_one", [1, 2]):
        client.send(bytes([byte]))
    assert client.reply().y() == [2, 3]


def test_a_request_gets_its_own_body_however_it_is_cut(client):
    request = post_infer("add_one", [4])
    for cut in (request.index(b"\r\n\r\n"), request.index(b"{"), len(request) - 1):
        client.send(request[:cut])
        assert client.send(request[cut:]).reply().y() == [5]
    client.send(request + post_infer("add_one", [5]))
    assert [client.reply().y() for _ in range(2)] == [[5], [6]]


def test_blank_lines_between_requests_do_not_add_up_to_a_long_head(client):
    for _ in range(100):
        assert client.send(b"\r\n" * 1000 + LIVE).reply().status == 200


def test_a_body_that_looks_like_a_request_is_a_body(client):
    inner = post_infer("add_one", [1])
    client.send(post(INFER, inner).removesuffix(inner))
    assert client.send(inner).reply().status == 400
    assert client.send(post_infer("add_one", [2])).reply().y() == [3]


def test_pipelined_requests_are_answered_in_order(client, gate):
    with gate:
        client.send(post_infer("gated", [7]) + LIVE + post_infer("absent", [1]))
        client.send(b"".join(post_infer("chain", [i]) for i in range(100)))
        wait_until(gate.executions)
    assert client.reply().y() == [7]
    assert [client.reply().status for _ in range(2)] == [200, 404]
    assert [client.reply().y() for _ in range(100)] == [[i + 2] for i in range(100)]


def test_a_long_pipeline_of_refused_tensors_is_answered(client):
    client.send(post_infer("batched", [1]) * 600)
    assert {client.reply().status for _ in range(600)} == {400}


def test_replies_wait_for_a_client_that_is_not_reading(client, server):
    size, done = 3_000_000, server.statistics("expand").inference_count
    body = infer_json([size], parameters={"binary_data_output": True})
    client.send(post("/v2/models/expand/infer", body) * 4)
    wait_until(lambda: server.statistics("expand").inference_count > done)
    assert server.statistics("expand").inference_count < done + 4
    for _ in range(4):
        reply = client.reply()
        tensor = reply.body[int(reply.headers["Inference-Header-Content-Length"]) :]
        np.testing.assert_array_equal(np.frombuffer(tensor, np.float32), np.arange(size))


@pytest.mark.parametrize("place", [10, 50_000, 99_990])
@pytest.mark.parametrize(
    ("element", "problem"), [(b'"7"', "element {}"), (b"7, 7", "100001"), (b"7,", "at byte")]
)
def test_a_mistake_anywhere_in_a_long_array_is_named(client, place, element, problem):
    x = [1] * 100_000
    x[place] = 7777
    reply = client.send(post(INFER, infer_json(x).replace(b"7777", element))).reply()
    assert reply.status == 400
    assert problem.format(place) in json.loads(reply.body)["error"]


def test_large_json_is_read_and_printed(client):
    reply = client.send(post_infer("add_one", range(200_000))).reply()
    assert reply.headers["Content-Type"] == "application/json"
    assert reply.y() == list(range(1, 200_001))


@pytest.mark.parametrize("size", [3, 200_000])
def test_cut_json_is_refused_and_the_connection_lives(client, size):
    assert client.send(post(INFER, infer_json(range(size))[:-5])).reply().status == 400
    assert client.send(post_infer("absent", range(size))).reply().status == 404
    assert client.send(LIVE).reply().status == 200


@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 431)])
def test_a_head_may_be_exactly_as_long_as_the_limit(client, excess, status):
    value = b"a" * ((64 << 10) - len(b"/v2A: \r\n") + excess)
    assert client.send(b"GET /v2 HTTP/1.1\r\nA: %b\r\n\r\n" % value).reply().status == status


def test_a_body_may_be_chunked(client):
    body = infer_json([1, 2])
    client.send(CHUNKED + chunk(body[:9]) + chunk(body[9:]) + b"0\r\nTrailer: 1\r\n\r\n")
    assert client.reply().y() == [2, 3]


def binary_request(x):
    tensor = {"name": "X", "datatype": "FP32", "shape": [len(x)]}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return text + x.tobytes(), f"Inference-Header-Content-Length: {len(text)}"


def binary_y(reply):
    start = int(reply.headers["Inference-Header-Content-Length"])
    return np.frombuffer(reply.body[start:], np.float32)


@pytest.mark.parametrize("size", [2047, 2048, 9000, 65_536, 700_001])
@pytest.mark.parametrize("url", [INFER, f"http://localhost{INFER}"], ids=["session", "python"])
def test_a_binary_tensor_is_the_same_whether_it_is_sized_or_chunked(client, size, url):
    x = np.arange(size, dtype=np.float32)
    body, header = binary_request(x)
    chunks = b"".join(chunk(body[at : at + 70_001]) for at in range(0, len(body), 70_001))
    head = f"POST {url} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n{header}\r\n\r\n".encode()
    for request in (post(url, body, header), head + chunks + chunk(b"")):
        np.testing.assert_array_equal(binary_y(client.send(request).reply()), x + 1)


@pytest.mark.parametrize("size", [3000, 400_000])
@pytest.mark.parametrize("order", ["ABC", "CAB", "BCA"])
def test_large_binary_inputs_arrive_whole_and_aligned_in_any_order(client, size, order):
    tensors = {
        "A": ("FP64", np.arange(size, dtype=np.float64)),
        "B": ("INT32", np.arange(size + 1, dtype=np.int32)),
        "C": ("UINT8", np.arange(size * 3 + 1).astype(np.uint8)),
    }
    inputs = [
        {"name": name, "datatype": kind, "shape": [x.size]}
        | {"parameters": {"binary_data_size": x.nbytes}}
        for name in order
        for kind, x in [tensors[name]]
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = text + b"".join(tensors[name][1].tobytes() for name in order)
    header = f"Inference-Header-Content-Length: {len(text)}"
    reply = client.send(post("/v2/models/echo_three/infer", body, header)).reply()
    assert reply.status == 200, reply.body
    outputs = reply.body[int(reply.headers["Inference-Header-Content-Length"]) :]
    assert outputs == b"".join(x.tobytes() for _, x in tensors.values())


def test_a_reply_that_has_begun_is_finished_after_a_half_close(client):
    size = 5_000_000
    body = infer_json([size], parameters={"binary_data_output": True})
    client.send(post("/v2/models/expand/infer", body)).input.peek(1)
    client.socket.shutdown(socket.SHUT_WR)
    np.testing.assert_array_equal(binary_y(client.reply()), np.arange(size))
    assert client.is_closed()


def test_an_unread_part_of_a_large_output_does_not_keep_all_of_it(client, server):
    size = 3 << 20
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)  # so that it is unread
    body = infer_json([size], parameters={"binary_data_output": True})
    client.send(post("/v2/models/third/infer", body)).input.peek(1)
    wait_until(lambda: server.metric("pyruntime_pool_leased_bytes") == 0, 10)
    assert server.metric("pyruntime_waiting_bytes") > 4 * size
    np.testing.assert_array_equal(binary_y(client.reply()), np.arange(size))


@pytest.mark.parametrize(
    ("head", "complaint"),
    [
        ("GET /v2/models/é HTTP/1.1", "not ASCII after '/v2/models/'; percent-encode it"),
        (f"POST {INFER} HTTP/1.1\r\nContent-Length: {10**30}", "the body exceeds the maximum"),
    ],
)
def test_a_refused_head_is_told_what_is_wrong(client, head, complaint):
    assert complaint in client.send(f"{head}\r\n\r\n".encode()).reply().json()["error"]


def test_continue_comes_after_the_earlier_answers(client):
    head, body = post_infer("add_one", [5], "Expect: 100-Continue").split(b"\r\n\r\n")
    client.send(post_infer("add_one", [1]) + head + b"\r\n\r\n")
    assert client.reply().y() == [2]
    assert client.reply().status == 100
    assert client.send(body).reply().y() == [6]


def test_an_offer_of_http_2_is_passed_over(client):
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
    client.send(post_infer("add_one", [1], *offer) + LIVE)
    assert client.reply().y() == [2]
    assert client.reply().status == 200


@pytest.mark.parametrize("ending", [b"HTTP/1.0\r\n\r\n", b"HTTP/1.1\r\nConnection: close\r\n\r\n"])
def test_the_connection_closes_when_the_client_asks(client, ending):
    assert client.send(b"GET /v2 " + ending + LIVE).reply().status == 200
    assert client.is_closed()


def test_a_reply_to_head_has_no_body(client):
    assert client.send(b"HEAD /v2 HTTP/1.1\r\n\r\n" + LIVE).reply(has_body=False).status == 405
    assert client.reply().status == 200


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"POST /v2 HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (b"POST /v2 HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 405),
        (b"POST /v2 HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (BODY_LIMIT + 1), 413),
        (b"GET /" + b"a" * 70_000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"GET /v2 HTTP/1.1\r\n" + b"A: b\r\n" * 20_000, 431),
        (CHUNKED + b"0\r\n" + b"A: b\r\n" * 11_000 + b"\r\n", 431),
        (CHUNKED[:-2] + b"A: b\r\n" * 9000 + b"\r\n0\r\n" + b"A: b\r\n" * 4000 + b"\r\n", 431),
        (b"GET /v2 HTTP/1.1\r\nEndless: " + b"a" * 1_000_000, 431),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_unreadable_request_is_refused_in_its_turn_and_ends_the_connection(
    client, request_, status
):
    assert client.send(post_infer("add_one", [1]) + request_).reply().y() == [2]
    reply = client.reply()
    assert (reply.status, reply.headers["Connection"]) == (status, "close")
    assert reply.json()["error"]
    assert client.is_closed()


def test_a_client_that_sends_all_of_an_oversized_body_still_reads_why(client):
    client.send(CHUNKED)
    for _ in range(72):
        client.send(chunk(b" " * (1 << 20)))
    reply = client.reply()
    assert reply.status == 413
    assert str(BODY_LIMIT) in reply.json()["error"]


def test_a_body_of_exactly_the_limit_is_served(client):
    assert client.send(post(INFER, infer_json([1]).ljust(BODY_LIMIT))).reply().y() == [2]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Inference-Header-Content-Length: 9999", 400),
        ("Inference-Header-Content-Length: -1", 400),
        ("Inference-Header-Content-Length: " + "9" * 5000, 400),
        ("Content-Encoding: br", 415),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_unusable_header_is_refused_by_name(client, header, status):
    reply = client.send(post_infer("add_one", [1], header)).reply()
    assert reply.status == status
    assert header.split(":")[0] in reply.json()["error"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/health/live?probe=1", 200),
        ("http://localhost/v2/health/live", 200),
        ("/v2/models/add%5Fone/versions/1/ready", 200),
        ("/v2/models/absent/ready", 400),
        ("/v2/models/add_one/versions/x", 400),
        ("/v2/models/..%2Fadd_one/config", 404),
        ("/v2/models/%ff%00/config", 404),
        ("/v2/models", 404),
        ("/metrics", 404),
        ("/v2/repository/index", 405),
        (INFER, 405),
    ],
)
def test_a_get_has_the_status_of_its_route(server, path, status):
    assert fetch(server.http, path).status == status


def test_a_wrong_method_is_told_all_that_its_route_takes(client):
    reply = client.send(b"PUT /v2/logging HTTP/1.1\r\n\r\n").reply()
    assert (reply.status, reply.headers["Allow"]) == (405, "GET, POST")


@pytest.mark.parametrize("body", [b'{"ready": 3}', b"{", b'{"a":' + b"[" * 60_000], ids=len)
def test_a_bad_index_query_is_refused(server, body):
    assert fetch(server.http, "/v2/repository/index", body).status == 400


def test_config_numbers_are_numbers(server):
    config = json.loads(fetch(server.http, "/v2/models/batched/config").body)
    assert config["input"][0]["dims"] == [2]


def test_a_request_whose_client_left_never_runs(server, gate):
    with gate:
        gate.start(server, [1])
        with Http(server.http) as leaver:
            leaver.send(post_infer("gated", [2]))
            wait_until(lambda: gate.waiting(server) == 1)
        wait_until(lambda: gate.waiting(server) == 0)
    server.infer("gated", [3])
    assert gate.executions() == [[1], [3]]


def test_clients_that_leave_during_large_json_leak_nothing(server):
    for _ in range(3):
        with Http(server.http) as leaver:
            leaver.send(post_infer("add_one", range(100_000)))
        done = server.statistics("expand").inference_count
        with Http(server.http) as leaver:
            leaver.send(post_infer("expand", [2_000_000]))
            wait_until(lambda done=done: server.statistics("expand").inference_count > done)
    wait_until(lambda: server.metric("pyruntime_pool_leased_bytes") == 0)
    assert "Traceback" not in server.log()
