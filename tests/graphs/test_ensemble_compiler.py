"""An ensemble's configuration becomes a graph, or is refused."""

import re

import pytest
from harness import X_TO_Y, signature, write_ensemble, write_model

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.config.validation import finish_config
from pyruntime.graphs.ensemble.compiler import compile_ensemble, step_models
from pyruntime.graphs.ir import LATEST, CallNode, Edge, Graph, InputNode, OutputNode

BATCH = "max_batch_size: {}\n".format
MODELS = {
    "copy": X_TO_Y,
    "split": signature("X", "AB"),
    "add": signature("AB", "Y"),
    "maybe": X_TO_Y + signature("B", "", "dims: [-1] optional: true"),
    "ints": signature("X", "Y", datatype="INT32"),
    "three": signature("X", "Y", "dims: [3]"),
    "four": signature("X", "Y", "dims: [4]"),
    "rows": signature("X", "Y", "dims: [-1, 4]"),
    "batched": BATCH(4) + signature("X", "Y", "dims: [4]"),
    "reshaped": signature("X", "Y", "dims: [4] reshape { shape: [2, 2] }"),
}


def load(folder):
    config = read_config(folder)
    finish_config(config, folder)
    return config


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    loaded = {name: {1: load(write_model(root, name, text, ""))} for name, text in MODELS.items()}
    return loaded | {"versioned": {1: loaded["ints"][1], 2: loaded["copy"][1]}}


@pytest.fixture
def compiled(tmp_path, models):
    def run(steps, config=X_TO_Y):
        folder = write_ensemble(tmp_path, "e", steps, config)
        return compile_ensemble(load(folder), folder, models)

    return run


def step(model, source="X", target="Y", *version):
    return (model, {"X": source}, {"Y": target}, *version)


def test_steps_in_any_order_become_a_graph_that_flows_forward(compiled):
    steps = [
        ("add", {"A": "b", "B": "c"}, {"Y": "Y"}),
        step("copy", "a", "c", 1),
        ("split", {"X": "X"}, {"A": "a", "B": "b"}),
    ]
    assert compiled(steps, signature("X", "Ya")) == Graph(
        "ensemble",
        (
            InputNode(),
            CallNode("split", "split", LATEST, ("A", "B")),
            CallNode("copy", "copy", 1, ("Y",)),
            CallNode("add", "add", LATEST, ("Y",)),
            OutputNode(),
        ),
        (
            Edge(0, 1, (("X", "X"),)),
            Edge(1, 2, (("A", "X"),)),
            Edge(1, 3, (("B", "A"),)),
            Edge(2, 3, (("Y", "B"),)),
            Edge(3, 4, (("Y", "Y"),)),
            Edge(1, 4, (("A", "a"),)),
        ),
    )


def test_two_nodes_share_one_edge(compiled):
    graph = compiled([("add", {"A": "X", "B": "X"}, {"Y": "Y"})])
    assert graph.edges[0] == Edge(0, 1, (("X", "A"), ("X", "B")))


def test_a_model_is_asked_only_for_its_mapped_outputs(compiled):
    assert compiled([("split", {"X": "X"}, {"B": "Y"})]).nodes[1].outputs == ("B",)


def test_an_input_may_also_be_an_output(compiled):
    assert Edge(0, 2, (("X", "X"),)) in compiled([step("copy")], signature("X", "XY")).edges


def test_a_model_used_twice_is_labelled_by_step_and_depended_on_once(compiled, tmp_path):
    graph = compiled([step("copy", "X", "a"), step("four", "a", "b"), step("copy", "b", "Y")])
    assert [node.label for node in graph.nodes[1:-1]] == ["copy#1", "four", "copy#3"]
    assert step_models(load(tmp_path / "e")) == ["copy", "four"]


FOUR = signature("X", "Y", "dims: [4]")
WELL_WIRED = {
    "optional input left out": ([step("maybe")], X_TO_Y),
    "optional ensemble input": (
        [("add", {"A": "X", "B": "B"}, {"Y": "Y"})],
        MODELS["maybe"],
    ),
    "any size into a fixed one": ([step("four")], X_TO_Y),
    "unbatched step, same dims": ([step("four")], BATCH(8) + FOUR),
    "unbatched step, with the batch": ([step("rows")], BATCH(8) + FOUR),
    "batched step, same dims": ([step("batched")], FOUR),
    "batched step, with the batch": ([step("batched")], MODELS["rows"]),
    "smaller batches than the step's": ([step("batched")], BATCH(2) + FOUR),
    "the step's reshape is its own": ([step("reshaped")], FOUR),
    "the ensemble's reshape": (
        [step("four")],
        signature("X", "Y", "dims: [2, 2] reshape { shape: 4 }"),
    ),
    "the latest version": ([step("versioned")], X_TO_Y),
    "a pinned version": ([step("versioned", "X", "Y", 1)], MODELS["ints"]),
}


