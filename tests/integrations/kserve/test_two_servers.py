"""One server's graphs call another's models, over HTTP and gRPC."""

import pytest
from harness import serve, write_expression
from inference_graphs import chain, graph, node, predict, step, v2_body, write_graphs
from tritonclient.utils import InferenceServerException


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    write_expression(folder / "back", "double", "x * 2")
    write_expression(folder / "front", "inc", "x + 1")
    # A graph gives a sole tensor to its step's sole input, whatever its name.
    behind = write_graphs(folder / "back.yaml", graph("twice", chain("double")))
    with serve(folder / "back", f"--graph={behind}") as back:
        v1 = f"http://{back.http}/v1/models/double:predict"
        v2 = f"http://{back.http}/v2/models/twice/infer"
        grpc = f"grpc://{back.grpc}/twice"
        path = write_graphs(
            folder / "front.yaml",
            *(
                graph(name, chain("inc", url, url, "inc", mapPredictionsToInstances=True))
                for name, url in (("by-v1", v1), ("by-v2", v2), ("by-grpc", grpc))
            ),
            graph("only-remote", chain(v2, v2, grpc)),
            graph("all", node("Ensemble", step(v2, name="http"), step(grpc, name="grpc"))),
            graph("lost", chain(f"grpc://{back.grpc}/absent")),
        )
        with serve(folder / "front", f"--graph={path}") as front:
            yield front


@pytest.mark.parametrize("name", ["by-v1", "by-v2", "by-grpc"])
def test_a_sequence_goes_there_and_back(front, name):
    assert predict(front, name, {"instances": [1, 2]}) == (200, {"predictions": [9, 13]})
    assert front.infer(name, [1, 2])["Y"].tolist() == [9, 13]


def test_a_remote_steps_outputs_become_the_next_ones_inputs(front):
    assert predict(front, "only-remote", v2_body([1])).body["outputs"][0]["data"] == [8]


def test_an_ensemble_gathers_both_protocols(front):
    outputs = front.infer("all", [3])
    assert {name: y.tolist() for name, y in outputs.items()} == {"http.Y": [6], "grpc.Y": [6]}


def test_the_other_servers_refusal_reaches_the_caller(front):
    assert predict(front, "lost", v2_body([1])).status == 404
    with pytest.raises(InferenceServerException, match="absent"):
        front.infer("lost", [1])
