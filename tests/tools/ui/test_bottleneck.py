"""The rule for a graph's bottleneck."""

import pytest

from pyruntime.graphs.diagram import Diagram, Edge, Node
from pyruntime.tools.ui.live import bottleneck


def find(edges, loads, join="inner"):
    """In 100 requests. Each letter is a node, with `i` the input and `o` the output."""
    names = list(dict.fromkeys(edges.replace(" ", "")))
    kinds = {"i": "input", "o": "output"}
    nodes = [Node(kinds.get(name, "model"), name, join=join) for name in names]
    diagram = Diagram("g", "Pipeline", nodes, [Edge(*map(names.index, e)) for e in edges.split()])
    by_node = {names.index(name): bottleneck.StepLoad(*one) for name, one in loads.items()}
    found = bottleneck.find(diagram, by_node, 100)
    return found and (names[found.node], found.share)


@pytest.mark.parametrize(
    ("edges", "weights", "expected"),
    [
        ("ia ab bo", {"a": 1, "b": 3}, ("b", 0.75)),
        ("ia ab bo ic co", {"a": 3, "b": 2, "c": 4}, ("a", 0.6)),  # c is done before b is
        ("ia ao ab", {"a": 1, "b": 9}, ("a", 1)),  # nobody waits for b
        ("ia ab ba ao ac", {"a": 1, "b": 3, "c": 9}, ("b", 0.75)),
        ("ia ab", {"a": 1, "b": 3}, ("b", 0.75)),
        ("ia ab bo", {"a": 0, "b": 0}, None),
        ("ia ao", {"a": 1}, None),
    ],
)
def test_bottleneck_is_the_heaviest_step_that_the_answer_waits_for(edges, weights, expected):
    assert find(edges, {name: (weight, 100) for name, weight in weights.items()}) == expected


@pytest.mark.parametrize(
    ("edges", "loads", "expected"),
    [
        ("ia ib ao bo", {"a": (1, 100), "b": (8, 100)}, ("a", 1)),  # a always answers first
        ("ia ib ao bo", {"a": (1, 50), "b": (8, 50)}, ("b", 1)),  # a request takes one of them
        ("ia ib ao bo", {"a": (0, 0), "b": (8, 100)}, ("b", 1)),
        ("ia ac ib co bo", {"a": (3, 100), "c": (2, 100), "b": (4, 100)}, ("b", 1)),
        ("ia ib io ao bo", {"a": (1, 100), "b": (8, 100)}, None),
    ],
)
def test_any_join_waits_only_for_the_quickest_steps_that_run(edges, loads, expected):
    assert find(edges, loads, join="any") == expected
