"""gzip and deflate, each way."""

import gzip
import json
import random
import zlib

import numpy as np
import pytest
import tritonclient.http
from harness import infer_inputs, wait_until
from wire import Http, infer_json, post, post_infer

from pyruntime.common.compression import inflated

INFER = "/v2/models/add_one/infer"
BODY = infer_json([1, 2])


def exchange(server, request):
    with Http(server.http) as client:
        return client.send(request).reply()


@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_tritonclient_compresses_both_ways(server, coding, size):
    x = np.random.default_rng(0).random(size, np.float32)
    with server.http_client() as client:
        result = client.infer(
            "add_one",
            infer_inputs(tritonclient.http, {"X": x}),
            request_compression_algorithm=coding,
            response_compression_algorithm=coding,
        )
    np.testing.assert_array_equal(result.as_numpy("Y"), x + 1)


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [
        ("gzip, deflate", "gzip"),
        ("br, deflate, gzip", "deflate"),
        ("deflate;q=0.5, GZIP ; q=0.8", "gzip"),
        ("gzip;q=x, deflate;q=0.1", "deflate"),
        ("gzip;q=0.5, identity", None),
        ("gzip;q=0", None),
        ("br, *", None),
        ("", None),
    ],
)
def test_the_reply_has_the_coding_that_the_client_prefers(server, accepted, coding):
    reply = exchange(server, post_infer("add_one", [1], f"Accept-Encoding: {accepted}"))
    assert reply.headers["Content-Encoding"] == coding
    unpack = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[coding]
    assert json.loads(unpack(reply.body))["outputs"][0]["data"] == [2]


def test_an_error_is_not_compressed(server):
    assert exchange(server, post_infer("batched", [1], "Accept-Encoding: gzip")).json()["error"]


@pytest.mark.parametrize(
    "body",
    [
        BODY,
        gzip.compress(BODY)[:-1],
        gzip.compress(BODY) + b"rest",
        gzip.compress(BODY.ljust(1 << 20))[:-9],
        gzip.compress(b"") * 5000,
    ],
    ids=len,
)
def test_a_damaged_body_is_refused_and_the_connection_lives(server, body):
    with Http(server.http) as client:
        reply = client.send(post(INFER, body, "Content-Encoding: gzip")).reply()
        assert reply.status == 400
        assert "Content-Encoding" in reply.json()["error"]
        assert client.send(post(INFER, BODY, "Content-Encoding: identity")).reply().y() == [2, 3]


def test_an_unknown_coding_is_told_the_known_ones(server):
    reply = exchange(server, post(INFER, BODY, "Content-Encoding: br"))
    assert (reply.status, reply.headers["Accept-Encoding"]) == (415, "gzip, deflate")


def test_clients_that_leave_during_compression_leak_nothing(server):
    large = gzip.compress(infer_json(range(300_000)), 1)
    for _ in range(3):
        with Http(server.http) as leaver:
            leaver.send(post(INFER, large, "Content-Encoding: gzip", "Accept-Encoding: gzip"))
    assert len(exchange(server, post(INFER, large, "Content-Encoding: gzip")).y()) == 300_000
    for held in ("pyruntime_pool_leased_bytes", "pyruntime_waiting_bytes"):
        wait_until(lambda held=held: server.metric(held) == 0)
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("seed", range(20))
def test_joined_members_inflate_to_exactly_the_limit_and_no_further(seed):
    draw = random.Random(seed)
    parts = [
        draw.randbytes(draw.choice([0, 1, 700, 65_536 - 23])) * draw.choice([1, 40])
        for _ in range(draw.randint(1, 3))
    ]
    plain = b"".join(parts) + b"."
    body = bytearray(b"".join(gzip.compress(part, 1) for part in [*parts, b"."]))
    assert inflated(body, len(plain)) == plain
    assert inflated(body, len(plain) - 1) is None
