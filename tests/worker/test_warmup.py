"""Every instance runs the warmup samples before it takes a request."""

import json
import os
import re
import signal
import struct

import numpy as np
import pytest
from harness import X_TO_Y, refusal, serve, wait_until, write_expression, write_model
from onnx_models import write_onnx

from pyruntime.config.errors import ConfigError, DeferredCheck
from pyruntime.config.read import read_config
from pyruntime.config.validation import finish_config

# Records each execution in a file named for its process, then overwrites its inputs.
RECORDER = """
import json, os, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

def plain(tensor):
    if tensor.name() == "BF16":
        return tensor.shape()
    array = tensor.as_numpy()
    seen = (array.astype(str) if array.dtype == object else array).tolist()
    array[...] = 9
    return seen

class TritonPythonModel:
    def initialize(self, args):
        self.path = pathlib.Path(args["model_repository"], f"{os.getpid()}.jsonl")

    def execute(self, requests):
        batch = [{tensor.name(): plain(tensor) for tensor in r.inputs()} for r in requests]
        with self.path.open("a") as record:
            print(json.dumps(batch), file=record)
        assert all(request.requested_output_names() == {"Y"} for request in requests)
        y = pb_utils.Tensor("Y", np.zeros((1, 1), np.float32))
        return [pb_utils.InferenceResponse([y]) for _ in requests]
"""

# Answers twice from another thread, and the second time with an error if X is not zero.
STREAMER = """
import threading
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            threading.Thread(target=self.answer, args=[request]).start()

    def answer(self, request):
        x, sender = request.inputs()[0].as_numpy(), request.get_response_sender()
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]))
        last = pb_utils.InferenceResponse(error=pb_utils.TritonError("no") if x.any() else None)
        sender.send(last, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

AWAITER = """
import asyncio
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    async def execute(self, requests):
        await asyncio.sleep(0)
        x = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError("no") if x.any() else None)]
