"""InferenceGraphs of local models, called with V1 bodies, V2 bodies and tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gates import Gate
from harness import refusal, serve, wait_until, write_expression
from inference_graphs import Mock, ask, chain, graph, node, predict, step, v2_body, write_graphs
from tritonclient.utils import InferenceServerException

INTEGERS = """
input { name: "X" data_type: TYPE_INT32 dims: [-1] }
output { name: "Y" data_type: TYPE_INT32 dims: [-1] }
"""
V1 = {"instances": [1, 2]}


def split(weight):
    steps = step("inc", weight=weight), step("double", weight=100 - weight)
    return graph("split", node("Splitter", *steps))


def graphs(url):
    return [
        graph("three", chain("inc", "double", "inc")),
        graph("mapped", chain("inc", "negate", url("echo"), mapPredictionsToInstances=True)),
        graph("unmapped", chain("inc", url("echo"))),
        graph("again", node("Sequence", "inc", "double")),
        graph("both", node("Ensemble", step("inc", name="a"), step("three", name="b"))),
        graph("partly", node("Ensemble", step("inc", name="a"), step("broken", name="b"))),
        graph("wholly", node("Ensemble", "inc", step("broken", dependency="Hard"))),
        graph("fails-first", chain("broken", "inc")),
        graph("falls-back", node("Sequence", "broken", "inc")),
        graph("nested", chain("inc", "three")),
        graph("if-large", chain("inc", "double", condition="outputs.0.data.#(>10)")),
        graph(
            "pick",
            node(
                "Switch",
                step("inc", condition="[parameters].#(route==up)"),
                step("double", condition="inputs.#(shape.0>2)"),
            ),
        ),
        graph("to-v1", chain("inc", url("tag/v1:predict"), url("text"))),
        graph("from-v1", chain(url("echo/m:predict"), "inc")),
        graph("with-remote", node("Ensemble", "inc", url("echo/m:predict"), url("fail/503"))),
        graph(
            "after-prose",
            node("Sequence", url("text/502"), {"nodeName": "all", "data": "$response"}),
            {"all": node("Ensemble", "inc")},
        ),
        graph("impatient", chain("gated", "inc"), routerTimeouts={"serviceClient": 1}),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kserve")


@pytest.fixture(scope="module")
def server(folder):
    models = folder / "models"
    write_expression(models, "inc", "x + 1")
    write_expression(models, "double", "x * 2")
    write_expression(models, "negate", "-x", INTEGERS)
    write_expression(models, "broken", "int('no luck')")
    Gate(models, "gated").write()
    with Mock() as mock:
        paths = [
            write_graphs(folder / "g.yaml", *graphs(mock.url)),
            write_graphs(folder / "split.yaml", split(100)),
        ]
        polling = "--model-control-mode=poll", "--repository-poll-secs=1"
        with serve(models, *(f"--graph={path}" for path in paths), *polling) as server:
            yield server


def lists(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("three", [5, 7]),
        ("again", [2, 4]),
        ("nested", [7, 9]),
        ("falls-back", [2, 3]),
        ("from-v1", [2, 3]),
    ],
)
def test_a_graph_answers_in_the_protocol_that_it_was_asked_in(server, name, values):
    assert predict(server, name, V1) == (200, {"predictions": values})
    assert lists(server.infer(name, [1, 2])) == {"Y": values}
    for path in (f"/v1/models/{name}:predict", f"/v2/models/{name}/infer"):
        status, body = ask(server, path, v2_body([1, 2], id="7"))
        assert (status, body["id"], body["outputs"][0]["data"]) == (200, "7", values)


def test_large_tensors_pass_between_steps_uncopied(server):
    def copied():
        return server.metric("pyruntime_copied_bytes", model="double")

    x, before = np.arange(1 << 18, dtype=np.float32), copied()
    np.testing.assert_array_equal(server.infer("three", x)["Y"], (x + 1) * 2 + 1)
    assert copied() == before


def test_predictions_take_the_type_of_the_next_input(server):
    assert predict(server, "mapped", V1) == (200, {"instances": [-2, -3]})
    assert predict(server, "unmapped", V1) == (200, {"predictions": [2, 3]})
    many = list(range(50_000))
    assert predict(server, "mapped", {"instances": many}).body["instances"][-1] == -50_000
    assert (
        "element 1 is not an integer"
        in predict(server, "mapped", {"instances": [1, 0.5]}).body["error"]
    )


def test_an_ensemble_is_keyed_by_step(server):
    assert predict(server, "both", V1).body == {
        "a": {"predictions": [2, 3]},
        "b": {"predictions": [5, 7]},
    }
    assert predict(server, "both", v2_body([1])).body["b"]["outputs"][0]["data"] == [5]
    assert lists(server.infer("both", [1])) == {"a.Y": [2], "b.Y": [5]}
    assert lists(server.infer("both", [1], outputs=["b.Y"])) == {"b.Y": [5]}


def test_a_graphs_metadata_comes_from_its_steps(server):
    metadata = ask(server, "/v2/models/both").body
    assert metadata["platform"] == "kserve_inference_graph"
    assert metadata["inputs"] == [{"name": "X", "datatype": "FP32", "shape": [-1]}]
    assert [output["name"] for output in metadata["outputs"]] == ["a.Y", "b.Y"]


def test_a_failed_soft_step_shows_beside_the_others(server):
    assert "no luck" in predict(server, "partly", V1).body["b"]["error"]
    status, body = ask(server, "/v2/models/partly/infer", v2_body([1]))
    assert (status, [output["name"] for output in body["outputs"]]) == (200, ["a.Y"])
    assert "no luck" in body["parameters"]["b.error"]


@pytest.mark.parametrize("name", ["wholly", "fails-first"])
def test_a_failure_that_decides_the_answer_is_the_models_own(server, name):
    status, body = predict(server, name, V1)
    assert (status, "no luck" in body["error"]) == (500, True)
    with pytest.raises(InferenceServerException, match="no luck"):
        server.infer(name, [1])


def test_a_body_that_a_step_cannot_take_is_the_clients_mistake(server):
    status, body = predict(server, "three", {"rows": [1]})
    assert status == 400
    assert body["error"].startswith("node 'root', step 'inc#0': expected a JSON object with")


def test_conditions_see_tensors_as_v2_json(server):
    assert lists(server.infer("if-large", [1])) == {"Y": [2]}
    assert lists(server.infer("if-large", [1, 10])) == {"Y": [4, 22]}
    assert lists(server.infer("pick", [5], parameters={"route": "up"})) == {"Y": [6]}
    assert lists(server.infer("pick", [5, 6, 7])) == {"Y": [10, 12, 14]}
    assert lists(server.infer("pick", {"H": np.ones(1, np.float16)})) == {"H": [1]}


def test_remote_replies_become_tensors_for_a_caller_who_sent_them(server):
    body = ask(server, "/v2/models/with-remote/infer", v2_body([1])).body
    assert {one["name"]: one["data"] for one in body["outputs"]} == {"0.Y": [2], "1.instances": [1]}
    assert "status 503" in body["parameters"]["2.error"]
    with pytest.raises(InferenceServerException, match="reply is not tensors"):
        server.infer("to-v1", [1])


def test_an_ensemble_cannot_merge_prose_that_a_model_passes_on(server):
    assert "needs a JSON object" in predict(server, "after-prose", V1).body["cause"]


def test_service_client_bounds_a_local_step_too(server, folder):
    with Gate(folder / "models", "gated"):
        status, body = predict(server, "impatient", V1)
    assert (status, body["cause"]) == (500, "node 'root', step 'gated': no reply in 1 s")


def test_editing_the_weights_moves_the_traffic_and_drops_nothing(server, folder):
    answers, done = [], threading.Event()

    def send():
        while not done.wait(0.005):
            answers.append(predict(server, "split", {"instances": [5]}))

    old, new = (200, {"predictions": [6]}), (200, {"predictions": [10]})
    with ThreadPoolExecutor(2) as clients:
        sending = [clients.submit(send) for _ in range(2)]
        try:
            wait_until(lambda: old in answers)
            write_graphs(folder / "split.yaml", split(0))
            wait_until(lambda: answers[-5:] == [new] * 5)
        finally:
            done.set()
    assert [one.exception() for one in sending] == [None, None]
    assert all(answer in (old, new) for answer in answers)
    assert (
        server.metric("pyruntime_graph_step_success", model="split", node="root", step="double")
        >= 5
    )


def test_an_unknown_service_stops_the_server(tmp_path):
    write_expression(tmp_path / "models", "inc", "x + 1")
    path = write_graphs(tmp_path / "g.yaml", graph("g", chain("inc", "incc")))
    log = refusal(tmp_path / "models", f"--graph={path}")
    assert "g.yaml:" in log
    assert "spec.nodes.root.steps[1].serviceName" in log
