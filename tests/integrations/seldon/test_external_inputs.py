"""Pipelines fed by others, the buffer of results, and readiness, through the real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from gates import Gate
from harness import launch, serve, wait_until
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

KEPT = 40
KEPT_BYTES = 1 << 20


def fed(step, external):
    return f"{{input: {external}, steps: [{{name: {step}}}], output: {{steps: [{step}]}}}}"


PIPELINES = {
    "head": """
        steps: [{name: inc}, {name: sign}]
        output: {steps: [inc]}
    """,
    "left": fed("double", "{externalInputs: [head], tensorMap: {head.outputs.Y: X}}"),
    "right": fed("inc", "{externalInputs: [head.inputs]}"),
    "inner": fed(
        "double", "{externalInputs: [head.step.inc], tensorMap: {head.step.inc.outputs.Y: X}}"
    ),
    "joined": fed(
        "sum",
        "{externalInputs: [left, right], tensorMap: {left.outputs.Y: A, right.outputs.Y: B}}",
    ),
    "merged": fed(
        "inc",
        "{externalInputs: [left, right], joinType: any, "
        "tensorMap: {left.outputs.Y: X, right.outputs.Y: X}}",
    ),
    "triggered": fed(
        "double", "{externalInputs: [head.inputs], externalTriggers: [head.step.sign.outputs.PLUS]}"
    ),
    "late": fed(
        "inc",
        "{externalInputs: [left, right], joinType: any, externalTriggers: [head.inputs], "
        "tensorMap: {left.outputs.Y: X, right.outputs.Y: X}}",
    ),
    "hopeful": fed(
        "sum",
        "{externalInputs: [head.inputs, triggered], joinType: outer, joinWindowMs: 600000, "
        "tensorMap: {head.inputs.X: A, triggered.outputs.Y: B}}",
    ),
    "following": fed(
        "sum",
        "{externalInputs: [head.inputs, hopeful], "
        "tensorMap: {head.inputs.X: A, hopeful.outputs.Y: B}}",
    ),
    "failing": fed("fail", "{externalInputs: [head.step.inc.inputs.X]}"),
    "astray": fed("inc", "{externalInputs: [head.step.absent, elsewhere]}"),
    "front": "{steps: [{name: inc}], output: {steps: [inc]}}",
    "back": fed("slow", "{externalInputs: [front.inputs]}"),
    "watched": "{steps: [{name: inc}, {name: fill}, {name: double}], output: {steps: [inc]}}",
    "lone": "{steps: [{name: spare}], output: {steps: [spare]}}",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def slow(models):
    return Gate(models, "slow").write()


@pytest.fixture(scope="module")
def server(models, slow, tmp_path_factory):
    write_step(models, "inc", "{'Y': X + 1}")
    write_step(models, "spare", "{'Y': X}")
    write_step(models, "double", "{'Y': X * 2}")
    write_step(models, "fill", "{'Y': [0] * int(X[0])}")
    write_step(models, "fail", "{'Y': 1 / 0}")
    write_step(models, "sum", "{'Y': A if B is None else A + B}", ("A", "B"))
    write_step(models, "sign", "{'PLUS' if X > 0 else 'MINUS': X}", outputs=("PLUS", "MINUS"))
    flags = [
        write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", PIPELINES),
        f"--pipeline-results-count={KEPT}",
        f"--pipeline-results-byte-size={KEPT_BYTES}",
        "--model-control-mode=explicit",
        "--load-model=*",
        RESULTS_KEY_FLAG,
    ]
    with serve(models, *flags) as server:
        yield server


def fed_outputs(server, pipeline, answer, count=1):
    found = await_results(server, pipeline, answer, count)
    assert {one["step"] for one in found} == {""}
    return sorted(outputs_of(one["response"]) for one in found)


def control(server, name, action):
    assert fetch(server, f"/v2/repository/models/{name}/{action}", {}).status == 200


@pytest.mark.parametrize(("pipeline", "y"), [("left", 8), ("right", 4), ("inner", 8)])
def test_a_pipeline_is_fed_anothers_outputs_inputs_or_step(server, pipeline, y):
    assert fed_outputs(server, pipeline, ask(server, "head", X=3)) == [[("Y", y)]]


def test_only_the_named_pipelines_calls_of_a_step_feed(server):
    other = ask(server, "front", X=3)
    await_results(server, "inner", ask(server, "head", X=3))
    assert results(server, "inner", f"request_id={other.request_id}") == []


def test_a_join_of_pipelines_never_mixes_concurrent_requests(server):
    def send(x):
        request = request_of(X=x) | {"id": f"n{x}"}
        return fetch(server, "/v2/pipelines/head/infer", request)

    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(send, range(1, 25)))
    found = [one["response"] for one in (await_results(server, "joined", a)[0] for a in answers)]
    expected = {f"n{x}": [("Y", 3 * (x + 1))] for x in range(1, 25)}
    assert {one["id"]: outputs_of(one) for one in found} == expected


def test_separate_calls_with_one_request_id_are_not_joined(server):
    for pipeline, x in (("left", 1), ("right", 10), ("head", 100)):
        path = f"/v2/pipelines/{pipeline}/infer"
        answer = fetch(server, path, request_of(X=x), {"x-request-id": "order-17"})
    assert fed_outputs(server, "joined", answer) == [[("Y", 303)]]
    assert len(results(server, "joined", "request_id=order-17")) == 1


def test_a_join_of_pipelines_does_not_wait_for_what_cannot_come(server):
    answer = ask(server, "head", X=-3)
    assert fed_outputs(server, "hopeful", answer) == [[("Y", -3)]]
    assert fed_outputs(server, "following", answer) == [[("Y", -6)]]


def test_a_reused_request_id_does_not_mix_the_calls_of_one_pipeline(server):
    for x in (-3, 5):  # the first waits for a trigger that only the second has
        answer = fetch(server, "/v2/pipelines/head/infer", request_of(X=x), {"x-request-id": "a"})
    assert fed_outputs(server, "triggered", answer) == [[("Y", 10)]]


@pytest.mark.parametrize("pipeline", ["merged", "late"])
def test_an_any_join_of_pipelines_runs_for_each_on_one_trigger(server, pipeline):
    answer = ask(server, "head", X=3)
    assert fed_outputs(server, pipeline, answer, count=2) == [[("Y", 5)], [("Y", 9)]]


def test_an_external_trigger_decides_whether_a_pipeline_runs(server):
    skipped = ask(server, "head", X=-3)
    assert fed_outputs(server, "triggered", ask(server, "head", X=3)) == [[("Y", 6)]]
    assert results(server, "triggered", f"request_id={skipped.request_id}") == []


def test_a_fed_pipelines_failure_is_kept_and_the_caller_does_not_see_it(server):
    answer = ask(server, "head", X=3)
    assert answer.outputs == [("Y", 4)]
    assert await_results(server, "failing", answer)[0]["error"].startswith("fail : ")


def test_the_caller_does_not_wait_for_a_fed_pipeline(server, slow):
    with slow:
        answer = ask(server, "front", X=7)
        assert answer.outputs == [("Y", 8)]
    assert fed_outputs(server, "back", answer) == [[("Y", 7)]]


def test_a_fed_pipeline_can_be_called_directly_and_then_feeds_others(server):
    answer = ask(server, "left", X=3)
    assert answer.outputs == [("Y", 6)]
    assert fed_outputs(server, "merged", answer) == [[("Y", 7)]]


def test_a_reference_to_a_step_that_the_other_pipeline_lacks_is_logged(server):
    assert "'head.step.absent' never comes: 'head' has no step 'absent'" in server.log()


def test_a_pipeline_is_fed_only_while_it_is_loaded(server):
    control(server, "inner", "unload")
    unheard = ask(server, "head", X=1)
    control(server, "inner", "load")
    assert fed_outputs(server, "inner", ask(server, "head", X=2)) == [[("Y", 6)]]
    assert results(server, "inner", f"request_id={unheard.request_id}") == []


def test_readiness_tells_a_missing_step_from_a_missing_pipeline(server):
    def status():
        return fetch(server, "/v2/pipelines/lone/ready").status

    assert status() == fetch(server, "/v2/pipelines/lone/ready", method="HEAD").status == 200
    control(server, "spare", "unload")
    assert status() == 424
    control(server, "spare", "load")
    assert status() == 200
    control(server, "lone", "unload")
    assert status() == 404


def test_results_are_found_by_the_requests_own_id_and_by_step(server):
    answer = fetch(server, "/v2/pipelines/watched/infer", request_of(X=2) | {"id": "a b&c"})
    await_results(server, "watched", answer, count=2)
    (result,) = results(server, "watched", "request_id=a%20b%26c&step=double")
    assert (result["request_id"], result["response"]["id"]) == (answer.request_id, "a b&c")


def test_the_newest_results_of_each_step_are_kept_and_can_be_paged(server):
    answers = [ask(server, "watched", X=x) for x in range(KEPT + 5)]
    await_results(server, "watched", answers[-1], count=2)
    first = results(server, "watched", "step=double&limit=30")
    rest = results(server, "watched", f"step=double&after={first[-1]['offset']}")
    assert len(first) == 30
    assert [one["request_id"] for one in first + rest] == [one.request_id for one in answers[5:]]


def test_large_results_push_out_their_own_steps_and_not_another_steps(server):
    answers = [ask(server, "watched", X=KEPT_BYTES // 12) for _ in range(4)]
    await_results(server, "watched", answers[-1], count=2)
    ids = [one.request_id for one in answers]
    large = [one["request_id"] for one in results(server, "watched", "step=fill")]
    assert large in (ids[-1:], ids[-2:])  # each takes a third of the room, and others take some
    assert [one["request_id"] for one in results(server, "watched", "step=double")][-4:] == ids


def test_a_result_larger_than_the_buffer_leaves_an_error_in_its_place(server):
    found = await_results(server, "watched", ask(server, "watched", X=KEPT_BYTES // 2), count=2)
    (error,) = [one["error"] for one in found if one["step"] == "fill"]
    assert "--pipeline-results-byte-size" in error


@pytest.mark.parametrize("query", ["limit=0", "limit=many", "after=1.5", "id=7", "request_id="])
def test_a_bad_query_is_refused(server, query):
    assert fetch(server, f"/v2/pipelines/watched/results?{query}").status == 400


SLOW_ASIDE = "{steps: [{name: inc}, {name: slow}], output: {steps: [inc]}}"
BACKLOGS = {
    "busy": {"busy": SLOW_ASIDE},
    "inner": {"busy": "{steps: [{name: inner}], output: {steps: [inner]}}", "inner": SLOW_ASIDE},
    "fed": {"busy": PIPELINES["front"], "fed": fed("slow", "{externalInputs: [busy.inputs]}")},
    "last": {
        "busy": PIPELINES["front"],
        "middle": "{input: {externalInputs: [busy.inputs]}, steps: [{name: inc}]}",
        "last": fed("slow", "{externalInputs: [middle.inputs]}"),
    },
}


@pytest.mark.parametrize("keeper", BACKLOGS)
def test_a_full_backlog_refuses_new_requests_and_loses_no_accepted_one(tmp_path, keeper):
    models = tmp_path / "models"
    write_step(models, "inc", "{'Y': X + 1}")
    gate = Gate(models, "slow").write()
    flags = [write_pipelines(tmp_path / "busy.yaml", BACKLOGS[keeper]), RESULTS_KEY_FLAG]
    with serve(models, *flags, "--pipeline-max-backlog=3") as server:
        with gate:
            answers = [ask(server, "busy", X=x) for x in range(10)]
        accepted = [x for x, answer in enumerate(answers) if answer.status == 200]
        assert accepted[:3] == [0, 1, 2]
        assert answers[-1].status == 503 and "--pipeline-max-backlog" in answers[-1].error
        assert server.metric("pyruntime_graph_refused", model="busy") == 10 - len(accepted)
        wait_until(lambda: len(results(server, keeper)) == len(accepted))
        kept = [outputs_of(one["response"]) for one in results(server, keeper)]
        assert kept == [[("Y", x)] for x in accepted]
        assert ask(server, "busy", X=1).outputs == [("Y", 2)]


def test_rows_that_wait_in_a_batch_run_at_a_reload_and_at_shutdown(tmp_path):
    models = tmp_path / "models"
    write_step(models, "inc", "{'Y': X + 1}")
    for name in "aside", "behind":
        write_step(models, name, f"{{'Y': print(X, file=open('{tmp_path / name}', 'a')) or X}}")
    specs = {
        "front": "{steps: [{name: inc}, {name: aside, batch: {size: 9}}], output: {steps: [inc]}}",
        "back": "{input: {externalInputs: [front.inputs]}, "
        "steps: [{name: behind, batch: {size: 9}}], output: {steps: [behind]}}",
    }
    flags = [write_pipelines(tmp_path / "p.yaml", specs), "--pipeline-max-backlog=2"]
    flags += ["--model-control-mode=explicit", "--load-model=*"]
    with serve(models, *flags, keeps_tensors=True) as server:
        for x in range(1, 5):
            assert ask(server, "front", X=x).outputs == [("Y", x + 1)]
        control(server, "front", "unload")
        wait_until((tmp_path / "aside").exists)
        control(server, "front", "load")
        assert ask(server, "front", X=7).outputs == [("Y", 8)]
    assert (tmp_path / "aside").read_text() == "[1. 2. 3. 4.]\n[7.]\n"
    assert (tmp_path / "behind").read_text() == "[1. 2. 3. 4. 7.]\n"


def test_shutdown_lets_an_answered_request_pass_through_every_fed_pipeline(tmp_path):
    models = tmp_path / "models"
    write_step(models, "inc", "{'Y': X + 1}")
    slow, last = Gate(models, "slow").write(), Gate(models, "last").write()
    specs = {name: PIPELINES[name] for name in ("front", "back")}
    specs["end"] = fed("last", "{externalInputs: [back], tensorMap: {back.outputs.Y: X}}")
    specs["idle"] = fed("inc", "{externalInputs: [front.inputs, absent]}")
    with launch(models, write_pipelines(tmp_path / "chain.yaml", specs)) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with slow:
            assert ask(server, "front", X=7).outputs == [("Y", 8)]
            server.process.terminate()
            wait_until(lambda: not server.answers("/v2/health/live"))
        assert server.process.wait(30) == 0
    assert last.executions() == [[7]]
