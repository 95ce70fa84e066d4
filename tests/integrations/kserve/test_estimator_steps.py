"""InferenceGraphs of scikit-learn and XGBoost models, local and remote, in each protocol."""

import numpy as np
import pandas as pd
import pytest
from estimator_models import FLOWERS, X, Y, boosted, logistic, save
from harness import free_ports, serve
from inference_graphs import chain, graph, node, predict, step, write_graphs
from manifest_writing import inference_service
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

CLASSES = [0, 1, 2]
SEQUENCES = ["local", "nested", "to-http", "to-grpc", "from-http", "far"]


def graphs(http, grpc):
    def v2(model):
        return f"http://127.0.0.1:{http}/v2/models/{model}/infer"

    halves = step("linear", weight=50), step("linear", weight=50)
    panel = step("split", name="l"), step("boosted", name="b"), step("linear", name="b.2")
    return [
        graph("split", node("Splitter", *halves)),
        graph("local", chain("same", "linear")),
        graph("nested", chain("same", "split")),
        graph("to-http", chain("same", v2("linear"))),
        graph("to-grpc", chain("same", f"grpc://127.0.0.1:{grpc}/linear")),
        graph("from-http", chain(v2("same"), "linear")),
        graph("far", chain(v2("same"), v2("linear"))),
        graph("panel", node("Ensemble", *panel)),
        inference_service("table", {"sklearn": {"storageUri": "table"}}),
    ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimator_steps")
    save(logistic(), folder / "models/linear/1/model.joblib")
    save(boosted(), folder / "models/boosted/1/model.ubj")
    save(FunctionTransformer(), folder / "models/same/1/model.joblib")
    tree = DecisionTreeClassifier().fit(pd.DataFrame(X, columns=list("abcd")), Y)
    save(tree, folder / "table/model.joblib")
    http, grpc = free_ports(2)
    path = write_graphs(folder / "g.yaml", *graphs(http, grpc))
    with serve(folder / "models", f"--graph={path}", ports={"http": http, "grpc": grpc}) as server:
        yield server


@pytest.mark.parametrize("name", ["linear", "boosted", "table", "local", "to-http", "to-grpc"])
def test_instances_give_predictions(server, name):
    assert predict(server, name, {"instances": FLOWERS.tolist()}) == (200, {"predictions": CLASSES})


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_v2_body_gives_a_v2_response(server, name):
    tensor = {"name": "x", "datatype": "FP32", "shape": [3, 4], "data": FLOWERS.tolist()}
    (output,) = predict(server, name, {"inputs": [tensor]}).body["outputs"]
    assert (output["name"], output["data"]) == ("predict", CLASSES)


@pytest.mark.parametrize("name", ["split", *SEQUENCES])
def test_the_last_step_is_asked_for_what_the_caller_asks_for(server, name):
    outputs = server.infer(name, {"x": FLOWERS}, ["predict_proba"])
    np.testing.assert_allclose(outputs["predict_proba"], logistic().predict_proba(FLOWERS))


def test_an_ensembles_steps_are_each_asked_for_their_own_outputs(server):
    wanted = ["l.predict_proba", "b.predict", "b.2.predict_proba"]
    outputs = server.infer("panel", {"x": FLOWERS}, wanted)
    assert [outputs[name].shape for name in wanted] == [(3, 3), (3,), (3, 3)]


def test_an_instance_may_hold_several_rows_as_in_kserve(server):
    columns = dict(zip("abcd", FLOWERS.T.tolist(), strict=True))
    assert predict(server, "table", {"instances": [columns] * 2}).body["predictions"] == CLASSES * 2
