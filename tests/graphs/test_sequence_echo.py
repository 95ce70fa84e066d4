"""An ensemble's response says which sequence it belongs to."""

import pytest
from harness import X_TO_Y, serve, write_chain, write_expression, write_model
from pipelines import fetch, request_of

MARKER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        y = pb_utils.Tensor("Y", requests[0].inputs()[0].as_numpy())
        marks = {"sequence_id": 99, "sequence_end": True}
        return [pb_utils.InferenceResponse([y], parameters=marks)]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_expression(models, "same", "x")
    write_model(models, "marker", X_TO_Y, MARKER)
    write_chain(models, "chain", ["same", "same"])
    write_chain(models, "nested", ["chain", "same"])
    write_chain(models, "cached", ["same"], X_TO_Y + "response_cache { enable: true }")
    write_chain(models, "marked", ["marker", "same"])
    write_chain(models, "around", ["marked"])
    with serve(models, "--cache-config=local,size=1000000") as server:
        yield server


def echo(server, model, **parameters):
    answer = fetch(
        server, f"/v2/models/{model}/infer", request_of(X=1) | {"parameters": parameters}
    )
    assert answer.outputs == [("Y", 1)]
    return answer.body.get("parameters", {})


@pytest.mark.parametrize("model", ["chain", "nested", "cached"])
def test_the_requests_id_and_flags_come_back(server, model):
    for number in 7, "seven":
        for start, end in (True, False), (False, False), (False, True):
            sent = {"sequence_id": number, "sequence_start": start, "sequence_end": end}
            assert echo(server, model, **sent) == sent
    assert echo(server, model) == {}


@pytest.mark.parametrize("model", ["marked", "around"])
def test_a_steps_marks_take_their_place(server, model):
    marks = {"sequence_id": 99, "sequence_start": False, "sequence_end": True}
    assert echo(server, model, sequence_id=7, sequence_start=True) == marks