"""


def given(name="X", data_type="FP32", dims=(2,), data="zero_data: true"):
    value = f"data_type: TYPE_{data_type} dims: {list(dims)} {data}"
    return f'inputs {{ key: "{name}" value {{ {value} }} }}'


def sample(*inputs, fields="batch_size: 1"):
    return f'model_warmup {{ name: "first" {fields} {" ".join(inputs)} }}\n'


def from_file(name):
    return f'input_data_file: "{name}"'


def write_data(folder, **files):
    (folder / "warmup").mkdir()
    for name, data in files.items():
        (folder / "warmup" / name).write_bytes(data)


def executions(folder):
    """By process id."""
    return {
        int(path.stem): [json.loads(line) for line in path.read_text().splitlines()]
        for path in folder.glob("*.jsonl")
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("warmup")
    config = X_TO_Y + "max_batch_size: 4 instance_group { count: 2 }\n"
    config += sample(given(), fields="batch_size: 3 count: 2") + sample(fields="batch_size: 0")
    write_model(repository, "zeros", config + sample(given(dims=[1])), RECORDER)

    config = """
        input { name: "X" data_type: TYPE_FP32 dims: [-1, 2] reshape { shape: [-1, 1, 2] } }
        input { name: "TEXT" data_type: TYPE_STRING dims: [2] }
        output { name: "Y" data_type: TYPE_FP32 dims: [1, 1] }
    """
    config += sample(
        given(dims=[2, 2], data=from_file("x")), given("TEXT", "STRING", data=from_file("text"))
    )
    write_data(
        write_model(repository, "files", config, RECORDER),
        x=struct.pack("<5f", 1, 2, 3, 4, 5),
        text=b"\2\0\0\0hi\0\0\0\0",
    )

    types = ("BOOL", "INT8", "UINT64", "FP16", "BF16", "FP64", "STRING")
    randoms = [given(name, name, [100], "random_data: true") for name in types]
    write_model(repository, "random", X_TO_Y + sample(given(), *randoms), RECORDER)
    return repository


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as server:
        yield server


ZEROS = [[{"X": [[0, 0]]}] * 3] * 2 + [[{"X": [[0]]}]]


def test_every_instance_runs_every_sample_and_statistics_count_none(server, repository):
    assert list(executions(repository / "zeros").values()) == [ZEROS, ZEROS]
    statistics = server.statistics("zeros")
    assert (statistics.inference_count, statistics.execution_count) == (0, 0)


def test_files_are_read_as_raw_tensors_and_reshaped(server, repository):
    (seen,) = executions(repository / "files").values()
    assert seen == [[{"X": [[[1, 2]], [[3, 4]]], "TEXT": ["hi", ""]}]]


def test_random_data_is_varied_and_finite_and_strings_are_empty(server, repository):
    (((seen,),),) = executions(repository / "random").values()
    for name in ("BOOL", "INT8", "UINT64", "FP16", "FP64"):
        assert len(set(seen[name])) > 1
        assert all(0 <= value < 128 for value in seen[name])
    assert seen["BF16"] == [100]
    assert seen["STRING"] == [""] * 100


def test_a_restarted_instance_warms_up_again(tmp_path):
    folder = write_model(tmp_path, "m", X_TO_Y + sample(given()), RECORDER)
    with serve(tmp_path) as server:
        (first,) = executions(folder)
        os.kill(first, signal.SIGKILL)
        (second,) = wait_until(lambda: executions(folder).keys() - {first})
        server.infer("m", [7])
        assert executions(folder)[second] == [[{"X": [0, 0]}], [{"X": [7]}]]


def test_an_onnx_model_loads_only_if_its_sample_runs(tmp_path):
    lookup = "(int64[n, 1] X) => (float[n, 1] Y) <float[2] T = {10, 20}> { Y = Gather(T, X) }"
    config = sample(given("X", "INT64", [1], from_file("index")), fields="batch_size: 2")
    folder = write_onnx(tmp_path, "m", lookup, config)
    write_data(folder, index=struct.pack("<q", 1))
    with serve(tmp_path) as server:
        assert server.infer("m", {"X": np.array([[0]])})["Y"].tolist() == [[10]]
    (folder / "warmup/index").write_bytes(struct.pack("<q", 2))
    assert "failed to run warmup sample 'first': ONNX Runtime failed" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("source", "policy"),
    [(STREAMER, "model_transaction_policy { decoupled: true }"), (AWAITER, "")],
    ids=["decoupled", "async"],
)
def test_a_sample_is_followed_to_its_last_response(tmp_path, source, policy):
    write_model(tmp_path, "m", X_TO_Y + policy + sample(given()), source)
    with serve(tmp_path) as server:
        assert server.answers("/v2/models/m/ready")
    write_model(tmp_path, "m", X_TO_Y + policy + sample(given(data="random_data: true")))
    assert "failed to run warmup sample 'first': no" in refusal(tmp_path)


def test_a_sample_that_calls_another_model_is_skipped_with_a_warning(tmp_path):
    call = "pb_utils.InferenceRequest('', 0, request.inputs(), [], 'add').exec()"
    write_expression(tmp_path, "add", "x + 1")
    write_expression(
        tmp_path, "m", f"{call}.output_tensors()[0].as_numpy()", X_TO_Y + sample(given())
    )
    with serve(tmp_path) as server:
        assert server.infer("m", [1])["Y"].item() == 2
        assert "cannot call others before it has loaded" in server.log()


def test_an_exception_fails_the_load_with_its_traceback(tmp_path):
    write_expression(tmp_path, "m", "x[5]", X_TO_Y + sample(given()))
    log = refusal(tmp_path)
    assert re.search("failed to run warmup sample 'first': .*IndexError", log)
    assert 'model.py", line' in log


@pytest.mark.parametrize(
    ("data_type", "data", "message"),
    [
        ("FP32", bytes(7), "needs 2 elements of TYPE_FP32, but .*/warmup/x holds 1"),
        ("STRING", b"plain text", "cannot read input 'X' .* element 0 is cut short"),
    ],
)
def test_a_file_that_is_too_short_fails_the_load(tmp_path, data_type, data, message):
    config = X_TO_Y.replace("FP32", data_type) + sample(given("X", data_type, data=from_file("x")))
    write_data(write_expression(tmp_path, "m", "x", config), x=data)
    assert re.search(message, refusal(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (sample(given(), fields="batch_size: 2"), "has batch_size 2, but max_batch_size is 0"),
        (sample(given("x")), "lacks input 'X'"),
        (sample(given(data_type="INT32")), "'X' is TYPE_INT32, but the model takes TYPE_FP32"),
        (sample(given(data_type="INVALID")), "'X' needs a data_type"),
        (sample(given(dims=[-1])), "has dims [-1]; give each a fixed size"),
        (sample(given(dims=[1, 2])), "has dims [1, 2], but the model takes [-1]"),
        (sample(given(data="")), "needs zero_data, random_data or input_data_file"),
        (sample(given(data=from_file("gone"))), "'gone', which is not a file in"),
        (sample(given(data=from_file("../../m/config.pbtxt"))), "which is not a file in"),
    ],
)
def test_a_sample_that_cannot_be_a_request_is_refused(tmp_path, text, message):
    folder = write_expression(tmp_path, "m", "x", X_TO_Y + text)
    write_data(folder)
    with pytest.raises(ConfigError, match="model_warmup 'first' .*" + re.escape(message)):
        finish_config(read_config(folder), folder)


def test_a_sample_is_not_held_to_what_the_backend_has_yet_to_declare(tmp_path):
    folder = write_expression(tmp_path, "m", "x", 'input { name: "X" }' + sample(given()))
    assert finish_config(read_config(folder), folder, [DeferredCheck.COMPLETION]) == []
