"""No caller of a pipeline reads another's results, or gets another's rows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import serve, signature, wait_until, write_expression
from pipelines import (
    RESULTS_KEY_FLAG,
    ask,
    await_results,
    fetch,
    outputs_of,
    request_of,
    results,
    write_pipelines,
    write_step,
)

PATIENT = "windowMs: 600000"


def batched(step, batch):
    return f"{{steps: [{{name: {step}, batch: {{{batch}}}}}], output: {{steps: [{step}]}}}}"


PIPELINES = {
    "explained": "{steps: [{name: inc}, {name: double}], output: {steps: [inc]}}",
    "paired": batched("double", f"size: 2, {PATIENT}"),
    "worded": batched("shout", f"size: 3, {PATIENT}"),
    "picky": batched("invert", f"size: 2, {PATIENT}"),
    "summed": batched("total", f"size: 2, {PATIENT}"),
    "added": batched("sum", f"size: 3, {PATIENT}"),
    "spread": batched("second", f"size: 2, {PATIENT}"),
    "added-aside": "{steps: [{name: sum, batch: {size: 2}}]}",
    "lonely": batched("double", "size: 100"),
    "drifting": """
        steps:
          - {name: inc}
          - {name: double, batch: {size: 2}}
          - name: sum
            inputs: [drifting.inputs, double]
            tensorMap: {drifting.inputs.X: A, double.outputs.Y: B}
        output: {steps: [inc]}
    """,
    "alerting": """
        input:
          externalInputs: [drifting.step.double]
          tensorMap: {drifting.step.double.outputs.Y: X}
        steps: [{name: inc}]
        output: {steps: [inc]}
    """,
    "front": "{steps: [{name: inc}], output: {steps: [inc]}}",
    "monitor": """
        input: {externalInputs: [front.inputs]}
        steps: [{name: total, batch: {size: 2}}]
        output: {steps: [total]}
    """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_step(models, "inc", "{'Y': X + 1}")
    write_step(models, "double", "{'Y': X * 2}")
    write_step(models, "total", "{'Y': X.sum()}")
    write_step(models, "invert", "{'Y': [1 / float(x) for x in X]}")
    write_step(models, "sum", "{'Y': A + B}", ("A", "B"))
    write_step(models, "second", "{'Y': B}", ("A", "B"))
    write_expression(models, "shout", "x + b'!'", signature(datatype="STRING"))
    flag = write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", PIPELINES)
    with serve(models, flag, RESULTS_KEY_FLAG, keeps_tensors=True) as server:
        yield server


def together(server, pipeline, *requests):
    path = f"/v2/pipelines/{pipeline}/infer"
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda request: fetch(server, path, request), requests))


def test_a_caller_reads_its_own_results_and_no_others(server):
    path, headers = "/v2/pipelines/explained", {"x-request-id": "a" * 32}
    requests = (request_of(X=x) | {"id": "order-17"} for x in (1, 2))
    answers = [fetch(server, f"{path}/infer", request, headers) for request in requests]
    for answer, y in zip(answers, (2, 4), strict=True):
        (result,) = await_results(server, "explained", answer)
        assert outputs_of(result["response"]) == [("Y", y)]
    for query in "", "?step=double", "?request_id=order-17", "/all":
        assert fetch(server, f"{path}/results{query}").status == 403
    assert fetch(server, f"{path}/results?request_id={'a' * 32}").body == {"results": []}
    assert len(results(server, "explained", "request_id=order-17")) == 2


def test_a_request_id_that_the_server_made_reads_its_results(server):
    answer = ask(server, "explained", X=1)
    assert answer.request_id == answer.server_id != ask(server, "explained", X=1).server_id


def test_nobody_lists_results_on_a_server_that_has_no_key_for_it(tmp_path):
    write_step(tmp_path / "models", "inc", "{'Y': X + 1}")
    flag = write_pipelines(tmp_path / "p.yaml", {"p": "steps: [{name: inc}]"})
    with serve(tmp_path / "models", flag) as server:
        await_results(server, "p", ask(server, "p", X=1))
        answer = fetch(server, "/v2/pipelines/p/results/all")
        assert answer.status == 403 and "pipeline-results" in answer.error


def test_each_caller_of_a_batch_gets_its_own_rows_from_one_execution(server):
    before = server.statistics("double").execution_count
    answers = together(server, "paired", request_of(X=1), request_of(X=2))
    assert [one.outputs for one in answers] == [[("Y", 2)], [("Y", 4)]]
    assert server.statistics("double").execution_count == before + 1


def test_rows_of_text_are_divided_too(server):
    def words(*data):
        return {"inputs": [{"name": "X", "datatype": "BYTES", "shape": [len(data)], "data": data}]}

    answers = together(server, "worded", words("a", ""), words("long"))
    assert [one.outputs for one in answers] == [[("Y", "a!", "!")], [("Y", "long!")]]


def vectors(**inputs):
    return {
        "inputs": [
            {"name": name, "datatype": "FP32", "shape": [len(data)], "data": data}
            for name, data in inputs.items()
        ]
    }


def test_callers_whose_tensors_differ_in_rows_get_nothing_of_each_others(server):
    answers = together(server, "added", vectors(A=[1, 2], B=[10]), vectors(A=[3], B=[20, 30]))
    assert [one.outputs for one in answers] == [[("Y", 11, 12)], [("Y", 23, 33)]]


def test_a_request_whose_tensors_differ_in_rows_does_not_end_batching(server):
    together(server, "spread", *[vectors(A=[1], B=[1, 2])] * 2)
    before = server.statistics("second").execution_count
    answers = together(server, "spread", request_of(A=1, B=10), request_of(A=2, B=20))
    assert [one.outputs for one in answers] == [[("Y", 10)], [("Y", 20)]]
    assert server.statistics("second").execution_count == before + 1


def test_a_request_whose_tensors_differ_in_rows_spoils_no_side_batch(server):
    for a, b in ([1], [10]), ([2], [20, 30]), ([3], [40]), ([4, 5], [50]):
        fetch(server, "/v2/pipelines/added-aside/infer", vectors(A=a, B=b))
    wait_until(lambda: len(results(server, "added-aside")) == 2)
    assert outputs_of(results(server, "added-aside")[0]["response"]) == [("Y", 11, 43)]


def test_one_callers_bad_row_fails_alone(server):
    bad, good = together(server, "picky", request_of(X=0), request_of(X=2))
    assert "division by zero" in bad.error
    assert good.outputs == [("Y", 0.5)]


def test_an_output_about_the_whole_batch_is_made_from_each_callers_own_rows(server):
    answers = together(server, "summed", request_of(X=1), request_of(X=2))
    assert [one.outputs for one in answers] == [[("Y", 1)], [("Y", 2)]]


def test_a_caller_does_not_wait_for_ever_for_others(server):
    assert ask(server, "lonely", X=4).outputs == [("Y", 8)]


def own_results(server, pipeline, answer):
    path = f"/v2/pipelines/{pipeline}/results?request_id={answer.server_id}"
    return fetch(server, path).body["results"]


def test_what_comes_of_a_side_batch_is_for_no_caller_to_read(server):
    answers = [ask(server, "drifting", X=x) for x in (1, 2)]
    assert [one.outputs for one in answers] == [[("Y", 2)], [("Y", 3)]]
    wait_until(lambda: results(server, "drifting", "step=sum") and results(server, "alerting"))
    found = {one["step"]: outputs_of(one["response"]) for one in results(server, "drifting")}
    assert found == {"double": [("Y", 2, 4)], "sum": [("Y", 4, 6)]}
    for answer in answers:
        assert own_results(server, "drifting", answer) == []
        assert own_results(server, "alerting", answer) == []


def test_a_fed_pipelines_batch_has_one_result_that_no_caller_reads(server):
    answers = [ask(server, "front", X=x) for x in (1, 2)]
    (result,) = wait_until(lambda: results(server, "monitor"))
    assert outputs_of(result["response"]) == [("Y", 3)]
    assert [own_results(server, "monitor", one) for one in answers] == [[], []]
