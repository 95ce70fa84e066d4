"""The memory limit (--max-waiting-bytes), on every frontend."""

import contextlib
import gzip
import json
import queue
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from gates import Gate
from harness import (
    X_TO_Y,
    infer_inputs,
    serve,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)
from pipelines import write_pipelines
from tritonclient.utils import InferenceServerException
from wire import Http, Http2, infer_json, infer_message, post, post_infer

MIB = 1 << 20
LIMIT = 16 * MIB  # of which one model may hold 14
UNAVAILABLE = 14

# Sends X[0] responses of 1 MiB, and writes down how many it has sent.
FOUNTAIN = """
import os, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.sent = pathlib.Path(args["model_repository"], "sent")

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            count = int(pb_utils.get_input_tensor_by_name(request, "X").as_numpy()[0])
            for index in range(count):
                y = np.full(1 << 18, index, np.float32)
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]))
                os.truncate(self.sent, index + 1)
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

# Calls the fountain, and reads it once the file `closed` has gone. If X[1] is 0, it never does.
DRINKER = """
import pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.closed = pathlib.Path(args["model_repository"], "closed")

    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "X")
        call = pb_utils.InferenceRequest(
            model_name="fountain", inputs=[x], requested_output_names=["Y"]
        )
        responses = call.exec(decoupled=True)
        while self.closed.exists():
            time.sleep(0.002)
        read = responses if x.as_numpy()[1] else []
        ys = [one.output_tensors()[0].as_numpy()[0] for one in read if one.output_tensors()]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array(ys, np.float32))])]
"""

# Keeps each request open until one with X[0] == 0 ends them all.
HOLDER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    senders = []

    def execute(self, requests):
        for request in requests:
            self.senders.append(request.get_response_sender())
            while self.senders and request.inputs()[0].as_numpy()[0] == 0:
                self.senders.pop().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

WATCHED = """
steps: [{name: first}, {name: gated, inputs: [first], tensorMap: {first.outputs.Y: X}}]
output: {steps: [first]}
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    Gate(root, "gated").write()
    Gate(root, "stateful").write("sequence_batching { max_sequence_idle_microseconds: 600000000 }")
    write_model(root, "drinker", X_TO_Y, DRINKER)
    write_model(root, "fountain", X_TO_Y + "model_transaction_policy { decoupled: true }", FOUNTAIN)
    write_model(root, "holder", X_TO_Y + "model_transaction_policy { decoupled: true }", HOLDER)
    write_expression(root, "first", "x[:1].copy()")
    write_expression(root, "expand", "np.zeros(int(x[0]), np.float32)")
    write_chain(root, "swelling", ["expand", "gated", "first"])
    return root


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    graph = write_pipelines(tmp_path_factory.mktemp("graphs") / "all.yaml", {"watched": WATCHED})
    with serve(models, f"--max-waiting-bytes={LIMIT}", graph) as running:
        yield running


@pytest.fixture(scope="module")
def grpcio_server(models):
    with serve(models, f"--max-waiting-bytes={LIMIT}", "--grpc-transport=grpcio") as running:
        yield running


@pytest.fixture(autouse=True)
def everything_comes_back(server):
    yield
    wait_until(lambda: waiting(server) == 0)


def waiting(server, model=None):
    if model is None:
        return server.metric("pyruntime_waiting_bytes")
    return server.metric("pyruntime_model_waiting_bytes", model=model)


def mebibytes(count, first=1):
    return np.full(int(count * MIB) // 4, first, np.float32)


def post_binary(model, x):
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape}
    tensor["parameters"] = {"binary_data_size": x.nbytes}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    length = f"Inference-Header-Content-Length: {len(head)}"
    return post(f"/v2/models/{model}/infer", head + x.tobytes(), length)


def overloaded():
    return pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*--max-waiting-bytes")


@contextlib.contextmanager
def filled(server, gate):
    """Two requests hold 13 MiB of the gated model's 14, and must be answered afterwards."""
    with gate:
        admitted = [gate.start(server, mebibytes(6.5)), gate.enqueue(server, mebibytes(6.5, 2))]
        yield
    assert [one.result()["Y"][-1] for one in admitted] == [1, 2]


