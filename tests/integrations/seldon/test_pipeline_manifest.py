"""What reading a Pipeline refuses and accepts, with no server."""

import textwrap

import pytest
from manifest_reading import read_graph, read_manifests
from pipelines import manifest

from pyruntime.config.errors import ConfigError
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Scope
from pyruntime.integrations.seldon.definition import refuse_loops
from pyruntime.integrations.seldon.pipeline import Multiplicity


def read_text(text):
    (document,) = read_manifests(text.encode(), "p.yaml").documents
    return read_graph(document)


def read(spec, name="p"):
    return read_text(manifest(name, spec))


def refusal(spec, name="p"):
    with pytest.raises(ConfigError) as caught:
        read(spec, name)
    return str(caught.value)


def test_a_refusal_names_the_file_the_line_the_step_and_the_reference():
    text = """\
        apiVersion: mlops.seldon.io/v1alpha1
        kind: Pipeline
        metadata: {name: chain}
        spec:
          steps:
            - name: encode
            - name: rank
              inputs:
                - chain.inputs.K
                - encoder.outputs.Y
        """
    with pytest.raises(ConfigError) as caught:
        read_text(textwrap.dedent(text))
    assert str(caught.value) == (
        "p.yaml:10: Pipeline 'chain', step 'rank', spec.steps[1].inputs[1]: "
        "'encoder.outputs.Y' names no step of this pipeline; did you mean 'encode'?"
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("steps: []", "needs at least one step"),
        ("output: {steps: [a]}", "needs at least one step"),
        ("{steps: [{name: a}], outputs: {}}", "unknown field; did you mean 'output'?"),
        ("steps: [{name: a, input: [p]}]", "step 'a', spec.steps[0].input: unknown field"),
        ("steps: [{nmae: a}]", "did you mean 'name'?"),
        ("steps: [{inputs: [p]}]", "name: this field is required"),
        ("steps: [{name: ''}]", "this is empty"),
        ("steps: [a]", "must be a mapping"),
        ("steps: [{name: a}, {name: a}]", "this step is repeated"),
        ("steps: [{name: p}]", "cannot have its pipeline's name"),
        ("steps: [{name: a, inputs: [null]}]", "inputs[0]: this reference is empty"),
        ("steps: [{name: a, triggers: [' ']}]", "triggers[0]: this reference is empty"),
        ("steps: [{name: a, inputs: p}]", "must be a list"),
        ("steps: [{name: a, inputs: [.inputs]}]", "'.inputs' is not a reference"),
        ("steps: [{name: a, inputs: [p.input.X]}]", "'p.input.X' is not a reference"),
        ("steps: [{name: a, inputs: [p.inputs.X.Y]}]", "is not a reference"),
        ("steps: [{name: a, triggers: [b]}]", "'b' names no step"),
        ("steps: [{name: a, inputs: [p.outputs]}]", "there is no spec.output"),
        ("steps: [{name: a, inputsJoinType: left}]", "found 'left'"),
        ("steps: [{name: a, joinWindowMs: -1}]", "at least 0"),
        ("steps: [{name: a, batch: {size: two}}]", "must be a whole number"),
        ("steps: [{name: a, tensorMap: {p.inputs.X: ''}}]", "new name is empty"),
        ("{steps: [{name: a}], output: {steps: [b.outputs]}}", "'b.outputs' names no step"),
        ("{steps: [{name: a}], output: {steps: [p.inputs]}}", "'p.inputs' names no step"),
        ("{steps: [{name: a}], output: {steps: [a], triggers: [a]}}", "unknown field"),
        ("steps: [{name: a, inputs: [a]}]", "closes a cycle, a -> a; set allowCycles"),
        ("steps: [{name: a, inputs: [b]}, {name: b, triggers: [a]}]", "closes a cycle"),
        ("{steps: [{name: a, inputs: [p.outputs]}], output: {steps: [a]}}", "closes a cycle"),
        ("{allowCycles: true, steps: [{name: a, inputs: [a.inputs]}]}", "no model is called"),
        ("{steps: [{name: a}], input: {externalTriggers: [q]}}", "list at least one pipeline"),
        ("{steps: [{name: a}], input: {externalInputs: [q.step]}}", "not a reference to a"),
        ("{steps: [{name: a}], input: {externalInputs: [q.step.s.X]}}", "not a reference to a"),
        ("{steps: [{name: a}], input: {externalInputs: [p.step.a]}}", "to itself"),
    ],
)
def test_what_seldon_cannot_run_is_refused(spec, expected):
    assert expected in refusal(spec)


@pytest.mark.parametrize("name", ["Chain", "a.b", "a_", "a-"])
def test_a_name_that_seldon_refuses_is_refused(name):
    assert "metadata.name" in refusal("steps: [{name: a}]", name)


def test_underscores_and_fields_without_effect_are_accepted():
    spec = """
        dataflow: {cleanTopicsOnDelete: true}
        steps: [{name: my_Model, batch: {windowMs: 5, rolling: true}, tensorMap: {stray: X}}]
    """
    assert list(read(spec, "my_pipeline").steps) == ["my_Model"]


def test_a_step_that_only_triggers_the_output_is_not_on_the_side():
    spec = """
        steps:
          - {name: guard}
          - {name: main, triggers: [guard]}
          - {name: prepare, inputs: [main]}
          - {name: explain, inputs: [prepare]}
        output: {steps: [main]}
    """
    assert read(spec).pipeline.side_steps() == ["prepare", "explain"]


def test_a_plain_chain_is_only_calls_so_that_no_python_runs_for_it():
    spec = "{steps: [{name: a}, {name: b, inputs: [a]}], output: {steps: [b]}}"
    models = {name: {1: ModelConfig(name=name)} for name in "ab"}
    _, graph = read(spec).compile(Scope(models, {}))
    assert list(map(type, graph.nodes)) == [ir.InputNode, *[ir.CallNode] * 2, *[ir.OutputNode] * 2]


def test_a_chain_longer_than_pythons_stack_is_read():
    steps = ["{name: s0}", *(f"{{name: s{i + 1}, inputs: [s{i}]}}" for i in range(1100))]
    pipeline = read(f"{{steps: [{', '.join(steps)}], output: {{steps: [s1100]}}}}").pipeline
    assert pipeline.side_steps() == []
    assert set(pipeline.multiplicities().values()) == {Multiplicity.ONCE}


def test_a_loop_of_pipelines_is_refused_whether_they_feed_or_call_each_other():
    def fed_by(name, source):
        return read(f"{{steps: [{{name: m}}], input: {{externalInputs: [{source}]}}}}", name)

    feeding = {"a": fed_by("a", "c.step.m"), "b": fed_by("b", "a"), "c": fed_by("c", "b")}
    with pytest.raises(ConfigError, match=r"'c.step.m' closes a loop.*, a -> b -> c -> a$"):
        refuse_loops(feeding["a"], feeding)

    calling = {"a": fed_by("a", "c"), "c": read("steps: [{name: m}]", "c")}
    refuse_loops(calling["a"], calling)
    calling["a"] = read("{steps: [{name: c}], input: {externalInputs: [c]}}", "a")
    with pytest.raises(ConfigError, match=r"a -> c -> a$"):
        refuse_loops(calling["a"], calling)
