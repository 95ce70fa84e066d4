"""Traces exported over OTLP to a collector on loopback."""

import contextlib
import http.server
import json
import threading
import time

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import free_ports, infer_inputs, launch, serve, wait_until, write_expression
from inference_graphs import predict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tritonclient.utils import InferenceServerException

CLIENT_SPAN = "00f067aa0ba902b7"
ZEROS = {"X": np.zeros(1, np.float32)}


class Collector(http.server.HTTPServer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for export in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.resource = attributes(export.resource)
                self.server.batches.append([s for one in export.scope_spans for s in one.spans])
            self.send_response(200)
            self.end_headers()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.batches = []

    def spans(self):
        return [span for batch in list(self.batches) for span in batch]

    def trace(self, trace_id, size):
        def whole():
            spans = [span for span in self.spans() if span.trace_id.hex() == trace_id]
            return len(spans) >= size and spans

        return wait_until(whole)


@contextlib.contextmanager
def collecting():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,)).start()
        try:
            yield collector
        finally:
            collector.shutdown()


def flags(port, *settings):
    url = f"opentelemetry,url=127.0.0.1:{port}/v1/traces"
    settings = ("mode=opentelemetry", "level=TIMESTAMPS", url, *settings)
    return [f"--trace-config={one}" for one in settings]


def attributes(message):
    return {
        one.key: getattr(one.value, one.value.WhichOneof("value")) for one in message.attributes
    }


def tree(spans, parent=CLIENT_SPAN):
    """Such as "a(b c)", in the order of time."""
    children = [span for span in spans if span.parent_span_id.hex() == parent]
    children.sort(key=lambda span: span.start_time_unix_nano)
    return " ".join(
        f"{s.name}({tree(spans, s.span_id.hex())})".removesuffix("()") for s in children
    )


@pytest.fixture
def trace_id():
    return np.random.default_rng().bytes(16).hex()


@pytest.fixture
def headers(trace_id):
    return {"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-01", "tracestate": "vendor=x"}


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(repository, collector):
    settings = flags(
        collector.server_port,
        "rate=0",
        "opentelemetry,resource=service.version=a=1",
        "opentelemetry,bsp_schedule_delay=10",
        "opentelemetry,bsp_max_export_batch_size=4",
    )
    with serve(repository, *settings, env={"OTEL_RESOURCE_ATTRIBUTES": "zone=b"}) as server:
        yield server


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_a_clients_trace_gains_a_span_for_each_step(server, collector, protocol, trace_id, headers):
    before = time.time_ns()
    connect = server.http_client if protocol is tritonclient.http else server.grpc_client
    with connect() as client:
        client.infer("outer", infer_inputs(protocol, ZEROS), headers=headers, request_id="r")
    spans = collector.trace(trace_id, 9)
    step = "add_one(compute)"
    assert tree(spans) == f"InferRequest(outer(inner({step} {step}) {step}))"
    assert {span.trace_state for span in spans} == {"vendor=x"}
    assert max(map(len, collector.batches)) <= 4

    by_id = {span.span_id: span for span in spans}
    for span in spans:
        parent = by_id.get(span.parent_span_id, span)
        assert before <= parent.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano <= time.time_ns()
    outer = attributes(next(span for span in spans if span.name == "outer"))
    assert outer.pop("triton.trace_id") > 0
    assert outer == {
        "triton.model_name": "outer",
        "triton.model_version": 1,
        "triton.trace_parent_id": 0,
        "triton.request_id": "r",
    }


def test_the_resource_joins_the_flags_and_the_environment(server, collector, trace_id, headers):
    server.infer("add_one", ZEROS, headers=headers)
    collector.trace(trace_id, 3)
    expected = {"service.name": "triton-inference-server", "service.version": "a=1", "zone": "b"}
    assert expected.items() <= collector.resource.items()


def test_a_failure_marks_the_spans_that_it_ends(server, collector, trace_id, headers):
    with pytest.raises(InferenceServerException):
        server.infer("doomed", ZEROS, headers=headers)
    failed = {s.name: s.status.message for s in collector.trace(trace_id, 6) if s.status.code}
    assert failed.keys() == {"InferRequest", "doomed", "broken"}
    assert "division by zero" in failed["broken"]


