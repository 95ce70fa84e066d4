"""Reading manifests: the forms that users' files take, the limits, and where errors point."""

import json

import pytest
import yaml
from manifest_reading import read_manifests

from pyruntime.config.errors import ConfigError
from pyruntime.graphs.yaml_reader import MAX_BYTES, read_values
from pyruntime.integrations.kserve.definition import graph_json_document

HEAD = """\
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata:
  name: chain
"""
CHAIN = f"""{HEAD}\
spec:
  steps:
  - name: café
  - name: b
    joinWindowMs: 20
"""
WHOLE = yaml.safe_load(CHAIN)


def read(text):
    return read_manifests(text if isinstance(text, bytes) else text.encode(), "a.yaml")


def error(text):
    with pytest.raises(ConfigError) as raised:
        read(text)
    return str(raised.value)


@pytest.mark.parametrize(
    "saved",
    [
        CHAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        CHAIN.encode("utf-16"),
        CHAIN.rstrip(),
        "# A title\n---\n---\n" + CHAIN.replace("\n", "  # why\n") + "---\n# the end\n",
        CHAIN + "  output:\nstatus: {ready: true}\n",
        json.dumps(WHOLE),
        json.dumps(WHOLE, indent="\t"),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [WHOLE]}),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    (document,) = read(saved).documents
    assert document.content == read(CHAIN).documents[0].content


def test_values_have_the_types_that_kubernetes_gives_them():
    (part,) = read_values(b"[yes, '1', 0x10, 1e3, 2024-01-31, 1:30, ~, !!str 5, {1: =}]", "a")
    assert part.value == [True, "1", 16, 1000.0, "2024-01-31", "1:30", None, "5", {"1": "="}]


def test_json_may_escape_any_character():
    (part,) = read_values(json.dumps({"a": "😀 é \\ud83d"}).encode(), "a")
    assert part.value == {"a": "😀 é \\ud83d"}


def test_anchors_and_merges_are_written_out():
    (part,) = read_values(b"a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}\nc: *a", "a")
    assert (part.value["b"], part.value["c"]) == ({"x": 1, "y": 3}, {"x": 1, "y": 2})


def test_other_programs_documents_are_skipped():
    others = [
        "apiVersion: v1\nkind: ConfigMap\n",
        "apiVersion: tekton.dev/v1\nkind: Pipeline\n",
        "apiVersion: serving.kserve.io/v1alpha1\nkind: LLMInferenceService\n",
        "apiVersion: example.com/v1\nkind: ReferenceService\n",
    ]
    found = read("---\n".join([*others, CHAIN]))
    assert [document.name for document in found.documents] == ["chain"]
    assert found.skipped[1].startswith("a.yaml:4: skipped") and "tekton" in found.skipped[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHAIN.replace("Pipeline", "pipeline"), ":2: kind: found 'pipeline'; did you mean"),
        (CHAIN.replace("Pipeline", "' Pipeline '"), "did you mean 'Pipeline'"),
        (CHAIN.replace("Pipeline", "Modle"), "did you mean 'Model'"),
        (CHAIN.replace("Pipeline", "InferenceGraph"), "needs 'serving.kserve.io/v1alpha1'"),
        (CHAIN.replace("seldon", "sledon"), ":1: apiVersion: found 'mlops.sledon.io/v1alpha1'"),
        (CHAIN.replace("v1alpha1", "v2"), "needs 'mlops.seldon.io/v1alpha1'"),
        (CHAIN.replace("apiVersion", "apiversion"), "apiVersion: this field is required"),
        (CHAIN.replace("kind", "Kind"), "kind: this field is required"),
        (CHAIN.replace("spec", "specs"), ":5: specs: unknown field; did you mean 'spec'?"),
        (HEAD, "Pipeline 'chain', spec: this field is required"),
        (CHAIN.replace("chain", "../up"), ":4: metadata.name: '../up' cannot name a model"),
        (CHAIN.replace("chain", "12"), "found 12, but it must be a string (put it in quotes)"),
        (CHAIN + "    name: c\n", ":10: 'name' is given twice, first on line 8"),
        (CHAIN + CHAIN, "put a line of --- between documents"),
        (CHAIN.replace("  steps", "\tsteps"), "a.yaml:6:1: not valid YAML"),
        (CHAIN.replace("chain", "{{ .Name }}"), ":4: a key must be plain text; is this a template"),
        (CHAIN.encode("latin-1"), "a.yaml: not UTF-8 text"),
        ("a: !!python/name:os.getpid ''", "is not supported"),
        ("a: &a [*a]", "*a needs a finished &a"),
        ("just words", "a document must be a mapping"),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_line(text, message):
    assert message in error(text)


def test_input_past_a_limit_is_refused():
    doubling = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
    assert "more than 200,000 values" in error(doubling)
    long_text = f"a: &a {'x' * (1 << 20)}\nb: [{'*a, ' * 17}]"
    assert "over 16 MiB of text" in error(long_text)
    assert "nested more than 64 deep" in error("[" * 500)
    assert "larger than 4 MiB" in error("#" * (MAX_BYTES + 1))


def test_a_part_gives_its_file_line_and_path():
    spec = read("apiVersion: v1\nkind: Secret\n---\n" + CHAIN).documents[0].spec
    step = spec["steps"].elements()[1].about("step 'b'")
    assert (step["joinWindowMs"].integer(), step["batch"]["size"].integer(7)) == (20, 7)
    where = "Pipeline 'chain', step 'b', spec.steps[1]"
    for action, message in [
        (lambda: step.only("name", "joinWindowMS"), f"12: {where}.joinWindowMs: unknown field"),
        (lambda: step["joinWindowMs"].integer(high=9), f"12: {where}.joinWindowMs: found 20, but"),
        (lambda: step["name"].elements(), f"11: {where}.name: found 'b', but it must be a list"),
        (lambda: step["name"].choice("x"), f"11: {where}.name: found 'b'; use one of 'x'"),
        (lambda: step["absent"].boolean(), f"11: {where}.absent: this field is required"),
    ]:
        with pytest.raises(ConfigError) as raised:
            action()
        assert str(raised.value).startswith(f"a.yaml:{message}")


def test_the_graph_json_flag_is_a_spec_alone():
    document = graph_json_document('{"nodes": {"root": 1}}')
    assert document.spec["nodes"]["root"].locate("why") == "--graph-json: spec.nodes.root: why"
    with pytest.raises(ConfigError, match="it takes the spec of an InferenceGraph"):
        graph_json_document("graph.json")
