"""Fused steps answer as they do apart: each ensemble here has a twin, `NAME_apart`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from gates import Gate
from harness import (
    X_TO_Y,
    infer_inputs,
    refusal,
    serve,
    signature,
    wait_until,
    write_chain,
    write_ensemble,
    write_expression,
    write_model,
)
from onnx_models import DOUBLE, write_onnx
from tritonclient.utils import InferenceServerException
from wire import fetch, infer_json

from pyruntime.options.resolve import parse_options

LARGE = 100_000  # elements, which lie in the pool


def model_of(*lines):
    """The lines answer `request`, whose first input is `x`."""
    body = "\n        ".join(lines)
    return f"""
import json, os, threading
import numpy as np
import triton_python_backend_utils as pb

def reply(parameters=None, **arrays):
    return pb.InferenceResponse([pb.Tensor(*one) for one in arrays.items()], None, parameters)

class TritonPythonModel:
    def initialize(self, args):
        self.args, self.kept = args, None

    def execute(self, requests):
        self.batch = len(requests)
        return [self.answer(one, one.inputs()[0].as_numpy()) for one in requests]

    def answer(self, request, x):
        {body}
"""


# Does what the request's parameter named after the model says.
MOODY = model_of(
    "mood = json.loads(request.parameters()).get(self.args['model_name'])",
    "send = request.get_response_sender().send",
    "if mood == 'raises': raise ValueError('no good')",
    "if mood == 'refuses': return pb.InferenceResponse(error=pb.TritonError('no', 3))",
    "if mood == 'rambles': return 'words'",
    "if mood == 'omits': return reply()",
    "if mood == 'retypes': return reply(Y=x.astype(np.int64))",
    "if mood == 'reshapes': return reply(Y=x[None])",
    "if mood == 'strides': return reply(Y=x[::-2])",
    "if mood == 'slices': return reply(Y=x[4:])",
    "if mood == 'drops': return None",
    "if mood == 'sends': send(reply(Y=x)); x += 5; return None",
    "if mood == 'defers': return threading.Timer(0.02, send, [reply(Y=x + 7)]).start()",
    "if mood == 'marks': return reply({'sequence_id': 3}, Y=x)",
    "if mood == 'calls': return reply(Y=pb.InferenceRequest(model_name='add', inputs=request."
    "inputs(), requested_output_names=['Y']).exec().output_tensors()[0].as_numpy())",
    "x *= 2",
    "return reply(Y=x)",
)
MOODS = "raises refuses rambles omits retypes reshapes strides slices drops sends defers calls"

TELLS = model_of(
    "seen = [request.request_id(), request.parameters(), request.correlation_id(),",
    "    sorted(request.requested_output_names()), self.args['model_name'],",
    "    self.args['model_instance_name'], self.args['model_version'], pb.get_model_dir()]",
    "return reply(Y=np.append(x, json.dumps(seen).encode()), Z=x)",
)


def write_twins(repository, name, steps, config=X_TO_Y):
    write = write_chain if isinstance(steps[0], str) else write_ensemble
    for twin in (name, f"{name}_apart"):
        write(repository, twin, steps, config)


def write_with_helpers(repository, name, number):
    source = "import early\nfrom . import near\n" + model_of(
        "import late, pickle",
        "assert type(pickle.loads(pickle.dumps(late.Thing()))) is late.Thing",
        "return reply(Y=np.append(x, np.float32([early.N, near.N, late.N])))",
    )
    folder = write_model(repository, name, X_TO_Y, source)
    for path in ("1/early.py", "1/near.py", "late.py"):
        (folder / path).write_text(f"N = {number}\nclass Thing: pass\n")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    path = tmp_path_factory.mktemp("fused")
    write_expression(path, "add", "x + 1")
    for name in ("first", "middle", "last"):
        write_model(path, name, X_TO_Y, MOODY)
    write_twins(path, "moods", ["first", "middle", "last"])
    write_twins(path, "part", ["add", "first", "middle", "add", "last"])

    for number, name in enumerate(("one", "two"), 1):
        write_with_helpers(path, name, number)
    write_twins(path, "helpers", ["one", "two", "one"])
    for number, name in enumerate(("three", "four"), 3):
        library = tmp_path_factory.mktemp("library")
        (library / "early.py").write_text(f"N = {number}")
        borrows = f"import sys; sys.path.insert(0, '{library}'); import early; del sys.path[0]"
        appends = model_of("return reply(Y=np.append(x, np.float32(early.N)))")
        write_model(path, name, X_TO_Y, borrows + appends)
    write_chain(path, "borrowers", ["three", "four", "one"])

    strings = signature(datatype="STRING")
    write_model(path, "tells", signature("X", "YZ", datatype="STRING"), TELLS)
    write_twins(path, "context", ["tells", "tells"], strings)

    # It keeps its input, and writes every answer in one buffer, which its reader then overwrites.
    keeps = model_of(
        "self.kept = self.kept or {}",
        "before, buffer = self.kept.setdefault(x.size, (x * 0, x * 0))",
        "buffer += x + before",
        "self.kept[x.size] = x, buffer",
        "return reply(Y=buffer, Z=x)",
    )
    write_model(path, "keeps", signature("X", "YZ"), keeps)
    joins = "a, b, c = (one.as_numpy() for one in request.inputs())", "a -= 1; b *= 3"
    write_model(path, "joins", signature("ABC"), model_of(*joins, "return reply(Y=a + b + c)"))
    steps = [
        ("keeps", {"X": "X"}, {"Y": "y", "Z": "z"}),
        ("first", {"X": "y"}, {"Y": "doubled"}),
        ("joins", {"A": "y", "B": "z", "C": "doubled"}, {"Y": "joined"}),
        ("joins", {"A": "joined", "B": "joined", "C": "y"}, {"Y": "Y"}),
    ]
    write_twins(path, "shares", steps)

    places = "x[1:] = x[:-1].copy(); x[0] = x.ctypes.data % 2**24; return reply(Y=x)"
    write_model(path, "places", X_TO_Y, model_of(places))
    write_chain(path, "in_place", ["add", "places", "places", "places"])

    copies = "instance_group { count: %d }\n"
    sample = 'inputs { key: "X" value { data_type: TYPE_FP32 dims: [1] zero_data: true } }'
    warm = f'{X_TO_Y}{copies % 2} model_warmup {{ name: "w" batch_size: 1 {sample} }}'
    warms = model_of("was, self.kept = self.kept, 1", "return reply(Y=x + was if was else x)")
    write_model(path, "warms", warm, warms)
    awaits = model_of("return reply(Y=x * 3)").replace("def execute", "async def execute")
    write_model(path, "awaits", X_TO_Y + copies % 3, awaits)
    write_twins(path, "copies", ["warms", "awaits"])

    Gate(path, "gate").write()
    Gate(path, "after").write()
    write_chain(path, "gated", ["gate", "after"])

    rows = "max_batch_size: 8\n"
    pairs = rows + signature(fields="dims: [2]")
    write_expression(path, "repeats", "np.repeat(x, int(x[0, 0]), axis=0)", pairs)
    column = rows + signature(fields="dims: [2] reshape { shape: [2, 1] }")
    write_expression(path, "columns", "x + x.ndim", column)
    write_onnx(path, "double", DOUBLE, pairs)
    write_twins(path, "shapes", ["repeats", "columns", "double", "columns"], pairs)

    together = "dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
    counts = model_of("return reply(Y=np.append(x, np.float32([[self.batch]]), axis=1))")
    gathers = model_of(
        "if x[0, 0] < 0: return pb.InferenceResponse(error=pb.TritonError('negative'))",
        "return reply(Y=x)",
    )
    write_model(path, "gathers", f"max_batch_size: 6\n{together}{X_TO_Y}", gathers)
    write_model(path, "twos", f"max_batch_size: 2\ndynamic_batching {{}}\n{X_TO_Y}", counts)
    write_model(path, "singly", f"max_batch_size: 6\n{X_TO_Y}", counts)
    write_chain(path, "batches", ["gathers", "twos", "singly"], f"max_batch_size: 1\n{X_TO_Y}")
    return path


@pytest.fixture(scope="module")
def server(repository):
    names = ["moods", "helpers", "context", "shares", "shapes", "batches"]
    names += ["borrowers", "in_place", "copies", "gated", "part:first,middle", "part:add#4,last"]
    with serve(repository, *(f"--fuse-steps={one}" for one in names), keeps_tensors=True) as live:
        yield live


def outcome(server, model, x, **options):
    """An error is given from the name of the step that it is about."""
    try:
        return {name: y.tolist() for name, y in server.infer(model, x, **options).items()}
    except InferenceServerException as error:
        return error.status(), error.message().rpartition("step '")[2]


def same(server, model, x, **options):
    fused = outcome(server, model, x, **options)
    assert fused == outcome(server, f"{model}_apart", x, **options)
    return fused


def test_fused_steps_never_reach_their_own_workers(server):
    def counts():
        return [server.statistics(one).inference_count for one in ("add", "first", "last", "part")]

    before = counts()
    assert server.infer("part", [1])["Y"] == 18
    assert np.subtract(counts(), before).tolist() == [1, 0, 0, 1]
    with server.grpc_client() as client:
        assert not any("+" in one.name for one in client.get_model_repository_index().models)
        assert not client.is_model_ready("part/first+middle")


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("step", ["first", "middle", "last"])
def test_whatever_a_step_does_the_answer_is_the_same(server, step, size):
    x = np.arange(size)
    assert same(server, "moods", x) == {"Y": (8 * x).tolist()}
    for mood in MOODS.split():
        same(server, "moods", x, parameters={step: mood})


def test_an_error_names_the_fused_group_and_the_step(server):
    with pytest.raises(InferenceServerException) as failure:
        server.infer("moods", [1], parameters={"middle": "raises"})
    assert failure.value.message() == (
        "in ensemble 'moods', step 'first+middle+last': step 'middle': "
        "model 'middle' failed: ValueError: no good"
    )


def test_only_the_last_step_may_mark_a_sequence(server):
    assert same(server, "moods", [1], parameters={"last": "marks"}) == {"Y": [4]}
    assert "only the last" in outcome(server, "moods", [1], parameters={"first": "marks"})[1]


def test_models_have_their_own_modules_of_the_same_name(server):
    for _ in range(2):
        assert same(server, "helpers", [0]) == {"Y": [0, 1, 1, 1, 2, 2, 2, 1, 1, 1]}


def test_a_module_is_a_models_own_though_its_folder_has_left_the_path(server):
    assert outcome(server, "borrowers", [0]) == {"Y": [0, 3, 4, 1, 1, 1]}


def test_each_step_sees_the_request_and_itself_as_it_does_apart(server):
    x = {"X": np.array([b"\xff\0"], object)}
    options = {"request_id": "r1", "parameters": {"k": 2}, "sequence_id": 7}
    given, *told = same(server, "context", x, **options)["Y"]
    assert given == b"\xff\0"
    assert [json.loads(one)[:5] for one in told] == 2 * [["r1", '{"k":2}', 7, ["Y"], "tells"]]


@pytest.mark.parametrize("size", [8, 4000, LARGE])
def test_no_step_can_change_what_another_keeps_or_reads(server, size):
    for turn in range(4):
        assert len(same(server, "shares", np.arange(size) % 9 + turn)["Y"]) == size


def test_a_large_tensor_that_nobody_keeps_is_not_copied(server):
    y = server.infer("in_place", np.zeros(LARGE))["Y"]
    assert y[0] == y[1] == y[2] != y[3] == 1


def test_steps_warm_up_and_may_be_coroutines_and_the_fewest_instances_count(server):
    assert same(server, "copies", [1]) == {"Y": [6]}
    assert len(server.workers("warms+")) == 2


def test_a_request_that_is_given_up_runs_no_further_step(server, repository):
    gate, after = Gate(repository, "gate"), Gate(repository, "after")
    with gate, server.grpc_client() as client:
        inputs = infer_inputs(tritonclient.grpc, {"X": np.float32([1])})
        call = client.async_infer("gated", inputs, lambda result, error: None)
        wait_until(gate.executions)
        call.cancel()
        wait_until(lambda: server.statistics("gated").inference_stats.fail.count)
    server.infer("gated", [2])
    assert after.executions() == [[2]]


def test_reshapes_and_batch_limits_hold_between_steps_of_any_backend(server):
    assert same(server, "shapes", [[2, 1]]) == {"Y": [[13, 11], [13, 11]]}
    _, message = same(server, "shapes", [[9, 1]])
    assert message.startswith("columns#2': inference request batch-size must be <= 8")


def test_a_batch_is_split_for_later_steps_and_an_error_stays_with_its_request(server):
    with ThreadPoolExecutor(6) as clients:
        failed, *others = clients.map(lambda n: outcome(server, "batches", [[n]]), range(-1, 5))
    assert failed[1] == "gathers': negative"
    numbers, in_twos, alone = zip(*(one["Y"][0] for one in others), strict=True)
    assert (numbers, sorted(in_twos), set(alone)) == ((0, 1, 2, 3, 4), [1, 2, 2, 2, 2], {1})


def test_the_live_view_draws_fused_steps_without_traffic_of_their_own(server):
    steps = fetch(server.http, "/ui/state?model=part").json()["chosen"]["steps"].values()
    assert [one["traffic"] is not None for one in steps] == [True, False, False, False, False]


def test_a_transcript_of_fused_steps_is_refused(server):
    reply = fetch(server.http, "/v2/trace/models/part/infer", infer_json([1]))
    assert "has fused steps" in reply.json()["error"]


def test_fused_workers_follow_reloads_crashes_and_unloads(tmp_path):
    gate = Gate(tmp_path, "gate").write()
    write_expression(tmp_path, "add", "x + 1", X_TO_Y + "version_policy { all {} }")
    steps = [
        ("gate", {"X": "X"}, {"Y": "a"}),
        ("add", {"X": "a"}, {"Y": "b"}, 1),
        ("add", {"X": "b"}, {"Y": "Y"}),
    ]
    write_ensemble(tmp_path, "e", steps)
    flags = "--model-control-mode=explicit", "--load-model=e", "--fuse-steps=e"
    with serve(tmp_path, *flags) as server, server.grpc_client() as client:
        (old,) = server.workers("gate+")
        with gate:
            begun = gate.start(server, [1], "e")
            write_expression(tmp_path, "add", "x + 10", X_TO_Y + "version_policy { all {} }", 2)
            client.load_model("add")
            assert len(server.workers("gate+")) == 2
        assert begun.result()["Y"] == 3
        assert server.infer("e", [1])["Y"] == 12
        wait_until(lambda: old not in server.workers("gate+"))
        assert gate.pids() == [old.pid, server.workers("gate+")[0].pid]

        with pytest.raises(InferenceServerException, match=r"worker of model 'gate\+add#2\+add#3'"):
            server.infer("e", [-1], client_timeout=30)
        assert server.infer("e", [1])["Y"] == 12

        client.unload_model("add")
        wait_until(lambda: not server.workers("gate+"))
        assert not client.is_model_ready("e")

        (gate.folder / "broken").touch()  # its own worker has loaded, and a fused one cannot
        client.load_model("add")
        with pytest.raises(InferenceServerException, match=r"step 'gate': .* the weights are gone"):
            server.infer("e", [1])
        (gate.folder / "broken").unlink()
        client.load_model("e")
        assert server.infer("e", [1])["Y"] == 12
        assert gate.pids()[-1] in [one.pid for one in server.workers("gate+")]

        client.unload_model("e")
        wait_until(lambda: not server.workers("gate+"))


def test_what_cannot_be_fused_is_refused_by_name(tmp_path):
    obstacles = {
        "stateful": ("sequence_batching {}", "it has sequence_batching"),
        "streams": ("model_transaction_policy { decoupled: true }", "it is decoupled"),
        "cached": ("response_cache { enable: true }", "it enables response_cache"),
        "placed": ("instance_group { kind: KIND_MODEL }", "it has an instance that is not"),
        "wants_gpu": (
            'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }',
            "it takes inputs on a GPU",
        ),
        "timed": (
            'parameters { key: "EXECUTION_TIMEOUT_SECONDS" value { string_value: "9" } }',
            "it has EXECUTION_TIMEOUT_SECONDS",
        ),
    }
    for name, (config, _) in obstacles.items():
        write_expression(tmp_path, name, "x", X_TO_Y + config)
    write_expression(tmp_path, "a", "x")
    write_expression(tmp_path, "single", "x")
    write_expression(tmp_path, "rows", "x", X_TO_Y + "max_batch_size: 2")
    write_chain(tmp_path, "inner", ["a"])
    write_chain(tmp_path, "nested", ["a"])
    write_chain(tmp_path, "odd", [*obstacles, "nested"])
    write_chain(tmp_path, "mixed", ["a", "rows"])
    for name in ("gap", "misspelt", "twice"):
        write_chain(tmp_path, name, ["a", "a", "a"])
    write_model(tmp_path, "imports", X_TO_Y, "import colorsys" + model_of("pass"))
    first = "import os, sys; sys.path.insert(0, os.path.dirname(__file__))"
    shadows = write_model(tmp_path, "shadows", X_TO_Y, first + model_of("pass"))
    (shadows / "1/colorsys.py").touch()
    write_chain(tmp_path, "clash", ["imports", "shadows"])
    expected = {
        "clash": "'imports+shadows' did not load: model 'shadows' has a module 'colorsys', but",
        "inner": "step 'a' is alone",
        "mixed": "step 'rows' has a batch dimension and step 'a' has none",
        "gap:a#1,a#3": "the steps are not consecutive: step 'a#2' reads from step 'a#1'",
        "misspelt:a#1,b": "there is no step 'b'",
        "twice:a#1,a#2": "step 'a#2' is named twice",
        "single": "it is not an ensemble",
    }
    flags = (f"--fuse-steps={one}" for one in (*expected, "twice:a#2,a#3", "odd", "absent"))
    log = refusal(tmp_path, *flags)
    for choice, problem in expected.items():
        assert f"--fuse-steps={choice.partition(':')[0]}: {problem}" in log
    for name, (_, why) in (obstacles | {"nested": ("", "it is a graph")}).items():
        assert f"--fuse-steps=odd: step {name!r} cannot be fused: {why}" in log
    assert "--fuse-steps names ['absent']" in log


@pytest.mark.parametrize("value", ["", "e:", "e:a", "e:a,,b", ":a,b"])
def test_the_flag_needs_an_ensemble_and_two_steps_or_none(value, capsys):
    with pytest.raises(SystemExit):
        parse_options(["--model-repository=.", f"--fuse-steps={value}"])
    assert "ENSEMBLE:STEP,STEP" in capsys.readouterr().err
