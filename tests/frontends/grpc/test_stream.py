"""ModelStreamInfer, on both transports."""

import contextlib
import queue
import signal
import struct

import grpc
import numpy as np
import pytest
from gates import Gate
from h2.settings import SettingCodes
from harness import X_TO_Y, infer_inputs, launch, serve, wait_until, write_expression, write_model
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException
from wire import Http2, framed, infer_message, is_refused

# For X = [count, size], sends `count` responses of `size` numbers, and then the final flag alone.
# With a third number, the response of that index is an error. The file `sent` grows by a byte each.
REPEATER = """
import pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.sent = open(pathlib.Path(args["model_repository"], "sent"), "ab", buffering=0)

    def execute(self, requests):
        for request in requests:
            count, size, *bad = map(int, pb_utils.get_input_tensor_by_name(request, "X").as_numpy())
            sender = request.get_response_sender()
            for i in range(count):
                if i in bad:
                    error = pb_utils.TritonError("a bad one", pb_utils.TritonError.NOT_FOUND)
                    sender.send(pb_utils.InferenceResponse(error=error))
                else:
                    y = pb_utils.Tensor("Y", np.full(size, i, np.float32))
                    sender.send(pb_utils.InferenceResponse([y]))
                self.sent.write(b".")
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def decoupled_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoupled")
    write_model(root, "repeat", X_TO_Y + "model_transaction_policy { decoupled: true }", REPEATER)
    write_expression(root, "add_one", "x + 1")
    Gate(root, "gated").write()
    return root


@pytest.fixture(scope="module", params=["native", "grpcio"])
def decoupled_server(request, decoupled_models):
    with serve(decoupled_models, f"--grpc-transport={request.param}") as running:
        yield running


def ask(model, x, request_id="", **flags):
    request = service_pb2.ModelInferRequest.FromString(infer_message(model, x)[5:])
    request.id = request_id
    for name, value in flags.items():
        request.parameters[name].bool_param = value
    return request


def y(reply):
    assert not reply.error_message
    return np.frombuffer(reply.infer_response.raw_output_contents[0], np.float32)


def is_final(reply):
    return reply.infer_response.parameters["triton_final_response"].bool_param


@contextlib.contextmanager
def open_stream(server, **options):
    """Gives a function that sends a request, or half-closes with None, and the replies."""
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        try:
            yield requests.put, stub.ModelStreamInfer(iter(requests.get, None), **options)
        finally:
            requests.put(None)


def converse(server, requests, **options):
    with open_stream(server, **options) as (send, replies):
        for request in [*requests, None]:
            send(request)
        return list(replies)


def split_replies(data):
    data, replies = memoryview(data), []
    while data:
        (size,) = struct.unpack(">xI", data[:5])
        replies.append(service_pb2.ModelStreamInferResponse.FromString(bytes(data[5 : 5 + size])))
        data = data[5 + size :]
    return replies


def test_tritonclient_streams(grpc_server):
    results = queue.SimpleQueue()
    with grpc_server.grpc_client() as client:
        client.start_stream(lambda result, error: results.put(error or result))
        inputs = infer_inputs(triton, {"X": np.float32([1, 2])})
        client.async_stream_infer("chain", inputs, request_id="first")
        result = results.get()
        client.stop_stream()
    assert result.as_numpy("Y").tolist() == [3, 4]
    assert result.get_response().id == "first"
    assert results.empty()


def test_more_requests_than_a_stream_holds_open_are_all_answered_in_order(grpc_server):
    with Http2(grpc_server.grpc) as client:
        data = b"".join(infer_message("add_one", [i]) for i in range(3000))
        reply = client.reply(client.call(data, "ModelStreamInfer"))
    assert reply.status()[0] == 0
    replies = split_replies(reply.data)
    assert [y(one)[0] for one in replies] == list(range(1, 3001))
    assert all(map(is_final, replies))


def test_messages_larger_than_the_flow_control_window_pass(grpc_server):
    inputs = [np.random.default_rng(n).random(n, np.float32) for n in (3_000_001, 1, 2_500_002)]
    replies = converse(grpc_server, [ask("add_one", x) for x in inputs])
    for x, reply in zip(inputs, replies, strict=True):
        np.testing.assert_array_equal(y(reply), x + 1)
    np.testing.assert_array_equal(grpc_server.infer("add_one", inputs[0])["Y"], inputs[0] + 1)


def test_a_stream_with_no_request_ends_well(grpc_server):
    assert converse(grpc_server, []) == []


def test_later_requests_run_at_once_but_answer_in_turn(grpc_server, gate):
    done = grpc_server.statistics("add_one").inference_count
    with open_stream(grpc_server) as (send, replies):
        with gate:
            for model in ("gated", "unknown", "add_one"):
                send(ask(model, [1], model))
            send(None)
            wait_until(lambda: grpc_server.statistics("add_one").inference_count == done + 1)
        assert [one.infer_response.id for one in replies] == ["gated", "unknown", "add_one"]


def test_an_error_names_its_request_and_leaves_the_stream_open(grpc_server):
    bad_type, complaint = ask("add_one", [1], "type"), ask("complainer", [1], "model")
    bad_type.inputs[0].datatype = "FP99"
    complaint.inputs[0].datatype = "BYTES"
    complaint.raw_input_contents[0] = struct.pack("<I", 4) + b"ouch"
    requests = [ask("nobody", [1], "name"), bad_type, complaint, ask("add_one", [1], "good")]
    *errors, good = converse(grpc_server, requests)
    expected = {"name": "Request for unknown model", "type": "FP99", "model": "ouch"}
    for reply, (request_id, text) in zip(errors, expected.items(), strict=True):
        assert reply.infer_response.id == request_id
        assert text in reply.error_message
        assert is_final(reply)
    assert y(good) == [2]


def test_a_message_that_is_not_protobuf_fails_alone(grpc_server):
    with Http2(grpc_server.grpc) as client:
        data = framed(b"\x0a\x7fcut") + infer_message("add_one", [1])
        bad, good = split_replies(client.reply(client.call(data, "ModelStreamInfer")).data)
    assert "malformed protobuf" in bad.error_message
    assert y(good) == [2]


def test_a_stream_that_ends_inside_a_message_is_an_invalid_argument(native_server):
    with Http2(native_server.grpc) as client:
        reply = client.reply(client.call(framed(b"four")[:-1], "ModelStreamInfer"))
    assert reply.status() == (3, "the request ended after 3 of its message's 4 bytes")


def test_triton_grpc_error_makes_the_first_error_the_status(grpc_server):
    with open_stream(grpc_server, metadata=[("triton_grpc_error", "true")]) as (send, replies):
        for model in ("add_one", "nobody", "add_one"):
            send(ask(model, [1]))
        assert y(next(replies)) == [2]
        with pytest.raises(grpc.RpcError) as caught:
            next(replies)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert "nobody" in caught.value.details()


def test_a_client_that_does_not_read_is_no_longer_read(native_server):
    count, done = 3000, native_server.statistics("expand").inference_count
    with Http2(native_server.grpc) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        stream = client.call(infer_message("expand", [1000]) * count, "ModelStreamInfer")
        client.sync()
        wait_until(lambda: native_server.statistics("expand").inference_count > done)
        native_server.infer("expand", [1])  # which runs after all that the stream has submitted
        assert native_server.statistics("expand").inference_count - done < count / 2
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 20})
        assert len(split_replies(client.reply(stream).data)) == count


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_shutdown_answers_a_streams_requests_and_then_ends_it(tmp_path, transport):
    gate = Gate(tmp_path, "gated").write()
    with launch(tmp_path, f"--grpc-transport={transport}") as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with open_stream(server) as (send, replies):
            with gate:
                send(ask("gated", [1]))
                wait_until(gate.executions)
                send(ask("gated", [2]))
                wait_until(lambda: gate.waiting(server) == 1)
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: is_refused(server.grpc))
            assert [y(next(replies)), y(next(replies))] == [[1], [2]]
            with pytest.raises(grpc.RpcError) as caught:
                next(replies)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(30) == 0


def test_a_decoupled_request_gets_any_number_of_responses(decoupled_server):
    counts = {"three": 3, "none": 0, "many": 500}
    replies = converse(decoupled_server, [ask("repeat", [n, 1], k) for k, n in counts.items()])
    for request_id, count in counts.items():
        own = [one for one in replies if one.infer_response.id == request_id]
        assert [y(one)[0] for one in own] == list(range(count))
    assert not any(map(is_final, replies))


def test_the_empty_final_response_comes_when_asked_for(decoupled_server):
    request = ask("repeat", [2, 1], "id", triton_enable_empty_final_response=True)
    replies = converse(decoupled_server, [request])
    assert list(map(is_final, replies)) == [False, False, True]
    last = replies[-1].infer_response
    assert (last.id, last.model_name, len(last.outputs)) == ("id", "repeat", 0)


def test_a_decoupled_error_is_followed_by_further_responses(decoupled_server):
    first, bad, last = converse(decoupled_server, [ask("repeat", [3, 1, 1], "id")])
    assert (y(first), y(last)) == ([0], [2])
    assert "a bad one" in bad.error_message
    assert (bad.infer_response.id, is_final(bad)) == ("id", False)


def test_decoupled_responses_do_not_wait_for_earlier_requests(decoupled_server, decoupled_models):
    with open_stream(decoupled_server) as (send, replies):
        with Gate(decoupled_models, "gated"):
            send(ask("gated", [7]))
            send(ask("repeat", [1, 1]))
            assert y(next(replies)) == [0]
        assert y(next(replies)) == [7]


def test_a_client_that_does_not_read_pauses_the_sender(decoupled_server, decoupled_models):
    sent = decoupled_models / "repeat" / "sent"
    count, before = 1000, sent.stat().st_size
    with Http2(decoupled_server.grpc) as client:
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
        stream = client.call(infer_message("repeat", [count, 10_000]), "ModelStreamInfer")
        client.sync()
        wait_until(lambda: sent.stat().st_size > before)
        for _ in range(100):  # each of which would let an unpaused sender go on
            decoupled_server.infer("add_one", [1])
        assert sent.stat().st_size - before < count / 2
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 24})
        client.h2.increment_flow_control_window(1 << 24)
        replies = split_replies(client.reply(stream).data)
    assert [y(one)[0] for one in replies] == list(range(count))


def test_a_paused_sender_goes_on_when_its_client_leaves(decoupled_server, decoupled_models):
    sent = decoupled_models / "repeat" / "sent"
    before = sent.stat().st_size
    with Http2(decoupled_server.grpc) as client:
        client.call(infer_message("repeat", [500, 100_000]), "ModelStreamInfer")
        client.flush()
        wait_until(lambda: sent.stat().st_size > before + 4)
    assert len(converse(decoupled_server, [ask("repeat", [1, 1])])) == 1


def test_a_unary_call_to_a_decoupled_model_is_unimplemented(decoupled_server):
    with pytest.raises(InferenceServerException, match="decoupled") as caught:
        decoupled_server.infer("repeat", [1, 1])
    assert caught.value.status() == str(grpc.StatusCode.UNIMPLEMENTED)