@pytest.mark.parametrize(("steps", "config"), WELL_WIRED.values(), ids=WELL_WIRED)
def test_a_well_wired_ensemble_compiles(compiled, steps, config):
    assert [node.model for node in compiled(steps, config).nodes[1:-1]] == [steps[0][0]]


MISWIRED = {
    "step 1 (model 'cpoy'): there is no such model; did you mean 'copy'?": [step("cpoy")],
    "step 1 (model 'copy'): version 7 is not loaded; set model_version to one of [1]": [
        step("copy", "X", "Y", 7)
    ],
    "version 0 (the default, when model_version is left out)": [step("copy", "X", "Y", 0)],
    "version -2 is not loaded": [step("copy", "X", "Y", -2)],
    "step 2 (model 'copy') needs an input_map": [step("copy"), ("copy", {}, {"Y": "a"})],
    "step 2 (model 'copy') needs an output_map": [step("copy"), ("copy", {"X": "X"}, {})],
    "'Y' is written twice, by step 1 (model 'copy') and by step 2 (model 'four')": [
        step("copy"),
        step("four"),
    ],
    "'Y' is written twice, by step 1 (model 'split')": [
        ("split", {"X": "X"}, {"A": "Y", "B": "Y"})
    ],
    "step 1 (model 'copy') writes tensor 'X', which is an input": [
        step("copy", "X", "X"),
        step("four"),
    ],
    "nothing produces tensor 'tokns', for input 'X'; did you mean 'tokens'?": [
        step("copy", "X", "tokens"),
        step("four", "tokns", "Y"),
    ],
    "nothing produces the ensemble's output 'Y'": [step("copy", "X", "y")],
    "step 2 (model 'copy') needs 'Y' from step 1, step 1 (model 'add') needs 'a' from step 2": [
        ("add", {"A": "X", "B": "a"}, {"Y": "Y"}),
        step("copy", "Y", "a"),
    ],
    "step 2 (model 'four') needs 'a' from step 2": [step("copy"), step("four", "a", "a")],
    "step 1 (model 'split'): tensor 'b' is unused": [("split", {"X": "X"}, {"A": "Y", "B": "b"})],
    "the ensemble's input 'B' is unused": ([step("copy")], signature("XB", "Y")),
    "pairs tensor 'X' with 'x', but the model has no such input; did you mean 'X'?": [
        ("copy", {"x": "X"}, {"Y": "Y"})
    ],
    "pairs tensor 'Y' with 'Z', but the model has no such output; use one of 'A', 'B'": [
        ("split", {"X": "X"}, {"Z": "Y"})
    ],
    "(a key is the model's name, and a value is the ensemble's)": [("add", {"X": "A"}, {"Y": "Y"})],
    "step 1 (model 'add'): the model's input 'B' is not mapped": [("add", {"A": "X"}, {"Y": "Y"})],
    "'X' is TYPE_FP32 as the ensemble's input, but TYPE_INT32 as input 'X' of step 1": [
        step("ints")
    ],
    "TYPE_INT32 as output 'Y' of step 1 (model 'versioned')": [step("versioned", "X", "Y", 1)],
    "'a' has shape [3] as output 'Y' of step 1 (model 'three'), but [4] as input 'X' of step 2": [
        step("three", "X", "a"),
        step("four", "a", "Y"),
    ],
    "'X' has shape [-1] as the ensemble's input, but [-1, 4]": [step("rows")],
    "shape [-1, 3] as the ensemble's input, but [-1, 4] as input 'X' of step 1": (
        [step("batched")],
        BATCH(2) + MODELS["three"],
    ),
    "step 1 (model 'batched') has max_batch_size 4, below the ensemble's 8": (
        [step("batched")],
        BATCH(8) + FOUR,
    ),
}


@pytest.mark.parametrize("message", MISWIRED)
def test_a_miswired_ensemble_is_refused_by_file_step_and_tensor(compiled, message):
    case = MISWIRED[message]
    steps, config = case if isinstance(case, tuple) else (case, X_TO_Y)
    with pytest.raises(ConfigError, match=r"/e/config\.pbtxt: .*" + re.escape(message)):
        compiled(steps, config)
