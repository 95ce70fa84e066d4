"""Which of a client's headers a local step finds in `request.headers()`."""

import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import X_TO_TEXT, infer_inputs, serve, write_expression
from inference_graphs import chain, graph, predict, v2_body, write_graphs
from manifest_writing import pipeline

SENT = {"authorization": "secret", "b3-trace-id": "7", "x-other": "8"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    seen = "np.array([__import__('json').dumps(request.headers())], object)"
    write_expression(folder / "models", "spy", seen, X_TO_TEXT)
    path = write_graphs(folder / "g.yaml", graph("local", chain("spy")), pipeline("piped", "spy"))
    with serve(folder / "models", f"--graph={path}", env={"PROPAGATE_HEADERS": "^B3-"}) as server:
        yield server


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])
def test_with_tensors_it_finds_only_those_that_match(server, module):
    inputs = infer_inputs(module, {"X": np.ones(1, np.float32)})
    with server.http_client() if module is tritonclient.http else server.grpc_client() as client:
        for round_ in range(8):  # more names than are remembered
            headers = SENT | {f"made-up-{round_}-{n}": "1" for n in range(40)}
            (seen,) = client.infer("local", inputs, headers=headers).as_numpy("Y")
            assert json.loads(seen) == {"b3-trace-id": "7"}


@pytest.mark.parametrize(("name", "header"), [("local", "b3-trace-id"), ("piped", "x-other")])
def test_at_predict_it_finds_only_those_that_its_dialect_passes_on(server, name, header):
    (seen,) = predict(server, name, v2_body([1]), SENT).body["outputs"][0]["data"]
    assert json.loads(seen).keys() - {"x-request-id"} == {header}
