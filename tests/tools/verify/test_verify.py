"""`python -m pyruntime.verify`, against a running server."""

import json
import re
import subprocess
import sys
import zipfile

import msgspec
import numpy as np
import pytest
from gates import Gate
from harness import X_TO_Y, free_ports, serve, write_chain, write_ensemble, write_expression
from inference_graphs import Mock, ask, chain, graph, node, step, v2_body, write_graphs
from pipelines import write_pipelines, write_step

from pyruntime.common.transcript import RecordedCall
from pyruntime.tools.verify.command import main
from pyruntime.tools.verify.comparison import WiringCheck

# Its second element gains a thousandth with each call.
DRIFTING = "x + np.float32([0, 1e-3]) * next(vars(self).setdefault('calls', iter(range(999))))"

KEY = "--header=Key: right"

PIPELINES = {
    "joined": """
        steps:
          - {name: inc}
          - {name: twice}
          - name: minus
            inputs: [inc, twice]
            tensorMap: {inc.outputs.Y: A, twice.outputs.Y: B}
          - {name: scaled, triggers: [minus.outputs.NEVER]}
        output: {steps: [minus, inc]}
    """,
    "looped": """
        allowCycles: true
        maxStepRevisits: 5
        steps:
          - {name: until, inputs: [looped.inputs, until.outputs.X], inputsJoinType: any}
        output: {steps: [until.outputs.Y]}
    """,
    "outer": """
        steps: [{name: wavers}, {name: inc, inputs: [wavers], tensorMap: {wavers.outputs.Y: X}}]
        output: {steps: [inc]}
    """,
    "aside": "{steps: [{name: inc}, {name: gated}], output: {steps: [inc]}}",
    "scaling": "{steps: [{name: scaled}], output: {steps: [scaled]}}",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify") / "models"
    write_expression(root, "inc", "np.add(x, 1, out=x)")
    write_expression(root, "twice", "x * 2")
    write_expression(root, "drifting", DRIFTING)
    write_expression(root, "broken", "1 / 0")
    write_expression(root, "cached", "x", X_TO_Y + "response_cache { enable: true }")
    write_expression(root, "stateful", "x", X_TO_Y + "sequence_batching {}")
    words = X_TO_Y.replace("FP32", "STRING")
    write_expression(root, "echo", "x", words)
    write_step(root, "minus", "{'Y': A - B}", inputs=("A", "B"))
    write_step(root, "until", "{'X': X + 1} if X[0] < 3 else {'Y': X}", outputs=("X", "Y"))
    write_step(root, "scaled", "{'Y': X * eval(request.parameters())['by']}")
    Gate(root, "gated").write()
    write_chain(root, "line", ["inc", "twice", "inc"])
    write_chain(root, "wavers", ["inc", "drifting", "twice"])
    write_chain(root, "words", ["echo"], words)
    for model in ("broken", "cached", "stateful"):
        write_chain(root, f"via-{model}", ["inc", model])
    fork = [("inc", {"X": "X"}, {"Y": "a"}), ("twice", {"X": "X"}, {"Y": "b"})]
    write_ensemble(root, "fork", [*fork, ("minus", {"A": "a", "B": "b"}, {"Y": "Y"})])
    return root


@pytest.fixture(scope="module")
def server(models):
    with Mock() as mock:
        both = node("Ensemble", step("inc", name="a"), step("line", name="b"))
        tested = chain("inc", "twice", condition="outputs")
        graphs = write_graphs(
            models.parent / "graphs.yaml",
            graph("kserve", chain("inc", "twice")),
            graph("split", node("Splitter", step("inc", weight=50), step("twice", weight=50))),
            graph("both", node("Sequence", {"nodeName": "both"}), {"both": both}),
            graph("sw", node("Switch", {"nodeName": "to", "condition": "inputs"}), {"to": tested}),
            graph("far", node("Sequence", "inc", step(mock.url("echo"), name="away"))),
        )
        pipelines = write_pipelines(models.parent / "pipelines.yaml", PIPELINES)
        flags = [f"--graph={graphs}", pipelines, "--cache-config=local,size=100000"]
        flags.append("--http-restricted-api=trace:key=right")
        with serve(models, *flags) as running:
            yield running


@pytest.fixture
def verify(server, tmp_path, capsys):
    """Gives the exit status, each step with its outcome, and all that was printed."""

    def run(name, *flags, request=None, key=KEY):
        path = tmp_path / "request.json"
        path.write_text(json.dumps(request or v2_body([1, 2]), indent=1), "utf-8-sig", None, "\r\n")
        status = main([name, f"--input={path}", f"--url={server.http}", key, *flags])
        printed = "".join(capsys.readouterr())
        rows = [re.sub(r"[\d.]+ ms", "", line) for line in printed.split("\n\n")[0].splitlines()]
        return status, [" ".join(row.split()) for row in rows[1:]], printed

    return run


def test_every_step_is_listed_with_its_two_times(server, tmp_path):
    np.savez(tmp_path / "large.npz", X=np.arange(100_000, dtype=np.float32))
    command = [sys.executable, "-m", "pyruntime.verify", "line", "--input", tmp_path / "large.npz"]
    printed = subprocess.check_output([*command, KEY, "--url", f"http://{server.http}"], text=True)

    steps = re.findall(r"(?m)^line/(\w+)\S* +[\d.]+ ms +[\d.]+ ms  same$", printed)
    assert steps == ["inc", "twice", "inc"]
    assert printed.endswith("Nothing differs, in 3 calls.\n")


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("fork", 3),
        ("kserve", 2),
        ("split", 1),
        ("both", 4),
        ("sw", 2),
        ("joined", 3),
        ("looped", 3),
    ],
)
def test_a_sound_graph_of_any_dialect_agrees(verify, name, calls):
    status, rows, printed = verify(name)
    assert (status, sum(row.endswith(" same") for row in rows)) == (0, calls), printed