def test_a_model_sees_its_own_span_and_its_calls_nest_there(server, collector, trace_id, headers):
    (context,) = server.infer("caller", ZEROS, headers=headers)["CONTEXT"]
    spans = collector.trace(trace_id, 5)
    assert tree(spans) == "InferRequest(caller(compute add_one(compute)))"
    own = next(span.span_id.hex() for span in spans if span.name == "caller")
    assert json.loads(context) == {
        "traceparent": f"00-{trace_id}-{own}-01",
        "tracestate": "vendor=x",
    }


@pytest.mark.parametrize(
    "header",
    [
        "nonsense",
        f"00-{'0' * 32}-{CLIENT_SPAN}-01",
        f"00-{'1' * 32}-{'0' * 16}-01",
        f"00-{'A' * 32}-{CLIENT_SPAN}-01",
        f"00-{'1' * 32}-{CLIENT_SPAN}-01-more",
        f"ff-{'1' * 32}-{CLIENT_SPAN}-01",
    ],
)
def test_a_bad_traceparent_is_ignored(server, header):
    assert server.infer("caller", ZEROS, headers={"traceparent": header})["CONTEXT"] == [b""]


def test_the_clients_sampled_flag_outranks_the_rate(repository):
    flags_to_trace = {"00": False, "01": True, "02": False, "03": True, "0b": True, "fe": False}
    with collecting() as collector:
        with serve(repository, *flags(collector.server_port, "rate=1")) as server:
            for flag, is_traced in flags_to_trace.items():
                headers = {"traceparent": f"00-{'1' * 30}{flag}-{CLIENT_SPAN}-{flag}"}
                (context,) = server.infer("caller", ZEROS, headers=headers)["CONTEXT"]
                assert bool(context) == is_traced
                assert predict(server, "add_one", {"instances": [0]}, headers).status == 200
        traced = {span.trace_id.hex() for span in collector.spans()}
    assert traced == {"1" * 30 + flag for flag, is_traced in flags_to_trace.items() if is_traced}


def test_a_v1_request_joins_its_clients_trace(server, collector, trace_id, headers):
    assert predict(server, "add_one", {"instances": [0]}, headers).status == 200
    assert tree(collector.trace(trace_id, 3)) == "InferRequest(add_one(compute))"


def test_a_stream_passes_its_context_to_each_request(server, collector, trace_id, headers):
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: None, headers=headers)
        for model in ("add_one", "add_one"):
            client.async_stream_infer(model, infer_inputs(tritonclient.grpc, ZEROS))
        client.stop_stream()
    assert tree(collector.trace(trace_id, 6)) == " ".join(["InferRequest(add_one(compute))"] * 2)


def test_shutdown_flushes_sampled_traces_and_grpcio_passes_context(tmp_path, trace_id, headers):
    write_expression(tmp_path, "echo", "x")
    with collecting() as collector:
        settings = flags(collector.server_port, "rate=2", "opentelemetry,bsp_schedule_delay=600000")
        with serve(tmp_path, "--grpc-transport=grpcio", *settings) as server:
            for _ in range(4):
                server.infer("echo", ZEROS)
            server.infer("echo", ZEROS, headers=headers)
    spans = collector.spans()
    assert tree(spans, parent="") == " ".join(["InferRequest(echo(compute))"] * 2)
    assert tree(spans) == "InferRequest(echo(compute))"
    assert len({span.trace_id for span in spans}) == 3


def test_a_collector_that_is_down_is_logged_and_fails_no_request(tmp_path):
    write_expression(tmp_path, "echo", "x")
    settings = flags(*free_ports(1), "rate=1", "opentelemetry,bsp_schedule_delay=10")
    with serve(tmp_path, *settings, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}) as server:
        server.infer("echo", ZEROS)
        wait_until(lambda: "OpenTelemetry: " in server.log())
        assert server.infer("echo", [7])["Y"] == [7]


def test_a_missing_extra_is_installed_from_the_source_folder_and_not_by_name(tmp_path):
    (tmp_path / "opentelemetry.py").touch()  # which hides the real package
    settings = flags(*free_ports(1))
    with launch(tmp_path, *settings, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert server.process.wait(60) == 1
        assert "pip install '.[opentelemetry]'" in server.log()