@contextlib.contextmanager
def streaming(server):
    """Yields `send`, and a function that gives the next result or error."""
    replies = queue.SimpleQueue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: replies.put(error or result))

        def send(model, x, **options):
            inputs = infer_inputs(tritonclient.grpc, {"X": np.asarray(x, np.float32)})
            client.async_stream_infer(model, inputs, **options)

        yield send, lambda: replies.get(timeout=60)


def test_excess_is_refused_while_other_models_and_admitted_work_go_on(grpc_server, gate):
    before = grpc_server.metric("pyruntime_overload_refusals", model="gated")
    with filled(grpc_server, gate):
        with overloaded():
            grpc_server.infer("gated", mebibytes(2))
        assert grpc_server.infer("first", mebibytes(2, 7))["Y"] == [7]
        assert grpc_server.answers("/v2/health/ready")
        assert grpc_server.metric("pyruntime_overload_refusals", model="gated") == before + 1
    wait_until(lambda: waiting(grpc_server) == 0)


def test_request_larger_than_the_limit_passes_alone_and_shuts_no_other_model_out(grpc_server, gate):
    with gate:
        large = gate.start(grpc_server, mebibytes(20))
        with overloaded():
            grpc_server.infer("gated", [1])
        assert grpc_server.infer("first", mebibytes(1))["Y"] == [1]
    assert large.result()["Y"].nbytes == 20 * MIB


def test_http_body_larger_than_the_limit_passes_alone(server):
    with Http(server.http) as client:
        for _ in range(2):
            assert client.send(post_binary("first", mebibytes(20))).reply().status == 200


def test_http_refuses_before_the_body_and_keeps_the_connection(server, gate):
    request = post_binary("gated", mebibytes(2))
    with filled(server, gate), Http(server.http) as client:
        reply = client.send(request[:200]).reply()
        assert reply.status == 503
        assert "for model 'gated'" in reply.json()["error"]
        assert client.send(request[200:] + post_infer("first", [3])).reply().y() == [3]


def test_http_refuses_a_client_that_waits_for_100_continue_and_closes(server, gate):
    head = f"POST /v2/models/gated/infer HTTP/1.1\r\nContent-Length: {2 * MIB}\r\n"
    with filled(server, gate), Http(server.http) as client:
        assert client.send(f"{head}Expect: 100-continue\r\n\r\n".encode()).reply().status == 503
        assert client.is_closed()


def test_chunked_compressed_and_short_bodies_count_for_what_they_become(server, gate):
    path = "/v2/models/gated/infer"
    padded = infer_json([1]) + b" " * (2 * MIB)
    head = f"POST {path} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    zeros = b",".join([b"0"] * 300_000)  # half the size of their tensor
    requests = [
        head + b"%x\r\n%b\r\n0\r\n\r\n" % (len(padded), padded),
        post(path, gzip.compress(padded), "Content-Encoding: gzip"),
        post(path, infer_json([7]).replace(b"[7]", b"[%b]" % zeros).replace(b"[1]", b"[300000]")),
        post("/v1/models/gated:predict", b'{"instances": [%b]}' % zeros),
    ]
    with filled(server, gate), Http(server.http) as client:
        assert [client.send(one).reply().status for one in requests] == [503] * 4


def test_tiny_requests_count_too(native_server, gate):
    with filled(native_server, gate), Http2(native_server.grpc) as client:
        streams = [client.call(infer_message("gated", [1])) for _ in range(300)]
        assert client.reply(streams[-1]).status()[0] == UNAVAILABLE


def test_length_prefix_reserves_nothing_until_it_is_admitted(native_server, gate):
    prefix = struct.pack(">BI", 0, 1 << 30)
    with filled(native_server, gate), Http2(native_server.grpc) as client:
        stream = client.open()
        client.h2.send_data(stream, prefix)
        client.sync()
        assert native_server.metric("pyruntime_pool_leased_bytes") < LIMIT
        client.h2.send_data(stream, infer_message("gated", np.zeros(2000))[5:])
        assert client.reply(stream).status()[0] == UNAVAILABLE


def test_stream_is_told_of_each_refusal_and_goes_on(grpc_server, gate):
    with filled(grpc_server, gate), streaming(grpc_server) as (send, receive):
        send("gated", mebibytes(2), request_id="refused")
        send("first", mebibytes(1, 5))
        assert "overloaded" in receive().message()
        assert receive().as_numpy("Y") == [5]


