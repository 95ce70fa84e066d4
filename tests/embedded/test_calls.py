"""Calling models through `pyruntime.Server`."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sequence_models
from embedded_models import DECOUPLED, metric, write_counter, x
from gates import Gate
from harness import wait_until, write_chain, write_expression, write_model

import pyruntime
from pyruntime import _worker

LARGE = 300_000  # numbers, which go through the pool

# Answers with the tensors that it was given, and says what else the request held.
MIRROR = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        pb_utils.Logger.log_verbose("mirroring")
        return [
            pb_utils.InferenceResponse(one.inputs(), parameters={"seen": one.parameters()})
            for one in requests
        ]
"""
TYPES = {
    "BOOL": "?",
    **{f"{kind}{8 * n}": f"{kind[0].lower()}{n}" for kind in ("INT", "UINT") for n in (1, 2, 4, 8)},
    **{f"FP{8 * n}": f"f{n}" for n in (2, 4, 8)},
}
MIRRORED = "\n".join(
    f'input {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] optional: true }}\n'
    f'output {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] }}'
    for name in (*TYPES, "STRING", "BF16")
)
STATEFUL = (
    sequence_models.X_TO_Y
    + """
sequence_batching {
  max_sequence_idle_microseconds: 600000000
  oldest { max_candidate_sequences: 4 }
  state {
    input_name: "IN" output_name: "OUT" data_type: TYPE_FP32 dims: [1]
    initial_state { name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true }
  }
}
"""
)
GRAPHS = """
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata: {name: both}
spec:
  steps: [{name: increment}, {name: vandal}]
  output: {steps: [increment, vandal]}
---
apiVersion: serving.kserve.io/v1alpha1
kind: InferenceGraph
metadata: {name: routed}
spec:
  nodes: {root: {routerType: Sequence, steps: [{serviceName: increment}]}}
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_expression(repository, "increment", "x + 1")
    write_expression(repository, "vandal", "np.negative(x, out=x)")
    write_model(repository, "mirror", MIRRORED, MIRROR)
    write_counter(repository)
    write_chain(repository, "twice", ["increment", "increment"])
    write_chain(repository, "counted", ["counter", "increment"], DECOUPLED)
    write_model(repository, "digits", STATEFUL, sequence_models.DIGITS.replace("SIGN", "1"))
    Gate(repository, "gated").write()
    (repository / "graphs.yaml").write_text(GRAPHS)
    return repository


@pytest.fixture(scope="module")
def running(repository):
    with pyruntime.Server(model_repository=repository, graph=repository / "graphs.yaml") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    wait_until(lambda: metric(running, "pyruntime_pool_leased_bytes") == 0)


def mirrored(server, name, data):
    return server.infer("mirror", {name: data}, outputs=[name])[name]


def test_a_response_has_the_outputs_and_says_whose_they_are(server):
    response = server.infer("increment", x(1, 2), version=1, request_id="é")
    assert {name: array.tolist() for name, array in response.items()} == {"Y": [2, 3]}
    assert (response.model, response.version, response.request_id) == ("increment", 1, "é")


def test_graphs_of_every_dialect_are_called_as_models_are(server):
    assert server.infer("twice", x(1))["Y"] == 3
    assert server.infer("routed", x(1))["Y"] == 2
    both = server.infer("both", x(1))
    assert [(one.name(), one.as_numpy().item()) for one in both.tensors] == [("Y", 2), ("Y", -1)]
    assert both["Y"] == 2


@pytest.mark.parametrize("name", TYPES)
def test_every_datatype_and_layout_comes_back_as_it_went(server, name):
    plain = (np.arange(6000).reshape(60, 100) % 7).astype(TYPES[name])
    swapped = plain.astype(plain.dtype.newbyteorder())
    for array in (plain, plain.T, plain[::2, ::-3], plain[:0], swapped):
        found = mirrored(server, name, array)
        assert found.dtype == plain.dtype
        assert np.array_equal(found, array)


def test_text_and_bytes_come_back_as_bytes(server):
    assert mirrored(server, "STRING", np.array([["é", ""]])).tolist() == [["é".encode(), b""]]
    assert mirrored(server, "STRING", np.array([[b"\xff\0"]], object)).tolist() == [[b"\xff\0"]]


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


def test_dlpack_goes_in_and_comes_out_even_for_bf16(server):
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert np.array_equal(np.from_dlpack(mirrored(server, "FP32", OnlyDLPack(array))), array)

    halves = _worker.bf16_tensor("BF16", np.uint16([[0x3F80]]))
    first = server.infer("mirror", {"BF16": OnlyDLPack(halves)}, outputs=["BF16"])
    assert mirrored(server, "BF16", OnlyDLPack(first.tensors[0])) == first["BF16"] == 0x3F80


def test_parameters_reach_the_model_and_come_back(server):
    tensor = pyruntime.Tensor("FP32", np.float32([[1]]), {"unit": "m"})
    parameters = {"a": True, "b": np.int8(-1), "c": 0.5, "d": "x"}
    response = server.infer("mirror", [tensor], outputs=["FP32"], parameters=parameters)
    assert response.parameters["seen"].replace(" ", "") == '{"a":true,"b":-1,"c":0.5,"d":"x"}'
    assert response.tensors[0].parameters() == {"unit": "m"}


def test_a_bf16_output_keeps_its_parameters(server):
    halves = _worker.bf16_tensor("BF16", np.uint16([[0x3F80]]), {"unit": "m"})
    (output,) = server.infer("mirror", [halves], outputs=["BF16"]).tensors
    assert output.triton_dtype() == halves.triton_dtype()
    assert output.parameters() == {"unit": "m"}


def test_neither_side_sees_what_the_other_does_to_an_array(server, repository):
    ones = np.ones(LARGE, np.float32)
    first = server.infer("vandal", {"X": ones})["Y"]
    first *= 2
    assert (server.infer("vandal", {"X": ones})["Y"] == -1).all()
    assert (first == -2).all()

    with Gate(repository, "gated") as gate:
        gate.start(server, x(0))
        later = server.stream("gated", {"X": ones})
        ones[:] = 5
    assert (next(later)["Y"] == 1).all()


def test_threads_and_their_loops_each_get_their_own_answers(server):
    async def together(start):
        calls = [
            server.async_infer("twice", x(*[start + i] * (1 + i % 2 * 4000))) for i in range(50)
        ]
        return [one["Y"][-1] - start for one in await asyncio.gather(*calls)]

    def alone(start):
        return [server.infer("twice", x(start + i))["Y"][0] - start for i in range(50)]

    with ThreadPoolExecutor(6) as threads:
        jobs = [threads.submit(alone, 100 * n) for n in range(3)]
        jobs += [threads.submit(asyncio.run, together(1000 * n)) for n in range(3)]
        assert [job.result() for job in jobs] == [list(range(2, 52))] * 6


def test_a_blocking_call_works_under_a_running_loop(server):
    async def cell():
        return server.infer("increment", x(1))

    assert asyncio.run(cell())["Y"] == 2


def test_sequences_keep_their_state_apart(server):
    def send(name, digit, **flags):
        return server.infer("digits", x(digit), sequence_id=name, **flags)["Y"]

    assert (send(7, 1, sequence_start=True), send("7", 5, sequence_start=True)) == (1, 5)
    assert (send(7, 2, sequence_end=True), send("7", 6, sequence_end=True)) == (12, 56)
    with pytest.raises(pyruntime.InvalidArgumentError, match="START"):
        send(7, 3)


@pytest.mark.parametrize("size", [1, 5000])
def test_a_stream_gives_every_response_in_order(server, size):
    async def collect():
        return [one["Y"][-1] async for one in server.stream("counted", x(300, size))]

    assert [one["Y"][-1] for one in server.stream("counter", x(300, size))] == list(range(300))
    assert asyncio.run(collect()) == list(range(1, 301))
    assert list(server.stream("counter", x(0, size))) == []
    assert [one["Y"] for one in server.stream("increment", x(size))] == [size + 1]


def test_a_stream_raises_an_error_and_may_be_read_on(server):
    stream = server.stream("counter", x(1, 1), parameters={"stumbles": True})
    with pytest.raises(pyruntime.InternalError, match="stumbled"):
        next(stream)
    assert [one["Y"] for one in stream] == [0]


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_an_unread_stream_holds_its_model_back_until_it_is_left(server, repository, how):
    stream = server.stream("counter", x(-1, 5000), request_id=how)
    next(stream)
    assert len(list(server.stream("counter", x(1000, 1)))) == 1000
    if how == "cancel":
        stream.cancel()
        assert list(stream) == []
    else:
        del stream
    note = repository / "counter/1" / f"cancelled-{how}"
    assert int(wait_until(lambda: note.exists() and note.read_text())) < 200


def test_a_request_that_timed_out_or_was_cancelled_never_runs(server, repository):
    def waiting():
        return metric(server, 'nv_inference_pending_request_count{model="gated"')

    async def leave():
        task = asyncio.create_task(server.async_infer("gated", x(3)))
        await asyncio.to_thread(wait_until, waiting)
        task.cancel()
        await asyncio.wait([task])

    server.infer("gated", x(0))  # so that it is known to be slow
    with Gate(repository, "gated") as gate:
        gate.start(server, x(1))
        with pytest.raises(pyruntime.DeadlineExceededError):
            server.infer("gated", x(2), timeout=0.01)
        asyncio.run(leave())
        wait_until(lambda: not waiting())
    server.infer("gated", x(4))
    assert gate.executions() == [[1], [4]]


@pytest.mark.parametrize(("number", "cause"), [(-1, "exited with status 3"), (-2, "signal 11")])
def test_a_crash_is_named_and_the_model_comes_back(server, number, cause):
    with pytest.raises(pyruntime.Error, match=cause):
        server.infer("gated", x(number))
    wait_until(lambda: server.is_ready("gated"))
    assert server.infer("gated", x(1))["Y"] == 1


@pytest.mark.parametrize(
    ("model", "inputs", "options", "kind", "words"),
    [
        ("absent", x(1), {}, "NotFoundError", "unknown model: 'absent'"),
        ("increment", x(1), {"version": 2}, "NotFoundError", "version 2"),
        ("counter", x(1, 1), {}, "UnsupportedError", "decoupled.*stream"),
        ("\ud800", x(1), {}, "InvalidArgumentError", "expected Unicode"),
        ("increment", {"X": np.ones(LARGE)}, {}, "InvalidArgumentError", "FP64"),
        ("increment", {"X": np.complex64([1])}, {}, "InvalidArgumentError", "input 'X'.*complex"),
        ("increment", {"X": [1.0]}, {}, "InvalidArgumentError", "input 'X' is a list"),
        ("increment", [np.ones(1)], {}, "InvalidArgumentError", "dict of arrays"),
        ("increment", x(1), {"outputs": "Y"}, "InvalidArgumentError", "expected a list"),
        ("increment", x(1), {"outputs": ["Z"]}, "InvalidArgumentError", "'Z'"),
        ("increment", x(1), {"priority": -1}, "InvalidArgumentError", "'priority'"),
        ("increment", x(1), {"timeout": -1}, "InvalidArgumentError", "timeout is -1"),
        ("increment", x(1), {"parameters": {"a": 2**64}}, "InvalidArgumentError", "'a'"),
    ],
)
def test_a_mistake_is_an_error_of_its_own_type(server, model, inputs, options, kind, words):
    with pytest.raises(getattr(pyruntime, kind), match=words):
        server.infer(model, inputs, **options)


def test_a_misspelt_option_is_refused(server):
    with pytest.raises(TypeError, match="no option 'time_out'"):
        server.infer("increment", x(1), time_out=1)


def test_the_server_describes_itself_and_its_models(server):
    assert server.is_ready()
    assert server.is_ready("twice", version=1)
    assert not server.is_ready("absent")
    assert server.addresses == {}
    assert server.metadata()["name"] == "pyruntime"
    assert server.metadata("twice")["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1]}]
    assert server.config("counter")["model_transaction_policy"] == {"decoupled": True}
    assert {"name": "twice", "version": "1", "state": "READY"} in server.index()
    assert [one["name"] for one in server.statistics("twice")["model_stats"]] == ["twice"]
    with pytest.raises(pyruntime.NotFoundError):
        server.metadata("absent")


def test_a_models_log_follows_the_programs_logging(server, caplog):
    with caplog.at_level(logging.DEBUG, "pyruntime"):
        mirrored(server, "FP32", np.float32([[1]]))
        wait_until(lambda: "mirroring" in caplog.text)
