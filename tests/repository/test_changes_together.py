"""A graph's changed steps switch together or not at all, and no change takes a graph down."""

import shutil

import pytest
from harness import (
    EXPRESSION_MODEL,
    X_TO_Y,
    serve,
    wait_until,
    write_chain,
    write_ensemble,
    write_expression,
    write_model,
)
from manifest_writing import pipeline, sequence, write_manifests
from tritonclient.utils import InferenceServerException
from wire import fetch

DECOUPLED = "model_transaction_policy { decoupled: true }"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("together")
    (root / ".graphs").mkdir()
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root, "--model-control-mode=explicit", f"--graph={root / '.graphs'}") as running:
        yield running


@pytest.fixture
def load(server):
    with server.http_client() as client:
        yield client.load_model


@pytest.fixture
def name(request):
    """A model's name that no other test uses."""
    return f"m{abs(hash(request.node.name))}"


def answer(server, name, **options):
    return server.infer(name, [1], **options)["Y"][0]


def refusal(load, name):
    with pytest.raises(InferenceServerException) as caught:
        load(name)
    return caught.value.message()


def versions(server, name):
    return fetch(server.http, f"/v2/models/{name}").json()["versions"]


def write_graph(root, dialect, name, steps):
    if dialect == "ensemble":
        return write_chain(root, name, steps)
    document = sequence(name, *steps)
    if dialect == "pipeline":
        first, second = steps
        document = pipeline(name, second)
        wiring = {"inputs": [first], "tensorMap": {f"{first}.outputs.Y": "X"}}
        document["spec"]["steps"] = [{"name": first}, {"name": second, **wiring}]
    return write_manifests(root / ".graphs" / f"{name}.yaml", document)


def write_renamed(root, name, expression):
    """Its output is Z."""
    source = EXPRESSION_MODEL.format(expression).replace('"Y"', '"Z"')
    write_model(root, name, X_TO_Y.replace('"Y"', '"Z"'), source)


@pytest.fixture
def steps(root, name):
    write_expression(root, f"{name}a", "x + 1")
    write_expression(root, f"{name}b", "x * 2")
    return f"{name}a", f"{name}b"


@pytest.mark.parametrize("dialect", ["ensemble", "sequence", "pipeline"])
def test_a_step_that_fails_holds_back_the_others(root, server, load, name, steps, dialect):
    first, second = steps
    write_graph(root, dialect, name, steps)
    load(name)
    write_expression(root, first, "x + 10")
    for config, source, cause in ((X_TO_Y, "1 / 0", "ZeroDivision"), ("size: 1", "", "'size'")):
        write_model(root, second, config, source)
        assert cause in refusal(load, name)
        assert (answer(server, name), answer(server, first)) == (4, 2)
    write_expression(root, second, "x * 3")
    load(name)
    assert answer(server, name) == 33


@pytest.mark.parametrize("dialect", ["ensemble", "sequence", "pipeline"])
def test_a_step_that_would_not_fit_is_refused(root, server, load, name, steps, dialect):
    first, second = steps
    write_graph(root, dialect, name, steps)
    write_chain(root, f"{name}outer", [name])
    load(f"{name}outer")

    def assert_refused(step):
        assert "would not fit" in refusal(load, step)
        assert answer(server, f"{name}outer") == 4

    write_expression(root, second, "x", X_TO_Y.replace("FP32", "INT64", 1))
    assert_refused(second)
    write_renamed(root, second, "x")
    assert_refused(second)
    if dialect != "ensemble":  # which passes a stream on
        write_expression(root, first, "x", X_TO_Y + DECOUPLED)
        assert_refused(first)
    assert server.answers("/v2/health/ready")


def test_a_pipeline_keeps_the_output_that_its_next_step_reads(root, server, load, name, steps):
    write_graph(root, "pipeline", name, steps)
    load(name)
    write_renamed(root, steps[0], "x")
    message = refusal(load, steps[0])
    assert f"'{name}'" in message and "'X'" in message
    assert answer(server, name) == 4


