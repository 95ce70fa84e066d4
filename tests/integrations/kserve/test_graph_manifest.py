"""Which InferenceGraphs are refused, and that plain tensors run no callback."""

import pytest
import yaml
from inference_graphs import chain, graph, node, step
from manifest_reading import read_graph, read_manifests

from pyruntime.config.errors import ConfigError
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Scope


def read(manifest):
    text = yaml.safe_dump(manifest, sort_keys=False).encode()
    return read_graph(read_manifests(text, "g.yaml").documents[0])


def to(name):
    return {"nodeName": name}


def nested(count, fan_out):
    """Each of `count` nodes names the next one `fan_out` times."""
    nodes = {
        f"n{i}": node("Sequence", *(to(f"n{i + 1}") for _ in range(fan_out))) for i in range(count)
    }
    return graph("g", node("Sequence", to("n0")), nodes | {f"n{count}": chain("a")})


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (graph("My_Graph", chain("a")), "metadata.name: a name has lower-case letters"),
        (graph("g", chain("a")) | {"spec": {"nodes": {"a": chain("a")}}}, "root node not found"),
        (graph("g", chain("a"), replicas=2), "spec.replicas: unknown field"),
        (graph("g", node("sequence", "a")), "did you mean 'Sequence'?"),
        (graph("g", {"routerType": "Ensemble", "routes": [step("a")]}), "its name is 'steps'"),
        (graph("g", node("Sequence")), "at least one step"),
        (graph("g", node("Sequence", {"name": "s"})), "found no target"),
        (graph("g", node("Sequence", step("a", nodeName="n"))), "nodeName and serviceName"),
        (graph("g", node("Sequence", step("http://h", serviceName="a"))), "exactly one of"),
        (graph("g", chain("a", "b", "c", name="s")), "more than one step with name 's'"),
        (graph("g", chain("a", "b", dependency="hard")), "did you mean 'Hard'?"),
        (graph("g", node("Splitter", step("a", weight=100), "b")), "steps[1].weight: each step"),
        (graph("g", node("Splitter", step("a", weight=60), step("b", weight=60))), "sum to 120"),
        (graph("g", node("Splitter", step("a", weight=101), step("b", weight=-1))), "at least 0"),
        (graph("g", node("Sequence", to("nxt")), {"next": chain("a")}), "did you mean 'next'?"),
        (graph("g", chain("a"), {"spare": node("Switch", to("gone"))}), "no node 'gone'"),
        (graph("g", chain(to("n")), {"n": chain(to("root"))}), "'root' -> 'n' -> 'root'"),
        (graph("g", chain("ftp://h/x")), "serviceUrl: 'ftp://h/x' is not a service's URL"),
        (graph("g", chain("a"), routerTimeouts={"serviceClient": "5s"}), "a whole number"),
        (graph("g", chain("a"), annotations={"pyruntime/unmatched-switch": "404"}), "'error'"),
        (nested(40, 2), "more than 2000 steps"),
        (nested(60, 1), "more than 50 deep"),
    ],
)
def test_a_graph_that_cannot_work_is_refused(manifest, words):
    with pytest.raises(ConfigError, match=r"^g\.yaml:\d+: InferenceGraph ") as refusal:
        read(manifest)
    assert words in str(refusal.value)


def test_a_refusal_names_the_file_the_node_and_the_step():
    pick = node("Switch", step("a", name="big", condition="instances.#(size>10"))
    with pytest.raises(ConfigError) as refusal:
        read(graph("g", chain(to("pick")), {"pick": pick}))
    assert str(refusal.value) == (
        "g.yaml:17: InferenceGraph 'g', step 'big', spec.nodes.pick.steps[0].condition: "
        "the condition is malformed: at character 12, '(' is never closed"
    )


def test_what_routing_ignores_is_admitted():
    root = node("Splitter", step("a", weight=100, condition="((", data="$x"), step("b", weight=0))
    manifest = graph("g", root, {"spare": chain("c")}, minReplicas=1, resources={"limits": {}})
    assert list(read(manifest).steps) == ["a", "b"]


def test_plain_tensors_meet_no_python_between_local_steps():
    fork = node("Splitter", step("a", weight=50), to("all") | {"weight": 50})
    root = node("Sequence", step("a", dependency="Hard"), step("a", data="$response"), to("fork"))
    definition = read(graph("g", root, {"fork": fork, "all": node("Ensemble", "a", "a")}))
    _, compiled = definition.compile(Scope({"a": {1: ModelConfig(name="a")}}, {}))
    callbacks = [one for one in compiled.nodes if isinstance(one, ir.CallbackNode)]
    assert callbacks
    assert all(host.when is not ir.When.ALWAYS for host in callbacks)