@pytest.mark.parametrize("length", [5000, 300_000])
def test_stream_outlives_the_refusal_of_a_request_with_long_parameters(grpc_server, gate, length):
    with filled(grpc_server, gate), streaming(grpc_server) as (send, receive):
        send("gated", mebibytes(2), parameters={"prompt": "a" * length})
        send("first", mebibytes(1, 5))
        assert "overloaded" in receive().message()
        assert receive().as_numpy("Y") == [5]


def test_stream_waits_for_its_own_requests_rather_than_be_refused(grpc_server):
    sizes = [3] * 10 + [20, 20, 0.001]
    with streaming(grpc_server) as (send, receive):
        for index, size in enumerate(sizes):
            send("gated", mebibytes(size, index))
        assert [receive().as_numpy("Y")[-1] for _ in sizes] == list(range(len(sizes)))


def test_request_far_larger_than_the_last_also_waits_for_its_stream(grpc_server, gate):
    with streaming(grpc_server) as (send, receive):
        with gate:
            send("gated", mebibytes(1))
            send("gated", mebibytes(20, 2))
            wait_until(gate.executions)
            for _ in range(20):  # meanwhile the second request reaches the server
                grpc_server.infer("first", [1])
        assert [receive().as_numpy("Y")[-1] for _ in range(2)] == [1, 2]


def test_large_request_does_not_wait_for_a_decoupled_one_that_stays_open(grpc_server):
    with streaming(grpc_server) as (send, receive):
        send("holder", [1])
        send("first", mebibytes(20, 5))
        send("holder", [0])
        assert receive().as_numpy("Y") == [5]


def test_refusal_on_a_stream_ends_its_sequence_so_that_the_model_sees_no_gap(grpc_server, models):
    gate = Gate(models, "stateful")
    with streaming(grpc_server) as (send, receive):
        with gate:
            send("stateful", [1], sequence_id=9, sequence_start=True)
            wait_until(gate.executions)
        assert receive().as_numpy("Y") == [1]
        with ThreadPoolExecutor() as others:  # another client waits for the slot, and holds memory
            whole = {"sequence_id": 10, "sequence_start": True, "sequence_end": True}
            other = others.submit(grpc_server.infer, "stateful", mebibytes(3, 7), **whole)
            wait_until(lambda: waiting(grpc_server, "stateful") > 3 * MIB)
            send("stateful", mebibytes(14, 2), sequence_id=9, parameters={"prompt": "a" * 5000})
            send("stateful", [3], sequence_id=9, sequence_end=True)
            assert "overloaded" in receive().message()
            assert isinstance(receive(), InferenceServerException)
            assert other.result()["Y"][0] == 7
    assert gate.executions() == [[1], [7]]


def test_sequence_that_is_sent_faster_than_it_runs_is_slowed_and_not_ended(grpc_server, models):
    gate = Gate(models, "stateful")
    with streaming(grpc_server) as (send, receive):
        with gate:
            for index in range(8):
                flags = {"sequence_start": index == 0, "sequence_end": index == 7}
                send("stateful", mebibytes(3, index), sequence_id=4, **flags)
            wait_until(lambda: waiting(grpc_server, "stateful") > 6 * MIB)
            assert grpc_server.infer("first", mebibytes(1))["Y"] == [1]
        assert [receive().as_numpy("Y")[0] for _ in range(8)] == list(range(8))


def test_stream_to_a_busy_model_is_still_read_for_the_end_that_frees_a_slot(grpc_server):
    with streaming(grpc_server) as (send, receive):
        send("stateful", [1], sequence_id=1, sequence_start=True)
        send("stateful", mebibytes(5, 2), sequence_id=2, sequence_start=True, sequence_end=True)
        send("unknown", [0])
        send("stateful", [3], sequence_id=1, sequence_end=True)
        assert [receive().as_numpy("Y")[0] for _ in range(2)] == [1, 2]
        assert "unknown" in receive().message()
        assert receive().as_numpy("Y") == [3]


def test_side_steps_that_lag_keep_no_caller_out(server, gate):
    with gate:
        for index in range(5):
            assert server.infer("watched", mebibytes(4, index))["Y"] == [index]
    wait_until(lambda: len(gate.executions()) == 5)


