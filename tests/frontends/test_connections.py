"""Pings, the age of a gRPC connection, and clients that vanish."""

import contextlib
import ctypes
import socket
import struct

import h2.events
import psutil
import pytest
from harness import serve, wait_until, write_expression
from wire import Http, Http2, infer_message, post_infer

from pyruntime import _core

ENHANCE_YOUR_CALM = 11
PING, GOAWAY = 6, 7


@pytest.fixture(scope="module", params=["native", "grpcio"])
def transport(request):
    if request.param == "native" and not hasattr(_core, "GrpcSession"):
        pytest.skip("built without libnghttp2")
    return f"--grpc-transport={request.param}"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_expression(root, "add_one", "x + 1")
    write_expression(root, "expand", "np.zeros(int(x[0]), np.float32)")
    write_expression(root, "slow", "time.sleep(int(x[0])) or x")
    return root


@pytest.fixture(scope="module")
def pinging_server(repository, transport):
    flags = [
        "--grpc-keepalive-time=100",
        "--grpc-keepalive-timeout=2000",
        "--grpc-http2-min-recv-ping-interval-without-data=60000",
        "--grpc-http2-max-ping-strikes=5",
    ]
    with serve(repository, transport, *flags) as running:
        yield running


def frames_until_closed(client):
    """Each frame's type and payload. The client answers none."""
    data = b""
    with contextlib.suppress(ConnectionError):
        while piece := client.socket.recv(1 << 20):
            data += piece
    frames = []
    while data:
        end = 9 + int.from_bytes(data[:3], "big")
        frames.append((data[3], data[9:end]))
        data = data[end:]
    return frames


def vanish(connection):
    """From now on its packets are lost, as when a host loses power."""
    attach_filter = 26
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
    connection.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def is_held(server, connection):
    held = psutil.Process(server.process.pid).net_connections()
    return connection.getsockname() in [one.raddr for one in held]


def test_client_that_answers_pings_keeps_its_call(pinging_server):
    with Http2(pinging_server.grpc) as client:
        stream = client.open()
        pings = 0
        while pings < 4:
            pings += sum(isinstance(one, h2.events.PingReceived) for one in client._receive())
        client.h2.send_data(stream, infer_message("add_one", [1]), end_stream=True)
        assert client.reply(stream).y() == [2]


def test_client_that_answers_no_ping_is_closed(pinging_server):
    with Http2(pinging_server.grpc) as client:
        client.open("ModelStreamInfer")
        client.flush()
        assert PING in dict(frames_until_closed(client))


def test_client_that_pings_too_often_is_sent_away(pinging_server):
    with Http2(pinging_server.grpc) as client:
        for _ in range(8):
            client.h2.ping(bytes(8))
        client.flush()
        goodbye = dict(frames_until_closed(client))[GOAWAY]
        assert goodbye[4:] == struct.pack(">I", ENHANCE_YOUR_CALM) + b"too_many_pings"


def test_clients_may_ping_as_they_like_by_default(grpc_server):
    with Http2(grpc_server.grpc) as client:
        for _ in range(10):
            client.sync()
        assert client.reply(client.call(infer_message("add_one", [1]))).y() == [2]


def test_old_connection_finishes_its_calls_within_the_grace(repository, transport):
    flags = "--grpc-max-connection-age=300", "--grpc-max-connection-age-grace=3000"
    with serve(repository, transport, *flags) as server, Http2(server.grpc) as endless:
        endless.open("ModelStreamInfer")
        endless.flush()
        assert server.infer("slow", [1])["Y"] == [1]
        assert GOAWAY in dict(frames_until_closed(endless))


def test_vanished_clients_do_not_hold_shutdown(repository, transport):
    """Leaving `serve` stops the server, which must exit with 0."""
    with (
        contextlib.ExitStack() as clients,
        serve(repository, transport, keeps_tensors=True) as server,
    ):
        idle, asking = (clients.enter_context(Http(server.http)) for _ in range(2))
        channel, streaming = (clients.enter_context(Http2(server.grpc)) for _ in range(2))
        assert idle.send(post_infer("add_one", [1])).reply().y() == [2]
        streaming.open("ModelStreamInfer")
        streaming.sync()
        asking.send(post_infer("expand", [2_000_000])).input.peek()
        for client in (idle, asking, channel, streaming):
            vanish(client.socket)


def test_vanished_clients_are_noticed_by_default(native_server, gate):
    server = native_server
    with (
        Http(server.http) as idle,
        Http(server.http) as asking,
        Http2(server.grpc) as streaming,
        Http(server.http) as unhurried,
    ):
        unhurried.send(post_infer("expand", [1_000_000])).input.peek()
        assert idle.send(post_infer("add_one", [1])).reply().y() == [2]
        streaming.open("ModelStreamInfer")
        streaming.sync()
        gone = [client.socket for client in (idle, asking, streaming)]
        with gate:
            asking.send(post_infer("gated", [1]))
            wait_until(gate.executions)
            for connection in gone:
                vanish(connection)
        wait_until(lambda: not any(is_held(server, one) for one in gone), 90)
        assert len(unhurried.reply().y()) == 1_000_000
