"""The bounds on HTTP/2 frames that cost a client little. Each test sends a fixed number."""

import struct

import pytest
from wire import Http2, infer_message

HEADERS, RESET, GOAWAY, WINDOW_UPDATE, CONTINUATION = 1, 3, 7, 8, 9
END_HEADERS = 4


def frame(kind, stream, payload=b"", flags=0, size=None):
    length = (len(payload) if size is None else size).to_bytes(3, "big")
    return length + struct.pack(">BBI", kind, flags, stream) + payload


def is_cut_off(client, data):
    try:
        client.socket.sendall(data)
        while client.socket.recv(1 << 16):
            pass
    except ConnectionError:
        pass
    except TimeoutError:
        return False
    return True


def last_stream_of_goaway(client):
    """The server's frames are read raw, because h2 takes none after a GOAWAY."""
    client.flush()
    with client.socket.makefile("rb") as frames:
        while (head := frames.read(9))[3] != GOAWAY:
            frames.read(int.from_bytes(head[:3], "big"))
        return int.from_bytes(frames.read(4), "big")


def repeated_header(count):
    """4,000 bytes that enter HPACK's table, and then one byte for each repeat."""
    request = b"\x83\x86\x84\x01\x01t"
    return request + b"\x40\x03x-a\x7f\xa1\x1e" + b"v" * 4000 + b"\xbe" * count


@pytest.mark.parametrize(
    "data",
    [
        frame(HEADERS, 1, b"\x83") + frame(CONTINUATION, 1) * 9,
        frame(HEADERS, 1, size=(256 << 10) + 1),
        frame(HEADERS, 1, repeated_header(100), END_HEADERS),
    ],
    ids=["continuations", "declared-size", "decompressed-size"],
)
def test_headers_past_a_limit_end_only_their_connection(native_server, data):
    with Http2(native_server.grpc) as bystander, Http2(native_server.grpc) as client:
        assert is_cut_off(client, data)
        assert bystander.reply(bystander.call(infer_message("add_one", [1]))).y() == [2]


def test_large_metadata_within_the_limit_is_served(native_server):
    metadata = {f"x-{index}": "v" * 30_000 for index in range(4)}
    with Http2(native_server.grpc) as client:
        for _ in range(3):
            stream = client.call(infer_message("add_one", [1]), headers=metadata)
            assert client.reply(stream).y() == [2]


@pytest.mark.parametrize("is_provoked", [False, True])
def test_a_burst_of_resets_is_told_to_go_away(native_server, is_provoked):
    with Http2(native_server.grpc) as client:
        kept = client.open()  # it keeps the connection open
        for _ in range(3000):
            stream = client.open()
            sent = client.h2.data_to_send()
            client.h2.reset_stream(stream)
            reset = client.h2.data_to_send()
            overflow = frame(WINDOW_UPDATE, stream, b"\x7f\xff\xff\xff")
            client.socket.sendall(sent + (overflow if is_provoked else reset))
        assert kept <= last_stream_of_goaway(client) <= stream


def test_a_client_that_goes_on_resetting_is_cut_off(native_server):
    with Http2(native_server.grpc) as client:
        client.open()
        stream = client.open()
        client.sync()
        assert is_cut_off(client, frame(RESET, stream, bytes(4)) * 20_000)
    assert native_server.infer("add_one", [1])["Y"] == [2]
