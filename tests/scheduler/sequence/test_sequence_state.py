"""Implicit state, in each backend."""

import json

import numpy as np
import pytest
import torch
from harness import serve, write_model
from onnx_models import write_onnx
from sequence_models import PATIENT, X_TO_Y, batching, control, flags, step, stream
from torch_models import write_script
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

LARGE = 1 << 18  # elements
BATCHED = X_TO_Y + "max_batch_size: 4\n"
START = control("START", "START", "fp32_false_true: [0, 1]")

# Runs statements, which may set `y` and `out` from `x` and `state`.
SCRIPT = """
import json, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = y = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
        state = out = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()
        {}
        tensors = [pb_utils.Tensor(*one) for one in (("Y", y), ("OUT", out)) if one[1] is not None]
        return pb_utils.InferenceResponse(tensors)
"""

# Sends its state, and then the next one, from a thread, after `execute` has returned.
STREAMING = """
import threading, time
import triton_python_backend_utils as pb_utils

def answer(sender, x, state):
    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", state)]))
    time.sleep(0.005)
    tensors = [pb_utils.Tensor(name, state * 10 + x) for name in ("Y", "OUT")]
    sender.send(pb_utils.InferenceResponse(tensors), 1)

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            arrays = [tensor.as_numpy() for tensor in request.inputs()]
            threading.Thread(target=answer, args=(request.get_response_sender(), *arrays)).start()
"""

# Starts again from X at START, and otherwise appends X to all that it has had.
HISTORY = """(float[n, 1] X, float[n, 1] START, float[n, m] IN)
=> (float[n, 1] Y, float[n, k] OUT) {
    one = Constant<value = float[1] {1}>()
    axis = Constant<value = int64[1] {1}>()
    kept = Sub(one, START)
    past = Mul(IN, kept)
    OUT = Concat<axis = 1>(past, X)
    Y = ReduceSum(OUT, axis)
}"""

ADD = f"""(float[n, 1] X, float[n, {LARGE}] IN) => (float[n, 1] Y, float[n, {LARGE}] OUT) {{
    OUT = Add(IN, X)
    axis = Constant<value = int64[1] {{1}}>()
    Y = ReduceMax(OUT, axis)
}}"""

WARMUP = """model_warmup {
    batch_size: 2 inputs { key: "X" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }
}"""


class Digits(torch.nn.Module):
    def forward(self, X, state, start):
        state.mul_(10 * (1 - start)).add_(X)
        return -state, state


def state(dims, initial="", data_type="TYPE_FP32", more="", name="IN"):
    first = initial and f'initial_state {{ name: "first" data_type: {data_type} {initial} }}'
    names = f'input_name: "{name}" output_name: "OUT"'
    return f"state {{ {names} data_type: {data_type} dims: {dims} {first} {more} }}"


def write_script_model(repository, name, statements, *settings, config=BATCHED):
    source = SCRIPT.format("\n        ".join(statements))
    return write_model(repository, name, config + batching(PATIENT, *settings), source)


def write_initial(folder, data):
    (folder / "initial_state").mkdir()
    (folder / "initial_state" / "first").write_bytes(data)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    words = state([-1], 'dims: [2] data_file: "first"', "TYPE_STRING")
    readable = BATCHED + 'output { name: "OUT" data_type: TYPE_STRING dims: [-1] }'
    append = ["out = np.append(state, [[b'%d' % x.item()]], axis=1)"]
    folder = write_script_model(models, "words", append, words, config=readable)
    write_initial(folder, serialize_byte_tensor(np.array([b"a", b""], object)).item())

    faults = ["out = {1: state + 1, 2: None, 3: np.zeros((1, 2), 'f4'), 4: np.zeros((1, 1))}"]
    write_script_model(models, "faulty", [*faults, "y, out = state, out[x.item()]"], state([1]))

    fresh = ["if x.item() < 0: state += 100; raise ValueError", "out = state + x; y = out[:, -1:]"]
    write_script_model(models, "large", fresh, state([LARGE]))
    same = state([LARGE], more="use_same_buffer_for_input_output: true")
    write_script_model(models, "in_place", ["state += x; y = state[:, -1:].copy()"], same)

    record = [
        "seen = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}",
        "seen = json.dumps(seen | {'flags': request.flags(), 'id': request.correlation_id()})",
        "with pathlib.Path(__file__).with_name('seen').open('a') as file: print(seen, file=file)",
    ]
    seven = state([1], 'dims: [1] data_file: "first"')
    identity = control("ID", "CORRID", "data_type: TYPE_UINT64")
    settings = (seven, START, identity)
    folder = write_script_model(models, "warm", record, *settings, config=BATCHED + WARMUP)
    write_initial(folder, np.float32(7).tobytes())

    decoupled = "model_transaction_policy { decoupled: true }"
    write_model(models, "streaming", BATCHED + decoupled + batching(state([1])), STREAMING)

    # Its inputs and outputs come from the file.
    write_onnx(models, "history", HISTORY, batching(PATIENT, START, state([-1])) + WARMUP)
    write_onnx(models, "onnx_large", ADD, BATCHED + batching(PATIENT, state([LARGE])))

    settings = (state([1], name="S__1"), control("start", "START", "fp32_false_true: [0, 1]"))
    config = 'backend: "pytorch"' + BATCHED + batching(PATIENT, "oldest {}", *settings)
    write_script(models, "torch", Digits(), config)
    with serve(models) as running:
        yield running


