"""gRPC on the wire."""

import random
import struct

import numpy as np
import pytest
from h2.settings import SettingCodes
from harness import wait_until
from wire import SERVICE, Http2, connect, framed, infer_message

INVALID_ARGUMENT, DEADLINE_EXCEEDED, UNIMPLEMENTED = 3, 4, 12


def test_calls_sent_together_each_get_their_own_answer(grpc_server):
    with Http2(grpc_server.grpc) as client:
        streams = [client.call(infer_message("chain", [i])) for i in range(200)]
        assert [client.reply(stream).y()[0] for stream in streams] == list(range(2, 202))


def test_a_slow_call_does_not_hold_up_its_connection(grpc_server, gate):
    with Http2(grpc_server.grpc) as client:
        with gate:
            slow = client.call(infer_message("gated", [7]))
            assert client.reply(client.call(infer_message("add_one", [1]))).y() == [2]
        assert client.reply(slow).y() == [7]


@pytest.mark.parametrize("seed", range(6))
def test_interleaved_messages_survive_any_framing(native_server, seed):
    chance = random.Random(seed)
    with Http2(native_server.grpc) as client:
        inputs, unsent = {}, {}
        for size in (1, 50_001, 300_002, 400_003):
            stream = client.open()
            inputs[stream] = np.random.default_rng(size).random(size, np.float32)
            unsent[stream] = infer_message("add_one", inputs[stream])
        while unsent:
            stream = chance.choice(list(unsent))
            size = chance.choice([0, 1, 3, 16_384, 70_000, 600_000])
            piece, rest = unsent[stream][:size], unsent.pop(stream)[size:]
            client.h2.send_data(stream, piece, not rest, chance.choice([None, None, None, 9]))
            if rest:
                unsent[stream] = rest
        data = client.h2.data_to_send()
        while data:
            size = chance.choice([1, 7, 5_000, 100_000, 900_000])
            client.socket.sendall(data[:size])
            data = data[size:]
        for stream, x in inputs.items():
            np.testing.assert_array_equal(client.reply(stream).y(), x + 1)


def test_a_large_raw_input_reaches_the_model_uncopied(native_server):
    before = native_server.metric("pyruntime_copied_bytes", model="add_one")
    native_server.infer("add_one", np.zeros(150_527), request_id="odd")
    assert native_server.metric("pyruntime_copied_bytes", model="add_one") == before


def test_replies_wait_for_a_client_that_is_not_reading(grpc_server):
    size, done = 2_000_000, grpc_server.statistics("expand").inference_count
    with Http2(grpc_server.grpc) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
        client.h2.increment_flow_control_window(1 << 30)
        streams = [client.call(infer_message("expand", [size + i])) for i in range(3)]
        client.flush()
        wait_until(lambda: grpc_server.statistics("expand").inference_count == done + 3)
        for i, stream in enumerate(streams):
            np.testing.assert_array_equal(client.reply(stream).y(), np.arange(size + i))


@pytest.mark.parametrize("how", ["reset", "disconnect", "deadline"])
@pytest.mark.parametrize(("method", "count"), [("ModelInfer", 1), ("ModelStreamInfer", 3)])
def test_no_request_of_an_abandoned_call_runs(grpc_server, gate, method, count, how):
    with gate, Http2(grpc_server.grpc) as client:
        running = gate.start(grpc_server, [1])
        headers = {"grpc-timeout": "30m"} if how == "deadline" else {}
        stream = client.open(method, headers)
        client.h2.send_data(stream, infer_message("gated", [2]) * count, method == "ModelInfer")
        client.flush()
        if how == "deadline":
            reply = client.reply(stream)
            # grpcio may reset the stream instead, and leave the status to the client.
            assert reply.headers.get(b"grpc-status", b"4") == b"%d" % DEADLINE_EXCEEDED
        else:
            wait_until(lambda: gate.waiting(grpc_server) == count)
            if how == "reset":
                client.h2.reset_stream(stream)
                client.flush()
            else:
                client.socket.close()
        wait_until(lambda: gate.waiting(grpc_server) == 0)
    assert running.result()["Y"] == [1]
    grpc_server.infer("gated", [3])
    assert gate.executions() == [[1], [3]]


def test_the_server_itself_reports_a_passed_deadline(native_server, gate):
    with gate, Http2(native_server.grpc) as client:
        gate.start(native_server, [1])
        stream = client.call(infer_message("gated", [2]), headers={"grpc-timeout": "5m"})
        assert client.reply(stream).status()[0] == DEADLINE_EXCEEDED


def test_the_longest_deadline_does_not_overflow(grpc_server):
    with Http2(grpc_server.grpc) as client:
        stream = client.call(infer_message("add_one", [1]), headers={"grpc-timeout": "99999999H"})
        assert client.reply(stream).y() == [2]


def test_a_client_that_leaves_mid_message_leaks_nothing(native_server):
    with Http2(native_server.grpc) as client:
        client.h2.send_data(client.open(), infer_message("add_one", np.zeros(500_000))[:900_000])
        client.sync()
        assert native_server.metric("pyruntime_pool_leased_bytes") > 0
    wait_until(lambda: native_server.metric("pyruntime_pool_leased_bytes") == 0)


def test_an_unsupported_method_is_refused_before_any_message(grpc_server):
    with Http2(grpc_server.grpc) as client:
        reply = client.reply(client.open("Invented"))
    assert reply.status() == (UNIMPLEMENTED, f"method {SERVICE}Invented is not supported")


@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata"])
@pytest.mark.parametrize("data", [framed(b"\x0a\x7fcut"), b""])
def test_a_broken_or_missing_message_is_an_invalid_argument(grpc_server, method, data):
    with Http2(grpc_server.grpc) as client:
        assert client.reply(client.call(data, method)).status()[0] == INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("data", "headers", "explanation"),
    [
        (framed(b"four")[:-1], {}, "after 3 of its message's 4 bytes"),
        (framed(b"") * 2, {}, "takes one message"),
        (struct.pack(">BI", 0, 2**31), {}, "the limit is 2147483647"),
        (framed(b""), {"grpc-timeout": "soon"}, "grpc-timeout is 'soon'"),
        (framed(b""), {"content-type": "text/plain"}, "application/grpc"),
    ],
)
def test_bad_framing_fails_only_its_own_call(native_server, data, headers, explanation):
    with Http2(native_server.grpc) as client:
        code, message = client.reply(client.call(data, headers=headers)).status()
        assert code == INVALID_ARGUMENT
        assert explanation in message
        assert client.reply(client.call(infer_message("add_one", [1]))).y() == [2]


def test_http_1_on_the_grpc_port_is_disconnected(native_server):
    with connect(native_server.grpc) as client:
        client.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert b"HTTP/1.1" not in client.makefile("rb").read()
