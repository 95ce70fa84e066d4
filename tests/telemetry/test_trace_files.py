"""Traces in Triton's file format."""

import csv
import json

import numpy as np
import pytest
import tritonclient.http
from harness import infer_inputs, refusal, serve, wait_until, write_expression, write_model
from tritonclient.utils import InferenceServerException

MODEL_STAMPS = [
    "REQUEST_START",
    "QUEUE_START",
    "COMPUTE_START",
    "COMPUTE_INPUT_END",
    "COMPUTE_OUTPUT_START",
    "COMPUTE_END",
    "REQUEST_END",
]


def flags(file, *settings):
    return [f"--trace-config={one}" for one in (f"triton,file={file}", *settings)]


def read_calls(file):
    calls = {}
    for row in json.loads(file.read_text()):
        call = calls.setdefault(row["id"], {"stamps": {}, "tensors": []})
        if "timestamps" in row:
            call["stamps"] |= {stamp["name"]: stamp["ns"] for stamp in row["timestamps"]}
        elif "tensor" in row:
            call["tensors"].append((row["activity"], row["tensor"]))
        else:
            call |= row
    return list(calls.values())


def request_ids(file):
    return [call["request_id"] for call in read_calls(file)]


def is_in_order(stamps, names):
    times = [stamps[name] for name in names]
    return times == sorted(times)


@pytest.fixture(scope="module")
def traced(repository, tmp_path_factory):
    """The calls of each of several requests, by the request's id."""
    file = tmp_path_factory.mktemp("traces") / "trace.json"
    with serve(repository, *flags(file, "rate=1", "level=TIMESTAMPS", "level=TENSORS")) as server:
        server.infer("add_one", [1, 2.5], request_id='grpc "quoted"')
        server.infer("outer", [0], request_id="nested")
        with pytest.raises(InferenceServerException):
            server.infer("doomed", [0], request_id="failed")
        with server.http_client() as client:
            inputs = infer_inputs(tritonclient.http, {"X": np.zeros(1, np.float32)})
            client.infer("add_one", inputs, request_id="http")
    requests = {}
    for call in read_calls(file):
        requests.setdefault(call["request_id"], []).append(call)
    return requests


@pytest.mark.parametrize(
    ("request_id", "receive", "send"),
    [("http", "HTTP_RECV", "HTTP_SEND"), ('grpc "quoted"', "GRPC_WAITREAD", "GRPC_SEND")],
)
def test_a_request_has_tritons_timestamps_in_order(traced, request_id, receive, send):
    (call,) = traced[request_id]
    assert (call["model_name"], call["model_version"]) == ("add_one", 1)
    names = [f"{receive}_START", f"{receive}_END", *MODEL_STAMPS, f"{send}_START", f"{send}_END"]
    assert is_in_order(call["stamps"], names)


def test_each_step_lies_within_its_parent(traced):
    calls = {call["id"]: call for call in traced["nested"]}
    outer, *steps = calls.values()
    assert "parent_id" not in outer
    assert "COMPUTE_START" not in outer["stamps"]
    assert [(calls[step["parent_id"]]["model_name"], step["model_name"]) for step in steps] == [
        ("outer", "inner"),
        ("inner", "add_one"),
        ("inner", "add_one"),
        ("outer", "add_one"),
    ]
    for step in steps:
        own, parents = step["stamps"], calls[step["parent_id"]]["stamps"]
        assert parents["REQUEST_START"] <= own["REQUEST_START"]
        assert own["REQUEST_END"] <= parents["REQUEST_END"]


def test_an_input_is_recorded_before_the_model_writes_into_it(traced):
    (call,) = traced['grpc "quoted"']
    assert call["tensors"] == [
        ("TENSOR_QUEUE_INPUT", {"name": "X", "data": "1,2.5", "shape": "2", "dtype": "FP32"}),
        ("TENSOR_BACKEND_OUTPUT", {"name": "Y", "data": "2,3.5", "shape": "2", "dtype": "FP32"}),
    ]


def test_a_failed_request_is_traced_to_its_end(traced):
    assert [call["model_name"] for call in traced["failed"]] == ["doomed", "add_one", "broken"]
    assert all("REQUEST_END" in call["stamps"] for call in traced["failed"])