def test_a_state_may_grow_from_a_file_and_be_read_as_an_output(server):
    assert server.infer("words", [[1]], ["Y"], **flags(1, start=True)).keys() == {"Y"}
    last = server.infer("words", [[2]], **flags(1, end=True))
    assert last["OUT"].tolist() == [[b"a", b"", b"1", b"2"]]


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (2, "returned no output 'OUT', the sequence's next state"),
        (3, r"returned state 'OUT' as FP32 \[1,2\], but its configuration says FP32 \[1,1\]"),
        (4, "as FP64"),
    ],
)
def test_a_wrong_state_fails_its_request_and_the_old_one_stays(server, x, problem):
    assert server.infer("faulty", [[1]], **flags(1, start=True)).keys() == {"Y"}
    with pytest.raises(InferenceServerException, match=problem):
        step(server, "faulty", 1, x)
    assert step(server, "faulty", 1, 2, end=True) == 1


@pytest.mark.parametrize("model", ["large", "in_place", "onnx_large"])
def test_a_large_state_stays_in_the_pool_uncopied(server, model):
    step(server, model, 1, 1, start=True)
    assert server.metric("pyruntime_pool_leased_bytes") >= LARGE * 4
    before = server.metric("pyruntime_copied_bytes", model=model)
    assert [step(server, model, 1, 2, end=i == 4) for i in range(5)] == [3, 5, 7, 9, 11]
    assert server.metric("pyruntime_copied_bytes", model=model) - before < 1000


def test_a_large_state_that_a_failed_request_wrote_to_is_unchanged(server):
    step(server, "large", 1, 1, start=True)
    with pytest.raises(InferenceServerException, match="ValueError"):
        step(server, "large", 1, -1)
    assert step(server, "large", 1, 2, end=True) == 3


def test_a_decoupled_models_next_request_waits_for_the_state(server):
    with stream(server) as client:
        client.send_all("streaming", 1, [1, 2, 3])
        assert client.take(6) == [0, 1, 1, 12, 12, 123]


def test_onnx_sequences_whose_states_differ_in_length_do_not_mix(server):
    rows = [list(range(1, length)) for length in range(2, 14)]
    with stream(server) as client:
        for sequence, row in enumerate(rows, 1):
            client.send_all("history", sequence, row)
        expected = [total for row in rows for total in np.cumsum(row)]
        assert client.take(len(expected)) == expected
    with server.http_client() as client:
        metadata = client.get_model_metadata("history")
    assert [one["name"] for one in metadata["inputs"] + metadata["outputs"]] == ["X", "Y"]


def test_pytorch_takes_state_and_controls_by_either_naming(server):
    with stream(server) as client:
        for sequence in range(1, 9):
            client.send_all("torch", sequence, [sequence, 2, 3])
        assert client.take(24)[2::3] == [-(100 * sequence + 23) for sequence in range(1, 9)]


@pytest.mark.usefixtures("server")
def test_each_warmup_request_is_a_whole_sequence(models):
    lines = (models / "warm/1/seen").read_text().splitlines()
    rest = {"X": 0, "IN": 7, "START": 1, "flags": 3}
    assert list(map(json.loads, lines)) == [rest | {"ID": n, "id": n} for n in (1, 2)]