def test_a_step_that_was_not_taken_is_listed(verify):
    assert "joined/scaled did not run" in verify("joined")[1]


@pytest.mark.parametrize("name", ["kserve", "line", "both"])
def test_the_request_may_be_of_the_v1_protocol(verify, name):
    assert verify(name, request={"instances": [1, 2]})[0] == 0


def test_a_step_gets_the_requests_parameters_again(verify):
    assert verify("scaling", request=v2_body([1], parameters={"by": 3}))[1] == [
        "scaling/scaled same",
        "scaling",
    ]


def test_strings_may_come_from_numpy(verify, tmp_path):
    np.savez(tmp_path / "words.npz", X=np.array(["é", ""]))
    assert verify("words", f"--input={tmp_path}/words.npz")[0] == 0


def test_a_damaged_npz_is_refused_by_name(tmp_path, capsys):
    path = tmp_path / "damaged.npz"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("X.npy", b"\xff" * 8)
        archive.getinfo("X.npy").compress_type = zipfile.ZIP_DEFLATED  # which those bytes are not
    assert main(["line", f"--input={path}"]) == 2
    assert f"error: {path}: " in capsys.readouterr().err


def test_only_the_step_that_differs_is_blamed_however_deep_it_lies(verify):
    status, rows, printed = verify("outer")

    assert status == 1
    assert rows == [
        "outer/wavers/inc same",
        "outer/wavers/drifting DIFFERS",
        "outer/wavers/twice same",
        "outer/wavers",
        "outer/inc same",
        "outer",
    ]
    assert "at outer/wavers/drifting: output 'Y' differs in 1 of 2 elements" in printed
    assert ", by up to 0.001; [1] is 3.0" in printed
    assert "random, or keeps state" in printed


@pytest.mark.parametrize("flag", ["--atol=0.01", "--rtol=0.01"])
def test_a_tolerance_lets_a_small_difference_pass(verify, flag):
    assert verify("wavers", flag)[0] == 0


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("far", "far/away not replayed: it runs on another server"),
        ("via-cached", "via-cached/cached not replayed: its answers are cached"),
        ("via-stateful", "via-stateful/stateful not replayed: it is stateful"),
    ],
)
def test_a_step_that_cannot_be_replayed_leaves_the_proof_incomplete(verify, name, row):
    sequence = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
    status, rows, _ = verify(name, request=v2_body([1], parameters=sequence))
    assert (status, rows[1]) == (3, row)


def test_a_side_step_is_not_waited_for(verify, models):
    with Gate(models, "gated"):
        status, rows, _ = verify("aside")
    assert status == 0
    assert "aside/gated not awaited: the graph answered without it" in rows


@pytest.mark.parametrize(
    ("name", "flag", "words"),
    [
        ("via-broken", "", "it fails both ways"),
        ("absent", "", "404"),
        ("inc", "", "has no steps"),
        ("words", "", "The graph failed"),
        ("line", "--model-version=9", "404"),
        ("line", "--input=/absent.json", "No such file"),
        ("line", f"--input={__file__}", "400"),
        ("line", "--url=grpc://localhost", "expected the like of"),
    ],
)
def test_what_cannot_be_verified_says_why(verify, name, flag, words):
    status, _, printed = verify(name, *filter(None, [flag]))
    assert status == 2
    assert words in printed


def test_a_request_with_too_much_to_record_is_refused(verify, tmp_path):
    np.savez(tmp_path / "large.npz", X=np.zeros(5 << 20, np.float32))
    status, _, printed = verify("line", f"--input={tmp_path}/large.npz")
    assert status == 2
    assert "use a smaller input" in printed


def test_the_tensors_between_steps_need_the_key_for_traces(verify):
    status, _, printed = verify("line", key="--header=key: wrong")
    assert status == 2
    assert "403" in printed


def test_a_key_may_come_from_a_file(verify, tmp_path):
    (tmp_path / "keys").write_text("# Für uns\nKey: right\n", "utf-8-sig", newline="\r\n")
    assert verify("line", key=f"--header=@{tmp_path}/keys")[0] == 0


def test_a_server_that_is_not_there_is_named(verify):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    status, _, printed = verify("line", f"--url={url}")
    assert status == 2
    assert f"no answer from {url}" in printed


def test_a_tensor_that_went_the_wrong_way_is_caught(server):
    reply = ask(server, "/v2/trace/models/fork/infer", v2_body([5]), {"key": "right"})
    fork = msgspec.msgpack.decode(reply.body, type=RecordedCall)
    minus = fork.calls[-1]
    assert WiringCheck(fork).miswired_input(minus) is WiringCheck(fork).miswired_output() is None

    a, b = minus.inputs
    a.data, b.data, fork.outputs[0].data = b.data, a.data, a.data

    assert WiringCheck(fork).miswired_input(minus).startswith("input 'A'")
    assert WiringCheck(fork).miswired_output().startswith("output 'Y'")