def test_tensors_of_every_kind_read_back(tmp_path):
    arrays = {
        "BOOL": np.array([True, False]),
        "INT8": np.array([-128, 34], np.int8),
        "UINT64": np.array([2**64 - 1], np.uint64),
        "FP16": np.array([0.333, -6e-8, 65504, np.inf], np.float16),
        "FP32": np.array([0.1, 1e-30], np.float32),
        "STRING": np.array([b'a "b", c', b"\xff\n", b""], object),
    }
    config = "".join(f'input {{ name: "{k}" data_type: TYPE_{k} dims: [-1] }}' for k in arrays)
    config += 'output { name: "Y" data_type: TYPE_FP32 dims: [-1] }'
    source = """
        import triton_python_backend_utils as pb_utils
        class TritonPythonModel:
            def execute(self, requests):
                return [pb_utils.InferenceResponse([]) for _ in requests]
    """
    write_model(tmp_path / "models", "sink", config, source)
    with serve(tmp_path / "models", *flags(tmp_path / "t", "rate=1", "level=TENSORS")) as server:
        server.infer("sink", arrays)
    (call,) = read_calls(tmp_path / "t")
    assert call["stamps"] == {}
    data = {tensor["name"]: tensor["data"] for _, tensor in call["tensors"]}
    assert next(csv.reader([data.pop("STRING")])) == ['a "b", c', "\\xff\n", ""]
    assert len(data) == 5
    for name, text in data.items():
        numbers = [(float if "FP" in name else int)(one) for one in text.split(",")]
        assert np.array_equal(np.array(numbers, arrays[name].dtype), arrays[name])


@pytest.fixture
def one_model(tmp_path):
    return write_expression(tmp_path / "models", "echo", "x").parent


def send(server, count):
    for number in range(1, count + 1):
        server.infer("echo", [0], request_id=str(number))


def test_log_frequency_fills_numbered_files_and_shutdown_writes_the_rest(one_model, tmp_path):
    settings = flags(tmp_path / "t", "rate=2", "level=TIMESTAMPS", "triton,log-frequency=2")
    with serve(one_model, *settings) as server:
        send(server, 11)
        wait_until((tmp_path / "t.1").exists)
    files = sorted(tmp_path.glob("t*"))
    assert [request_ids(file) for file in files] == [["2", "4"], ["6", "8"], ["10"]]


def test_reaching_the_count_stops_tracing_and_writes_a_numbered_file(one_model, tmp_path):
    with serve(
        one_model, *flags(tmp_path / "t", "rate=2", "level=TIMESTAMPS", "count=2")
    ) as server:
        send(server, 7)
        wait_until((tmp_path / "t.0").exists)
        assert server.grpc_client().get_trace_settings().settings["trace_count"].value == ["0"]
    assert [request_ids(file) for file in tmp_path.glob("t*")] == [["2", "4"]]


def test_tracing_can_be_turned_on_for_one_model_while_serving(one_model, tmp_path):
    write_expression(one_model, "other", "x")
    with serve(one_model, *flags(tmp_path / "t")) as server, server.grpc_client() as client:
        send(server, 3)
        on = {"trace_level": ["TIMESTAMPS"], "trace_rate": "1", "trace_count": "9"}
        client.update_trace_settings("echo", on)
        send(server, 2)
        server.infer("other", [0], request_id="other")
        client.update_trace_settings("echo", {"trace_level": None})
        send(server, 3)
    assert request_ids(tmp_path / "t") == ["1", "2"]


def test_a_file_that_cannot_be_written_stops_the_launch(one_model, tmp_path):
    log = refusal(one_model, *flags(tmp_path / "missing" / "t", "level=TIMESTAMPS"))
    assert "cannot write traces to" in log


def test_a_folder_that_goes_away_costs_traces_but_no_request(one_model, tmp_path):
    folder = tmp_path / "traces"
    folder.mkdir()
    with serve(one_model, *flags(folder / "t", "rate=1", "level=TIMESTAMPS")) as server:
        folder.rmdir()
        send(server, 2)
        wait_until(lambda: "traces were lost" in server.log())
        send(server, 2)
