"""Graphs and models from manifests, as models of the repository."""

import json
import subprocess
import sys

import pytest
from harness import X_TO_Y, refusal, serve, wait_until, write_chain, write_expression, write_model
from manifest_writing import pipeline, sequence, splitter, stored_model, write_manifests
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException
from wire import fetch

STREAMER = "class TritonPythonModel:\n    def execute(self, requests): pass"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")
    models = root / "models"
    write_expression(models, "inc", "x + 1")
    write_expression(models, "double", "x * 2")
    write_model(models, "stream", X_TO_Y + "model_transaction_policy { decoupled: true }", STREAMER)
    write_model(models, "broken", X_TO_Y, "1 / 0")
    write_scripted(models, "scripted")
    write_chain(models, "twice", ["inc", "inc"])
    write_chain(models, "over_graphs", ["chain", "piped"])
    write_chain(models, "ring", ["ringed"])
    stored = stored_model("stored", write_expression(root / "bucket", "artifact", "x - 3"))
    write_manifests(
        root / "graphs" / "a.yaml",
        sequence("outer", "chain", "piped", "twice", "stored"),
        sequence("chain", "inc", "double"),
        stored,
        stored_model("inc", root / "nowhere"),
        {"apiVersion": "v1", "kind": "ConfigMap"},
    )
    write_manifests(root / "graphs" / "b.yml", stored, pipeline("piped", "double"))
    write_manifests(
        root / "graphs" / "wrong.yaml",
        sequence("typo", "inc", "duoble"),
        pipeline("streams", "stream"),
        sequence("on-broken", "broken"),
        sequence("ping", "pong"),
        pipeline("pong", "ping"),
        sequence("ringed", "ring"),
        splitter("uneven", inc=50, double=20),
        sequence("twin", "inc"),
        sequence("twin", "double"),
    )
    (root / "graphs" / "notes.txt").write_text("not: [a manifest")
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root / "models", f"--graph={root / 'graphs'}", "--exit-on-error=false") as running:
        yield running


@pytest.fixture(scope="module")
def explicit(root):
    flags = (f"--graph={root / 'graphs'}", "--model-control-mode=explicit", "--load-model=piped")
    with serve(root / "models", *flags) as running:
        yield running


def index(server):
    return {row["name"]: row for row in fetch(server.http, "/v2/repository/index", b"").json()}


def ready(server):
    return {name for name, row in index(server).items() if row.get("state") == "READY"}


@pytest.mark.parametrize(
    ("name", "platform"), [("chain", "kserve_inference_graph"), ("piped", "seldon_pipeline")]
)
def test_a_graph_is_a_model(server, name, platform):
    before = server.statistics(name).inference_stats.success.count
    server.infer(name, [1])
    assert server.statistics(name).inference_stats.success.count == before + 1
    metadata = fetch(server.http, f"/v2/models/{name}").json()
    assert (metadata["platform"], metadata["versions"]) == (platform, ["1"])
    assert fetch(server.http, f"/v2/models/{name}/config").json()["name"] == name
    assert server.answers(f"/v2/models/{name}/ready") and name in ready(server)


def test_a_graph_calls_graphs_ensembles_and_stored_models(server):
    assert server.infer("outer", [1])["Y"] == [(1 + 1) * 2 * 2 + 2 - 3]


def test_an_ensemble_calls_graphs(server):
    assert server.infer("over_graphs", [1])["Y"] == [8]


@pytest.mark.parametrize(("name", "expected"), [("chain", 8), ("piped", 6)])
def test_a_python_model_calls_a_graph(server, name, expected):
    code = f"""
        x = pb_utils.Tensor("X", np.float32([3]))
        call = pb_utils.InferenceRequest(
            model_name="{name}", inputs=[x], requested_output_names=["Y"]
        )
        result = call.exec().output_tensors()[0].as_numpy().tolist()
    """
    assert run_in(server, code) == [expected]


def test_skipped_documents_are_logged_once(server):
    index(server)  # which lists the files again
    assert server.log().count("skipped a document of the kind 'ConfigMap'") == 1
    assert server.log().count("Model 'inc': skipped: the model of that name in") == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("typo", "steps[1].serviceName: there is no model or graph named 'duoble'; did you mean"),
        ("streams", "steps[0].name: the model 'stream' is decoupled"),
        ("on-broken", "the model 'broken' failed to load"),
        ("ping", "in a loop: 'ping' -> 'pong' -> 'ping'"),
        ("pong", "in a loop: 'pong' -> 'ping' -> 'pong'"),
        ("ringed", "in a loop: 'ringed' -> 'ring' -> 'ringed'"),
        ("uneven", "100"),
        ("twin", "a different InferenceGraph, at "),
    ],
)
def test_a_wrong_graph_fails_alone_and_says_where(server, root, name, reason):
    row = index(server)[name]
    assert row["state"] == "UNAVAILABLE" and reason in row["reason"]
    assert row["reason"].startswith(f"{root}/graphs/wrong.yaml:")


def test_loading_a_graph_loads_its_steps_and_unloading_may_take_them(explicit):
    assert ready(explicit) == {"piped", "double"} and index(explicit)["outer"] == {"name": "outer"}
    with explicit.grpc_client() as client:
        client.load_model("outer")
        assert explicit.infer("outer", [1])["Y"] == [7]
        client.unload_model("inc")
        assert ready(explicit) == {"piped", "double", "stored"}
        client.load_model("inc")
        assert explicit.infer("outer", [1])["Y"] == [7]
        client.unload_model("outer", unload_dependents=True)
        assert ready(explicit) == {"piped", "double", "inc"}
        client.unload_model("inc")


def test_a_load_request_reads_the_file_again(explicit, root):
    path = write_manifests(root / "graphs" / "late.yaml", sequence("late", "double"))
    with explicit.grpc_client() as client:
        client.load_model("late")
        write_manifests(path, sequence("late", "double", "double"))
        assert explicit.infer("late", [1])["Y"] == [2]
        client.load_model("late")
        path.write_text("kind: [")
        with pytest.raises(InferenceServerException, match=r"late\.yaml:\d+:\d+: not valid YAML"):
            client.load_model("late")
        assert explicit.infer("late", [1])["Y"] == [4]
        with pytest.raises(InferenceServerException, match="a graph, which takes no 'config'"):
            client.load_model("piped", config="{}")
        client.unload_model("late")
    path.unlink()
    wait_until(lambda: "late" not in index(explicit))


@pytest.mark.parametrize("mode", ["none", "explicit"])
def test_a_file_that_cannot_be_read_stops_the_server(tmp_path, mode):
    (tmp_path / "a.yaml").write_text("kind: Pipline\napiVersion: mlops.seldon.io/v1alpha1")
    flags = (f"--graph={tmp_path}/a.yaml", f"--graph={tmp_path}/absent.yaml")
    log = refusal(tmp_path, *flags, f"--model-control-mode={mode}")
    assert "a.yaml:1: kind: found 'Pipline'; did you mean 'Pipeline'?" in log
    assert "absent.yaml: cannot read it, for --graph: No such file" in log


def test_the_graph_json_flag_loads_in_explicit_mode(root):
    spec = json.dumps(sequence("", "inc")["spec"])
    with serve(root / "models", f"--graph-json={spec}", "--model-control-mode=explicit") as server:
        assert fetch(server.http, "/v1/models").json() == {"models": ["inc", "inference-graph"]}


def test_a_server_without_graphs_imports_no_yaml():
    code = "import sys, pyruntime.check, pyruntime.server; sys.exit('yaml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd="/").returncode == 0
