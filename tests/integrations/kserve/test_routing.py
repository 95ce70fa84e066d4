"""InferenceGraphs of remote steps give the statuses and bodies that KServe's router does."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import serve, wait_until
from inference_graphs import Mock, chain, graph, node, predict, step, write_graphs

BODY = {"kind": "cat", "instances": [[1, 2], [3]]}
UNMATCHED = {
    "error": "Failed to process request",
    "cause": "None of the routes matched with the switch condition",
}


def by(name, got=BODY):
    return {"by": name, "got": got}


def failed(status):
    return {"detail": f"/fail/{status}"}


def graphs(url):
    a, b, c, echo, missing = map(url, ("tag/a", "tag/b", "tag/c", "echo", "fail/404"))
    hard = {"dependency": "Hard"}
    strict = {"pyruntime/unmatched-switch": "error"}
    pick = node(
        "Switch",
        step(c),
        step(a, condition="[@this].#(kind==cat)"),
        step(b, condition="kind"),
        step(missing, condition="lost"),
    )
    inner = {"nodeName": "inner"}
    failing = {"inner": node("Splitter", step(missing, weight=100, **hard), step(a, weight=0))}
    return [
        graph("echo", chain(echo)),
        graph("chained", chain(a, b, c)),
        graph("restarted", node("Sequence", a, step(b, data="$response.predictions"))),
        graph("requested", node("Sequence", a, step(b, data="$request"))),
        graph("soft", chain(missing, b)),
        graph("hard", chain(step(missing, **hard), url("tag/never"))),
        graph("last-fails", chain(a, url("fail/599"))),
        graph("soft-node", node("Sequence", inner, b), failing),
        graph("hard-node", node("Sequence", inner | hard, b), failing),
        graph(
            "node-input",
            chain(a) | {"steps": [step(a), inner | {"data": "$response"}]},
            {"inner": node("Sequence", b, c)},
        ),
        graph(
            "node-twice",
            node("Sequence", inner, inner | {"data": "$response"}),
            {"inner": chain(a)},
        ),
        graph("met", node("Sequence", a, step(b, condition="[@this].#(by==a)"))),
        graph("unmet", node("Sequence", missing, step(b, condition="by"), c)),
        graph("tests-text", node("Sequence", url("text"), step(b, condition="by"))),
        graph("tests-nothing", node("Sequence", step(a, condition="kind"))),
        graph("mapped", chain(echo, echo, mapPredictionsToInstances=True)),
        graph("pick", pick),
        graph("pick-strictly", pick, annotations=strict),
        graph("pick-within", node("Sequence", inner, b), {"inner": pick}, annotations=strict),
        graph(
            "all",
            node("Ensemble", step(a, name="first"), missing, inner),
            {"inner": node("Ensemble", b)},
        ),
        graph(
            "all-hard", node("Ensemble", a, step(url("fail/503"), **hard), step(missing, **hard))
        ),
        graph("all-text", node("Ensemble", a, step(url("text"), name="prose"))),
        graph("dropped", node("Sequence", url("drop"), b)),
        graph("outer", node("Ensemble", "dropped", "chained")),
        graph("recovers", chain(missing, "echo")),
        graph("headers", node("Sequence", a, url("headers"))),
        graph("slow", chain(url("hang/slow"), b), routerTimeouts={"serviceClient": 1}),
        graph("late", chain(url("hang/late")), routerTimeouts={"serverWrite": 1}),
        graph("stuck", chain(url("hang/stuck"))),
    ]


@pytest.fixture(scope="module")
def mock():
    with Mock() as mock:
        yield mock


@pytest.fixture(scope="module")
def server(mock, tmp_path_factory):
    path = write_graphs(tmp_path_factory.mktemp("graphs") / "g.yaml", *graphs(mock.url))
    env = {"PROPAGATE_HEADERS": "^X-Request-Id$,Trace,(,"}
    with serve(tmp_path_factory.mktemp("models"), f"--graph={path}", env=env) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "status", "body"),
    [
        ("chained", 200, by("c", by("b", by("a")))),
        ("restarted", 200, by("b")),
        ("requested", 200, by("b")),
        ("soft", 200, by("b", failed(404))),
        ("last-fails", 599, failed(599)),
        ("soft-node", 200, by("b")),
        ("hard-node", 404, failed(404)),
        ("node-input", 200, by("c", by("a"))),
        ("node-twice", 200, by("a", by("a"))),
        ("met", 200, by("b")),
        ("unmet", 200, failed(404)),
        ("all", 200, {"first": by("a"), "1": failed(404), "2": {"0": by("b")}}),
        ("all-hard", 503, failed(503)),
        ("recovers", 200, failed(404)),
    ],
)
def test_a_graph_answers_as_kserve_would(server, name, status, body):
    assert predict(server, name, BODY) == (status, body)


def test_a_failed_hard_step_ends_its_sequence(server, mock):
    assert predict(server, "hard", BODY) == (404, failed(404))
    assert "/tag/never" not in mock.calls


@pytest.mark.parametrize("body", [b"", b"\xff\x00 not JSON", b"[" * 100_000])
def test_a_body_need_not_be_json(server, body):
    assert predict(server, "echo", body) == (200, body)
    assert predict(server, "pick", body) == (200, body)


def test_only_a_list_of_predictions_is_mapped_to_instances(server):
    assert predict(server, "mapped", {"predictions": [[1]], "x": 1}).body == {"instances": [[1]]}
    for body in ({"predictions": []}, {"predictions": {"a": 1}}, [1]):
        assert predict(server, "mapped", body).body == body


def test_a_switch_takes_the_first_step_whose_condition_holds(server):
    large = {"pad": [0.5] * 100_000, "kind": None}
    assert predict(server, "pick", BODY) == (200, by("a"))
    assert predict(server, "pick", large) == (200, by("b", large))
    assert predict(server, "pick", {"lost": False}) == (404, failed(404))


def test_an_unmatched_switch_returns_its_input_unless_annotated(server):
    assert predict(server, "pick", {"a": 1}) == (200, {"a": 1})
    assert predict(server, "pick-strictly", {"a": 1}) == (404, UNMATCHED)
    assert predict(server, "pick-within", {"a": 1}) == (500, UNMATCHED)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tests-text", "invalid response"),
        ("tests-nothing", "invalid response"),
        ("all-text", "step 'prose': an Ensemble needs a JSON object, but got plain words"),
        ("dropped", "node 'root', step '0': the call to http://127.0.0.1:"),
        ("slow", "did not answer in 1 s"),
    ],
)
def test_a_fault_is_never_soft(server, name, cause):
    status, body = predict(server, name, BODY)
    assert (status, body["error"]) == (500, "Failed to process request")
    assert cause in body["cause"]


def test_another_graphs_fault_is_a_reply(server):
    status, body = predict(server, "outer", BODY)
    assert (status, body["0"]["error"], body["1"]["by"]) == (200, "Failed to process request", "c")


def test_only_the_headers_that_are_asked_for_reach_a_step(server):
    sent = {
        "x-request-id": "7",
        "b3-trace-id": "8",
        "Authorization": "secret",
        "Content-Type": "a/b",
    }
    seen = predict(server, "headers", BODY, sent).body
    assert seen.items() >= {"x-request-id": "7", "b3-trace-id": "8"}.items()
    assert (seen["content-type"], seen.get("authorization")) == ("application/json", None)
    assert "PROPAGATE_HEADERS: skipped the pattern '('" in server.log()


def test_server_write_bounds_the_whole_request(server, mock):
    assert predict(server, "late", BODY).status == 504
    wait_until(lambda: "/hang/late" in mock.abandoned)


def test_a_stuck_remote_holds_up_nobody_and_is_left_with_its_client(server, mock):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port))) as client:
        client.sendall(b"POST /v1/models/stuck:predict HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
        wait_until(lambda: "/hang/stuck" in mock.calls)
        assert predict(server, "echo", BODY) == (200, BODY)
    wait_until(lambda: "/hang/stuck" in mock.abandoned)


def test_requests_at_once_keep_their_own_bodies(server):
    with ThreadPoolExecutor(4) as clients:
        answers = clients.map(lambda i: predict(server, "all", json.dumps(i).encode()), range(40))
    assert [answer.body["first"]["got"] for answer in answers] == list(range(40))
