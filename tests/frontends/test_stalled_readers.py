"""A client that does not read its answers slows only itself."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model
from tritonclient.grpc import service_pb2
from wire import Http, Http2, fetch, framed, infer_json, infer_message, post

MIB = 1 << 20
LIMIT = 64 * MIB
FLOATS = MIB // 4  # in an answer, of which the limit holds 64
ASKED = 192

# Sends X[1] responses of X[0] floats, from `execute` itself.
FOUNTAIN = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            size, count = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            for _ in range(int(count)):
                y = pb_utils.Tensor("Y", np.zeros(int(size), np.float32))
                sender.send(pb_utils.InferenceResponse([y]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in {
        "expand": "",
        "ordered": "dynamic_batching { preserve_ordering: true }",
        "narrow": "dynamic_batching { default_queue_policy { max_queue_size: 4 } }",
        "one_slot": "sequence_batching { max_sequence_idle_microseconds: 600000000 }",
        "stateful": "instance_group { count: 2 } "
        "sequence_batching { max_sequence_idle_microseconds: 600000000 }",
    }.items():
        write_expression(root, name, "np.zeros(int(x[0]), np.float32)", X_TO_Y + config)
    write_expression(root, "same", "x")
    write_chain(root, "chain", ["same", "expand"])
    Gate(root, "held").write()
    write_expression(root, "first", "x[:1].copy()")
    write_chain(root, "swelling", ["expand", "held", "first"])
    write_model(root, "fountain", X_TO_Y + "model_transaction_policy { decoupled: true }", FOUNTAIN)
    return root


@pytest.fixture(scope="module")
def server(models):
    with serve(models, f"--max-waiting-bytes={LIMIT}") as running:
        yield running


@pytest.fixture(scope="module")
def grpcio_server(models):
    with serve(models, f"--max-waiting-bytes={LIMIT}", "--grpc-transport=grpcio") as running:
        yield running


def waiting(server):
    return server.metric("pyruntime_waiting_bytes")


def ask_on_stream(client, messages):
    stream = client.open("ModelStreamInfer")
    for message in messages:
        client.h2.send_data(stream, message)
    client.h2.end_stream(stream)
    client.flush()
    return stream


def assert_serves_others(server, model, most_bytes=LIMIT / 2, **options):
    """Each of these comes behind what was asked before, and none may be refused."""
    wait_until(lambda: waiting(server) > MIB)
    for _ in range(20):
        assert server.infer(model, [FLOATS], **options)["Y"].size == FLOATS
        assert waiting(server) < most_bytes


@pytest.mark.parametrize("model", ["expand", "ordered", "chain"])
def test_unread_stream_waits_alone_though_its_client_comes_back_at_once(grpc_server, model):
    most_bytes = 1.25 * LIMIT if model == "chain" else LIMIT / 2
    for is_last in (False, False, True):
        with Http2(grpc_server.grpc) as client:
            stream = ask_on_stream(client, [infer_message(model, [FLOATS])] * ASKED)
            assert_serves_others(grpc_server, model, most_bytes)
            if is_last and model == "expand":
                reply = client.reply(stream)
                assert (reply.status()[0], len(reply.data) // MIB) == (0, ASKED)
    wait_until(lambda: waiting(grpc_server) == 0)


def test_unread_calls_wait_alone_though_their_client_comes_back_at_once(grpc_server):
    for is_last in (False, False, True):
        with Http2(grpc_server.grpc) as client:
            calls = [client.call(infer_message("expand", [FLOATS])) for _ in range(80)]
            client.flush()
            assert_serves_others(grpc_server, "expand")
            if is_last:
                assert {client.reply(call).y().size for call in calls} == {FLOATS}
    wait_until(lambda: waiting(grpc_server) == 0)


def test_unread_sequence_waits_alone(grpc_server):
    request = service_pb2.ModelInferRequest.FromString(infer_message("stateful", [FLOATS])[5:])
    request.parameters["sequence_id"].int64_param = 1
    messages = []
    for index in range(80):
        request.parameters["sequence_start"].bool_param = index == 0
        request.parameters["sequence_end"].bool_param = index == 79
        messages.append(framed(request.SerializeToString()))
    with Http2(grpc_server.grpc) as client:
        stream = ask_on_stream(client, messages)
        whole = {"sequence_id": 2, "sequence_start": True, "sequence_end": True}
        assert_serves_others(grpc_server, "stateful", **whole)
        reply = client.reply(stream)
        assert (reply.status()[0], len(reply.data) // MIB) == (0, 80)


def pending(server, model):
    return server.metric("nv_inference_pending_request_count", model=model)


def test_calls_of_a_client_that_does_not_read_keep_to_the_queues_size(native_server):
    server = native_server

    def refused():
        return server.statistics("narrow").inference_stats.fail.count

    with Http2(server.grpc) as client:
        client.call(infer_message("narrow", [8 * FLOATS]))
        client.flush()
        wait_until(lambda: waiting(server) > 4 * MIB)
        calls = [client.call(infer_message("narrow", [1])) for _ in range(20)]
        client.flush()
        wait_until(lambda: pending(server, "narrow") + refused() == 20)
        assert pending(server, "narrow") == 4
        assert server.infer("narrow", [1])["Y"].size == 1
        assert [client.reply(call).status()[0] for call in calls] == [0] * 4 + [14] * 16
    wait_until(lambda: waiting(server) == 0)


def test_unread_sequence_gives_up_its_slot_though_its_client_starts_another(native_server):
    server = native_server
    whole = {"sequence_id": 2, "sequence_start": True, "sequence_end": True}

    def step(sequence, floats, starts=False):
        request = service_pb2.ModelInferRequest.FromString(infer_message("one_slot", [floats])[5:])
        request.parameters["sequence_id"].int64_param = sequence
        request.parameters["sequence_start"].bool_param = starts
        return framed(request.SerializeToString())

    with ThreadPoolExecutor(1) as others, Http2(server.grpc) as client:
        stream = client.open("ModelStreamInfer")
        client.h2.send_data(stream, step(1, 1, starts=True))
        client.flush()
        wait_until(lambda: server.statistics("one_slot").execution_count)
        other = others.submit(server.infer, "one_slot", [1], client_timeout=30, **whole)
        wait_until(lambda: pending(server, "one_slot") == 1)
        client.call(step(3, 1, starts=True))
        client.h2.send_data(stream, step(1, 8 * FLOATS))
        client.flush()
        wait_until(lambda: waiting(server) > 4 * MIB)
        client.h2.send_data(stream, step(1, 1))
        client.flush()
        assert other.result()["Y"].size == 1
    wait_until(lambda: waiting(server) == 0)


def test_unread_http_answer_larger_than_the_limit_keeps_no_other_client_out(server):
    body = infer_json([80 * FLOATS], parameters={"binary_data_output": True})
    for _ in range(2):
        with Http(server.http) as client:
            client.send(post("/v2/models/expand/infer", body)).input.peek()
            assert fetch(server.http, "/v2/models/expand/infer", infer_json([1])).y() == [0]
        wait_until(lambda: waiting(server) == 0)


def generate(count):
    return post("/v2/models/fountain/generate_stream", b'{"X": [%d, %d]}' % (FLOATS, count))


@contextlib.contextmanager
def unread_fountain(server, protocol, count):
    if protocol == "http":
        with Http(server.http) as client:
            client.send(generate(count)).input.peek()
            yield lambda: client.reply().body.count(b"data: ")
    else:
        with Http2(server.grpc) as client:
            stream = ask_on_stream(client, [infer_message("fountain", [FLOATS, count])])
            wait_until(lambda: waiting(server) > MIB)
            yield lambda: len(client.reply(stream).data) // MIB


@pytest.mark.parametrize("protocol", ["http", "native", "grpcio"])
def test_unread_responses_do_not_keep_a_decoupled_models_instance(request, protocol):
    server = request.getfixturevalue("server" if protocol == "http" else f"{protocol}_server")

    def another_is_served():
        return fetch(server.http, "/v2/models/fountain/generate", b'{"X": [2, 1]}').status == 200

    with unread_fountain(server, protocol, 15) as count_responses:
        assert another_is_served()
        assert count_responses() == 15
    with unread_fountain(server, protocol, 10_000):
        assert another_is_served()
        assert waiting(server) < LIMIT
    wait_until(lambda: waiting(server) == 0)


def test_answers_that_wait_for_an_earlier_one_of_their_stream_are_bounded(grpc_server, models):
    with Http2(grpc_server.grpc) as client:
        first = infer_message("held", [1])
        with Gate(models, "held"):
            stream = ask_on_stream(client, [first] + [infer_message("expand", [FLOATS])] * 80)
            assert_serves_others(grpc_server, "expand")
        reply = client.reply(stream)
        assert (reply.status()[0], len(reply.data) // MIB) == (0, 80)


def test_requests_that_grow_unlike_earlier_ones_stay_within_the_limit(native_server, models):
    server, gate = native_server, Gate(models, "held")
    server.infer("swelling", [1])
    with Http2(server.grpc) as client:
        with gate:
            calls = [client.call(infer_message("swelling", [FLOATS])) for _ in range(ASKED)]
            client.flush()
            wait_until(lambda: waiting(server) > LIMIT / 2)
            server.infer("expand", [1])  # it comes behind all of theirs
            assert waiting(server) <= LIMIT
        assert {client.reply(call).y().size for call in calls} == {1}
