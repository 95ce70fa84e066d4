"""Seldon's rules for one pipeline, through the real server."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from gates import Gate
from harness import ROOT, serve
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
from tritonclient.utils import InferenceServerException

COUNTING = """
    allowCycles: true
    maxStepRevisits: 9
    steps:
      - name: count
        inputs: [{name}.inputs.X, same]
        inputsJoinType: any
        tensorMap: {{same.outputs.Y: X}}
      - name: same
        inputs: [count.outputs.Y]
        triggers: [count.outputs.MORE]
        tensorMap: {{count.outputs.Y: X}}
        joinWindowMs: 1
      - name: sum
        inputs: {exit_inputs}
        triggers: [count.outputs.DONE]
        tensorMap: {{count.outputs.Y: A}}
    output: {{steps: [sum]}}
"""

BRANCHES = """
    steps:
      - {name: sign}
      - {name: double, inputs: [sign.outputs.PLUS], tensorMap: {sign.outputs.PLUS: X}}
      - {name: inc, inputs: [sign.outputs.MINUS], tensorMap: {sign.outputs.MINUS: X}}
"""

PIPELINES = {
    "chain": """
        steps:
          - {name: same, inputs: [double], tensorMap: {double.outputs.Y: X}}
          - {name: double, inputs: [inc], tensorMap: {inc.outputs.Y: X}}
          - {name: inc, tensorMap: {chain.inputs.N: X}}
        output: {steps: [same], tensorMap: {same.outputs.Y: RESULT}}
    """,
    "nested": "{steps: [{name: chain}], output: {steps: [chain]}}",
    "both_ways": "{steps: [{name: inc}, {name: double}], output: {steps: [double, inc]}}",
    "picked": "{steps: [{name: pair}], output: {steps: [pair.outputs.Q, pair.outputs.P, pair]}}",
    "diamond": """
        steps:
          - {name: inc, tensorMap: {diamond.inputs.N: X}}
          - name: sum
            inputs: [inc.inputs.X, inc]
            tensorMap: {inc.inputs.X: A, inc.outputs.Y: B}
        output: {steps: [sum]}
    """,
    "either": BRANCHES + "    output: {steps: [double, inc], stepsJoin: any}",
    "whichever": BRANCHES + "    output: {steps: [double, inc], stepsJoin: outer}",
    "positive": BRANCHES + "    output: {steps: [double]}",
    "guarded": """
        steps:
          - {name: sign}
          - {name: double, triggers: [sign.outputs.PLUS]}
          - {name: slow}
        output: {steps: [double]}
    """,
    "flagged": """
        steps:
          - {name: inc, inputs: [flagged.inputs.X], triggers: [flagged.inputs.F, flagged.inputs.G]}
        output: {steps: [inc]}
    """,
    **{
        f"triggers-{join}": f"""
            steps:
              - {{name: sign}}
              - {{name: inc}}
              - {{name: double, triggers: [sign.outputs.PLUS, inc], triggersJoinType: {join}}}
            output: {{steps: [double]}}
        """
        for join in ("inner", "outer", "any")
    },
    "patient": """
        steps:
          - {name: inc}
          - {name: slow}
          - name: sum
            inputs: [inc, slow]
            inputsJoinType: outer
            joinWindowMs: 20
            triggers: [inc]
            tensorMap: {inc.outputs.Y: A, slow.outputs.Y: B}
        output: {steps: [sum]}
    """,
    "hasty": """
        steps: [{name: inc}, {name: slow}]
        output: {steps: [inc, slow], joinWindowMs: 20}
    """,
    "twice": """
        steps:
          - {name: inc}
          - {name: double}
          - name: same
            inputs: [inc, double]
            inputsJoinType: any
            tensorMap: {inc.outputs.Y: X, double.outputs.Y: X}
          - name: sum
            inputs: [same, twice]
            tensorMap: {same.outputs.Y: A, twice.inputs.X: B}
        output: {steps: [inc]}
    """,
    "broken": """
        steps: [{name: fail}, {name: inc, triggers: [fail]}]
        output: {steps: [inc]}
    """,
    "broken-aside": "{steps: [{name: fail}, {name: slow}], output: {steps: [slow]}}",
    "audited": """
        steps:
          - {name: inc}
          - {name: double, inputs: [audited.outputs], tensorMap: {audited.outputs.Y: X}}
        output: {steps: [inc]}
    """,
    "mute": "steps: [{name: inc}]",
    "curious": """
        steps: [{name: inc}, {name: peek, inputs: [inc], tensorMap: {inc.outputs.Y: X}}]
        output: {steps: [peek]}
    """,
    "counting": COUNTING.format(name="counting", exit_inputs="[count.outputs.Y]"),
    "offset": COUNTING.format(name="offset", exit_inputs="[count.outputs.Y, offset.inputs.B]"),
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
    write_step(models, "double", "{'Y': X * 2}")
    write_step(models, "same", "{'Y': X}")
    write_step(models, "fail", "{'Y': 1 / 0}")
    write_step(models, "peek", "{'Y': [len(request.request_id()), 'tone' in request.parameters()]}")
    write_step(models, "sum", "{'Y': sum(x for x in (A, B) if x is not None)}", ("A", "B"))
    write_step(models, "pair", "{'P': X, 'Q': -X, 'R': X}", outputs=("P", "Q", "R"))
    write_step(models, "sign", "{'PLUS' if X > 0 else 'MINUS': X}", outputs=("PLUS", "MINUS"))
    counted = "{'Y': X + 1, 'MORE' if X < 9 else 'DONE': 0}"
    write_step(models, "count", counted, outputs=("Y", "MORE", "DONE"))
    flag = write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", PIPELINES)
    with serve(models, flag, RESULTS_KEY_FLAG) as server:
        yield server


def test_steps_run_in_the_order_of_their_data_with_tensors_renamed(server):
    assert ask(server, "chain", N=3).outputs == [("RESULT", 8)]


def test_a_pipeline_is_a_model_to_clients_and_to_other_pipelines(server):
    assert server.infer("either", [3])["Y"].tolist() == [6]
    assert fetch(server, "/v2/models/chain/infer", request_of(N=1)).outputs == [("RESULT", 4)]
    assert ask(server, "nested", N=1).outputs == [("RESULT", 4)]


def test_seldons_header_must_name_the_pipeline_of_the_route(server):
    header = {"Seldon-Model": "chain.pipeline"}
    own = fetch(server, "/v2/pipelines/chain/infer", request_of(N=1), header)
    assert own.outputs == [("RESULT", 4)]
    assert fetch(server, "/v2/pipelines/chain/ready", headers=header).status == 200
    assert fetch(server, "/v2/pipelines/nested/infer", request_of(N=1), header).status == 400
    assert fetch(server, "/v2/pipelines/nested/ready", headers=header).status == 400


def test_a_join_keeps_repeated_names_in_the_order_listed(server):
    assert ask(server, "both_ways", X=5).outputs == [("Y", 10), ("Y", 6)]


def test_named_tensors_select_from_a_source_and_keep_its_order(server):
    assert ask(server, "picked", X=5).outputs == [("P", 5), ("Q", -5)]


def test_requested_outputs_select_from_the_answer_and_not_from_the_steps(server):
    request = request_of(N=3) | {"outputs": [{"name": "RESULT"}]}
    assert fetch(server, "/v2/pipelines/chain/infer", request).outputs == [("RESULT", 8)]


def test_a_steps_inputs_are_what_it_was_sent_after_renaming(server):
    assert ask(server, "diamond", N=3).outputs == [("Y", 7)]


def test_the_requests_id_and_parameters_reach_every_step(server):
    request = request_of(X=1) | {"id": "four", "parameters": {"tone": "dry"}}
    answer = fetch(server, "/v2/pipelines/curious/infer", request)
    assert (answer.outputs, answer.body["id"]) == ([("Y", 4, 1)], "four")


@pytest.mark.parametrize("pipeline", ["either", "whichever"])
def test_only_the_branch_whose_tensor_came_runs(server, pipeline):
    before = server.statistics("inc").inference_count
    assert ask(server, pipeline, X=4).outputs == [("Y", 8)]
    assert server.statistics("inc").inference_count == before
    assert ask(server, pipeline, X=-4).outputs == [("Y", -3)]


def test_a_dead_end_is_answered_with_the_step_that_went_quiet(server):
    assert "'sign'" in ask(server, "positive", X=-1).error


def test_neither_the_answer_nor_a_dead_end_waits_for_a_side_step(server, slow):
    with slow:
        answer, dead_end = ask(server, "guarded", X=2), ask(server, "guarded", X=-5)
        assert answer.outputs == [("Y", 4)]
        assert "'sign'" in dead_end.error
        assert results(server, "guarded", f"request_id={answer.request_id}") == []
    for one, x in ((answer, 2), (dead_end, -5)):
        (result,) = await_results(server, "guarded", one)
        assert (result["step"], outputs_of(result["response"])) == ("slow", [("Y", x)])


def test_any_tensor_of_one_source_triggers_and_is_not_sent(server):
    assert ask(server, "flagged", X=1, G=0).outputs == [("Y", 2)]
    assert ask(server, "flagged", X=1).status != 200


@pytest.mark.parametrize(("join", "needs_all"), [("inner", True), ("outer", False), ("any", False)])
def test_triggers_have_a_join_of_their_own(server, join, needs_all):
    assert ask(server, f"triggers-{join}", X=3).outputs == [("Y", 6)]
    assert (ask(server, f"triggers-{join}", X=-3).status != 200) is needs_all


def test_an_outer_join_goes_on_with_what_came_within_its_window(server, slow):
    with slow:
        assert ask(server, "patient", X=3).outputs == [("Y", 4)]


def test_an_inner_join_gives_up_when_its_window_ends(server, slow):
    with slow:
        assert "join window of 20 ms ended" in ask(server, "hasty", X=3).error


def test_an_any_join_runs_its_step_for_each_arrival_and_so_do_later_joins(server):
    found = await_results(server, "twice", ask(server, "twice", X=10), count=4)
    sums = sorted(outputs_of(one["response"]) for one in found if one["step"] == "sum")
    assert sums == [[("Y", 21)], [("Y", 30)]]


def test_a_steps_failure_is_the_answer_as_seldon_words_it(server):
    answer = ask(server, "broken", X=1)
    assert answer.status == 400
    assert answer.error.startswith("fail : ") and "division by zero" in answer.error
    with pytest.raises(InferenceServerException) as caught:
        server.infer("broken", [1])
    assert caught.value.status() == str(grpc.StatusCode.UNKNOWN)
    assert caught.value.message().startswith("fail : ")


def test_a_side_steps_failure_answers_if_it_comes_first_and_is_kept(server, slow):
    with slow:
        answer = ask(server, "broken-aside", X=1)
    assert answer.error.startswith("fail : ")
    assert [one["error"] for one in await_results(server, "broken-aside", answer)] == [answer.error]


def test_a_step_can_read_its_own_pipelines_output(server):
    (result,) = await_results(server, "audited", ask(server, "audited", X=1))
    assert outputs_of(result["response"]) == [("Y", 4)]


def test_a_pipeline_without_an_output_says_so_and_still_runs(server):
    answer = ask(server, "mute", X=1)
    assert "has no spec.output" in answer.error
    assert outputs_of(await_results(server, "mute", answer)[0]["response"]) == [("Y", 2)]


def test_a_cycle_leaves_with_its_last_round_under_concurrent_requests(server):
    starts = [0, 3, 9, 20] * 8
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda x: ask(server, "counting", X=x).outputs, starts))
    assert answers == [[("Y", max(10, x + 1))] for x in starts]


def test_a_cycles_exit_can_join_the_request_itself(server):
    assert ask(server, "offset", X=0, B=100).outputs == [("Y", 110)]


def test_one_revisit_too_many_is_an_error(server):
    assert "it has run 10 times" in ask(server, "counting", X=-1).error


def test_metadata_tells_the_tensors_under_the_pipelines_names(server):
    metadata = fetch(server, "/v2/pipelines/chain").body
    assert metadata == fetch(server, "/v2/models/chain").body
    assert metadata["platform"] == "seldon_pipeline"
    assert metadata["inputs"] == [{"name": "N", "datatype": "FP32", "shape": [-1]}]
    assert metadata["outputs"] == [{"name": "RESULT", "datatype": "FP32", "shape": [-1]}]


@pytest.mark.parametrize("name", ["inc", "absent"])
def test_what_is_no_pipeline_is_not_found_under_the_pipeline_routes(server, name):
    assert ask(server, name, X=1).status == 404
    for route in ("", "/ready", "/results"):
        assert fetch(server, f"/v2/pipelines/{name}{route}").status == 404


def test_the_early_exit_example_skips_the_costly_model_when_it_can():
    example = ROOT / "examples" / "early-exit"
    with serve(example / "models", f"--graph={example / 'pipeline.yaml'}") as server:

        def is_prime(number):
            return server.infer("is-prime", {"NUMBER": np.array([number], np.int32)})["PRIME"][0]

        assert [n for n in range(11) if is_prime(n)] == [2, 3, 5, 7]
        assert server.statistics("divide").inference_count == 0
        assert is_prime(7919) and not is_prime(89 * 89)
        assert server.statistics("divide").inference_count == 2