def test_tensors_between_steps_count_and_hold_later_runs_back(server, gate):
    floats = [MIB]  # 4 MiB of them
    server.infer("swelling", floats)
    with gate:
        runs = [gate.submit(server.infer, "swelling", floats) for _ in range(8)]
        line = "nv_inference_pending_request_count"
        wait_until(lambda: server.metric(line, model="swelling") == 5)
        wait_until(lambda: gate.waiting(server) == 2)
        assert 12 * MIB < waiting(server, "swelling") < 13 * MIB
        with overloaded():
            server.infer("swelling", mebibytes(3))
    assert [one.result()["Y"] for one in runs] == [[0]] * 8


@pytest.mark.parametrize("half_closes", [False, True])
def test_unread_answer_past_the_limit_is_dropped_once_others_use_the_server(server, half_closes):
    with Http(server.http) as idler:
        idler.send(post_binary("expand", np.array([10 * MIB], np.float32)))
        wait_until(lambda: waiting(server, "expand") >= 40 * MIB)
        if half_closes:
            idler.input.peek(1)
            idler.socket.shutdown(socket.SHUT_WR)
        wait_until(lambda: server.infer("expand", [1])["Y"] == [0] and waiting(server) == 0)
        with contextlib.suppress(ConnectionError):
            assert len(idler.input.read()) < 40 * MIB


def test_crowd_of_unread_answers_is_dropped_and_nobody_is_refused(server):
    with contextlib.ExitStack() as crowd:
        for _ in range(6):
            idler = crowd.enter_context(Http(server.http))
            idler.send(post_binary("expand", np.array([2 * MIB], np.float32)))
        wait_until(lambda: waiting(server, "expand") >= 8 * MIB)
        for _ in range(3):
            assert server.infer("expand", [1])["Y"] == [0]
            assert waiting(server) < 1.25 * LIMIT


def test_request_sent_behind_an_unread_answer_counts_while_it_waits(server):
    with Http(server.http) as client:
        client.send(post_binary("expand", np.array([3 * MIB], np.float32)))
        wait_until(lambda: waiting(server, "expand") >= 12 * MIB)  # more than the sockets hold
        ran = server.statistics("first").execution_count
        client.send(post_binary("first", mebibytes(2, 7)))
        wait_until(lambda: waiting(server, "first") >= 2 * MIB)
        assert server.statistics("first").execution_count == ran
        assert len(client.reply().body) > 12 * MIB
        assert client.reply().body.endswith(np.float32(7).tobytes())


def test_stalled_clients_are_dropped_when_others_are_short_of_memory(native_server):
    server = native_server
    with Http(server.http) as http, Http2(server.grpc) as sender, Http2(server.grpc) as reader:
        http.send(post_binary("first", mebibytes(5))[:1000])
        sending = sender.open()
        message = infer_message("gated", mebibytes(5))
        sender.h2.send_data(sending, message[:8000])
        sender.flush()
        reading = reader.call(infer_message("expand", [MIB]))
        reader.flush()
        wait_until(lambda: all(waiting(server, one) > MIB for one in ("first", "gated", "expand")))

        def have_been_dropped():
            with contextlib.suppress(InferenceServerException):
                server.infer("first", mebibytes(15))
            return waiting(server) == 0

        wait_until(have_been_dropped, 60)
        assert http.reply().status == 408
        assert sender.reply(sending).status()[0] == UNAVAILABLE
        assert reader.reply(reading).status()[0] == UNAVAILABLE


def test_a_long_pipeline_of_requests_is_answered_in_order(server, gate):
    requests = [post_infer("first", [n]) if n % 2 else post_infer("no", [n]) for n in range(1500)]
    with Http(server.http) as client, gate:
        sending = gate.submit(client.send, b"".join(requests))
        replies = [client.reply() for _ in requests]
        sending.result()
    assert [one.y() for one in replies[1::2]] == [[n] for n in range(1, 1500, 2)]
    assert {one.status for one in replies[::2]} == {404}


@pytest.mark.parametrize("reads", [True, False])
def test_stream_that_a_model_leaves_unread_waits_for_it(server, models, reads):
    sent = models / "fountain" / "sent"
    sent.write_bytes(b"")
    with Gate(models, "drinker") as gate:
        answer = gate.submit(server.infer, "drinker", [100, reads])
        wait_until(lambda: sent.stat().st_size >= 64)
        server.infer("first", [1])
        assert sent.stat().st_size < 80
    assert answer.result()["Y"].tolist() == list(range(100 if reads else 0))
    wait_until(lambda: sent.stat().st_size == 100)