def test_a_step_brings_along_the_graphs_that_were_edited_to_fit_it(root, server, load, name):
    write_expression(root, name, "x + 1")
    graphs = f"{name}g", f"{name}h"
    for graph in graphs:
        write_chain(root, graph, [name])
        load(graph)
    write_renamed(root, name, "x + 2")
    write_ensemble(root, graphs[0], [(name, {"X": "X"}, {"Z": "Y"})])
    assert f"'{graphs[1]}'" in refusal(load, graphs[0])
    assert [answer(server, graph) for graph in graphs] == [2, 2]
    write_ensemble(root, graphs[1], [(name, {"X": "X"}, {"Z": "Y"})])
    load(name)
    assert [answer(server, graph) for graph in graphs] == [3, 3]


def test_a_pinned_version_serves_for_as_long_as_it_is_pinned(root, server, load, name):
    graph = f"{name}g"
    write_expression(root, name, "x + 1")
    write_ensemble(root, graph, [(name, {"X": "X"}, {"Y": "Y"}, 1)])
    load(graph)
    write_expression(root, name, "x + 2", version=2)
    load(name)
    assert (answer(server, graph), answer(server, name)) == (2, 3)

    shutil.rmtree(root / name / "1")
    write_expression(root, name, "x + 3", version=3)
    load(graph)
    assert (answer(server, graph), versions(server, name)) == (2, ["1", "3"])

    write_ensemble(root, graph, [(name, {"X": "X"}, {"Y": "Y"}, 3)])
    load(graph)
    assert (answer(server, graph), versions(server, name)) == (4, ["3"])


def test_a_pinned_version_of_an_ensemble_is_kept_too(root, server, load, name):
    inner, outer = f"{name}i", f"{name}o"
    write_expression(root, name, "x + 1")
    (write_chain(root, inner, [name]) / "1").mkdir()
    write_ensemble(root, outer, [(inner, {"X": "X"}, {"Y": "Y"}, 1)])
    load(outer)
    (root / inner / "2").mkdir()
    load(inner)
    write_expression(root, name, "x + 2")
    load(name)
    assert (answer(server, outer), versions(server, inner)) == (3, ["1", "2"])
    with server.http_client() as client:
        client.unload_model(outer)
    assert versions(server, inner) == ["2"]


def test_a_rollback_from_a_pinned_version_is_refused(root, server, load, name):
    write_expression(root, name, "x + 1")
    write_expression(root, name, "x + 2", version=2)
    write_ensemble(root, f"{name}g", [(name, {"X": "X"}, {"Y": "Y"}, 2)])
    load(f"{name}g")
    shutil.rmtree(root / name / "2")
    assert "version 2" in refusal(load, name)
    assert (answer(server, f"{name}g"), answer(server, name)) == (3, 3)


def test_a_poll_switches_steps_together_once_all_of_them_load(tmp_path):
    for name, expression in (("a", "x + 1"), ("b", "x * 2"), ("apart", "x")):
        write_expression(tmp_path, name, expression)
    write_chain(tmp_path, "chain", ["a", "b"])
    with serve(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=1") as server:
        with (tmp_path / "b/1/model.py").open("w") as unfinished:
            write_expression(tmp_path, "a", "x + 10")
            write_expression(tmp_path, "apart", "x + 7")
            wait_until(lambda: answer(server, "apart") == 8)
            unfinished.write("1 / 0")
        wait_until(lambda: "failed to reload 'b'" in server.log())
        assert answer(server, "chain") == 4

        write_renamed(tmp_path, "b", "x * 3")
        wait_until(lambda: "would not fit" in server.log())
        assert answer(server, "chain") == 4

        steps = [("a", {"X": "X"}, {"Y": "t"}), ("b", {"X": "t"}, {"Z": "Y"})]
        write_ensemble(tmp_path, "chain", steps)
        wait_until(lambda: answer(server, "chain") != 4)
        assert answer(server, "chain") == 33
