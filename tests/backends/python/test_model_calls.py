"""Python models that call other models (BLS), and `async def execute`."""

import json

import numpy as np
import pytest
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model

ELEMENTS = 2 << 20  # 8 MB

# Runs the body that it is sent, and answers with what that returns: an array, or anything as JSON.
CALLER_CONFIG = """
input [
  { name: "CODE" data_type: TYPE_STRING dims: [1] },
  { name: "X" data_type: TYPE_FP32 dims: [-1] optional: true }
]
output [
  { name: "Y" data_type: TYPE_FP32 dims: [-1] },
  { name: "JSON" data_type: TYPE_STRING dims: [1] }
]
"""
CALLER = """
import asyncio, json, textwrap
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import triton_python_backend_utils as pb_utils
from triton_python_backend_utils import InferenceRequest, InferenceResponse, Tensor

def make(model, x, **options):
    tensor = x if isinstance(x, Tensor) else Tensor("X", np.asarray(x, np.float32))
    return InferenceRequest(model_name=model, inputs=[tensor], requested_output_names=[], **options)

def script(model, code):
    return make(model, Tensor("CODE", np.array([code], object)))

def y(response):
    if response.has_error():
        return [response.error().code(), response.error().message()]
    tensors = response.output_tensors()
    return tensors[0].as_numpy() if tensors else None

class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        code = pb_utils.get_input_tensor_by_name(request, "CODE").as_numpy()[0].decode()
        scope = dict(globals())
        exec("async def body(request):\\n" + textwrap.indent(textwrap.dedent(code), " "), scope)
        result = await scope["body"](request)
        if isinstance(result, np.ndarray) and result.dtype == np.float32:
            return [InferenceResponse([Tensor("Y", result)])]
        text = json.dumps(result, default=lambda v: v.decode() if type(v) is bytes else v.tolist())
        return [InferenceResponse([Tensor("JSON", np.array([text], object))])]
"""
COUNTER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for i in range(int(request.inputs()[0].as_numpy()[0])):
                if sender.is_cancelled():
                    break
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([i]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
COUNTDOWN = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if x.item() == 0:
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
        inputs = [pb_utils.Tensor("X", x - 1)]
        return [pb_utils.InferenceRequest("", 0, inputs, ["Y"], "ordered").exec()]
"""
FACTS = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        r = requests[0]
        facts = f"{r.request_id()} {r.correlation_id()!r} {r.flags()} {r.parameters()}"
        return [pb_utils.InferenceResponse(error=pb_utils.TritonError(facts, 4))]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("caller", "other_caller"):
        write_model(root, name, CALLER_CONFIG, CALLER)
    write_model(root, "twins", CALLER_CONFIG + "instance_group { count: 2 }", CALLER)
    write_model(
        root,
        "ordered",
        X_TO_Y + "max_batch_size: 1 instance_group { count: 2 }"
        "dynamic_batching { preserve_ordering: true }",
        COUNTDOWN,
    )
    write_model(root, "count", X_TO_Y + "model_transaction_policy { decoupled: true }", COUNTER)
    write_model(root, "facts", X_TO_Y, FACTS)
    write_expression(root, "add", "x + 1")
    write_expression(root, "in_place", "np.add(x, 1, out=x)")
    write_expression(
        root,
        "previous",
        "(setattr(self, 'x', [*getattr(self, 'x', [])[-1:], x]) or self.x[0].copy())",
    )
    write_chain(root, "add_two", ["add", "add"])
    Gate(root, "gated").write("max_batch_size: 64 dynamic_batching {}")
    return root


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, keeps_tensors=True) as running:
        yield running


@pytest.fixture
def run(server):
    def run(code, model="caller", **inputs):
        outputs = server.infer(model, {"CODE": np.array([code.encode()], object), **inputs})
        return outputs["Y"] if "Y" in outputs else json.loads(outputs["JSON"][0])

    return run


def test_model_calls_a_model_and_an_ensemble(run):
    assert run("return [y(make(m, [1]).exec()) for m in ('add', 'add_two')]") == [[2], [3]]


def test_callee_sees_what_the_call_says_and_its_error_comes_back_with_its_code(run):
    options = "request_id='r', correlation_id='c', flags=2, parameters={'k': 1.5}"
    assert run(f"return y(make('facts', [0], {options}).exec())") == [4, "r 'c' 2 {\"k\":1.5}"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("make('nowhere', [0])", "Request for unknown model: 'nowhere'"),
        ("make('add', [0], model_version=7)", "version 7"),
        ("make('add', [[0]])", "unexpected shape for input 'X'"),
        ("make('count', [0])", "pass decoupled=True"),
    ],
)
def test_faulty_call_is_answered_with_an_error(run, call, error):
    assert error in run(f"return y({call}.exec())")[1]


def test_async_calls_are_all_in_flight_at_once(run, server, repository):
    code = """
        calls = [make('gated', [[i]]).async_exec() for i in range(40)]
        return [y(response).item() for response in await asyncio.gather(*calls)]
    """
    with Gate(repository, "gated") as gate:
        gate.start(server, [[99]])
        future = gate.submit(run, code)
        wait_until(lambda: gate.waiting(server) == 40)
    assert future.result() == list(range(40))


def test_many_threads_call_at_once_with_tensors_of_every_size(run):
    code = """
        def right(i):
            x = np.full(1 + i * 97 % 40_000, i)
            return np.array_equal(y(make('add_two', x).exec()), x + 2)
        with ThreadPoolExecutor(8) as pool:
            return sum(pool.map(right, range(1000)))
    """
    assert run(code) == 1000


def test_stream_is_iterated_to_its_empty_end_however_long_it_goes_unread(run):
    code = """
        calls = [make('count', [n]).async_exec(True) for n in (99, 2)]
        first, second = await asyncio.gather(*calls)
        return [[y(one) for one in stream] for stream in (second, first)]
    """
    assert run(code) == [[[0], [1], None], [*([i] for i in range(99)), None]]


def test_cancelled_stream_stops_its_model(run, server):
    code = """
        stream = make('count', [1e9]).exec(decoupled=True)
        next(stream)
        stream.cancel()
        return [y(one) for one in stream][-1][0] == pb_utils.TritonError.CANCELLED
    """
    assert run(code)
    assert run("return [y(one) for one in make('count', [1]).exec(True)]") == [[0], None]


@pytest.mark.parametrize(
    "code",
    [
        "x = request.inputs()[1].as_numpy() + 1; return y(make('add', x).exec())",
        "return y(make('add_two', request.inputs()[1]).exec())",
        "return y(await make('add_two', request.inputs()[1]).async_exec())",
        "return y(await make('add', request.inputs()[1].as_numpy() + 1).async_exec())",
    ],
)
def test_large_tensors_go_to_the_callee_and_back_uncopied(run, server, code):
    x = np.arange(ELEMENTS, dtype=np.float32)
    before = server.metric("pyruntime_copied_bytes")
    np.testing.assert_array_equal(run(code, X=x), x + 2)
    assert server.metric("pyruntime_copied_bytes") - before == 4 + len(code)


def test_callee_that_writes_into_its_input_leaves_the_callers_array_alone(run):
    code = f"""
        x = np.ones({ELEMENTS}, np.float32)
        return [y(make('in_place', x).exec()).max() for _ in range(2)] + [x.max()]
    """
    assert run(code) == [2, 2, 1]


def test_input_that_the_callee_keeps_does_not_follow_the_callers_array(run):
    code = f"""
        x = np.ones({ELEMENTS}, np.float32)
        make('previous', x).exec()
        x[:] = 5
        return y(make('previous', x).exec()).max().item()
    """
    assert run(code) == 1


@pytest.mark.parametrize("array", ["x", "tensor.as_numpy()"])
def test_caller_may_overwrite_its_input_while_an_async_call_waits(run, server, repository, array):
    code = f"""
        tensor = Tensor('X', np.ones((1, {ELEMENTS}), np.float32))
        {"x = tensor.as_numpy()" * (array == "x")}
        call = make('gated', tensor).async_exec()
        {array}[:] = 7
        await make('add', [0]).async_exec()
        return y(await call).max().item()
    """
    with Gate(repository, "gated") as gate:
        before = server.statistics("add").inference_count
        gate.start(server, [[0]])
        future = gate.submit(run, code)
        wait_until(lambda: server.statistics("add").inference_count > before)
    assert future.result() == 1


def test_call_that_could_never_run_fails_at_once(run):
    itself = "return y(script('caller', 'return 1').exec())"
    assert "would never end" in run(itself)[1]
    assert "would never end" in run(f"return y(script('other_caller', {itself!r}).exec())")[0]
    assert run("return y(script('twins', 'return 1').exec())", "twins") == ["1"]


def test_preserved_order_does_not_hold_a_call_behind_its_own_caller(server):
    assert server.infer("ordered", [[1]], client_timeout=30)["Y"].item() == 0
