"""Calls each model of a transcript again, with the inputs that it had in the graph.

The wiring between steps is checked too, so this is as good as feeding each step from the last. And
a step that differs does not make all those after it differ.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from pyruntime.common.transcript import RecordedCall, Role
from pyruntime.tools.verify.client import Client, ModelResult
from pyruntime.tools.verify.comparison import Tolerance, WiringCheck, first_difference


class Verdict(enum.Enum):
    SAME = "same"
    DIFFERS = "DIFFERS"
    NOT_REPLAYED = "not replayed"
    NOT_AWAITED = "not awaited"
    NOT_RUN = "did not run"
    GRAPH = ""  # its steps have the verdicts


class StepResult(NamedTuple):
    path: tuple[str, ...]  # the graph's name, and a label for each step on the way down
    verdict: Verdict
    note: str = ""
    seconds: float | None = None
    seconds_alone: float | None = None


def replay(
    graph: RecordedCall, client: Client, tolerance: Tolerance, path: tuple[str, ...] = ()
) -> Iterator[StepResult]:
    """In the order of the calls. A graph's own row follows those of its steps."""
    path = path or (graph.model,)
    wiring = WiringCheck(graph)
    steps = {index: node.label for index, node in enumerate(graph.nodes) if node.role is Role.STEP}
    for call in graph.calls:
        if call.node is None or call.node not in steps:
            continue
        inner = (*path, steps[call.node])
        if miswired := wiring.miswired_input(call):
            yield StepResult(inner, Verdict.DIFFERS, miswired, call.seconds)
        elif call.seconds is None:
            yield StepResult(inner, Verdict.NOT_AWAITED, "the graph answered without it")
        elif call.nodes:
            yield from replay(call, client, tolerance, inner)
        elif call.obstacle:
            yield StepResult(inner, Verdict.NOT_REPLAYED, call.obstacle, call.seconds)
        else:
            yield _repeat(inner, call, client, tolerance)
    called = {call.node for call in graph.calls}
    for node, label in steps.items():
        if node not in called:
            yield StepResult((*path, label), Verdict.NOT_RUN)
    if graph.obstacle and not graph.calls and graph.error is None:
        yield StepResult(path, Verdict.NOT_REPLAYED, graph.obstacle, graph.seconds)
    elif miswired := wiring.miswired_output():
        yield StepResult(path, Verdict.DIFFERS, miswired, graph.seconds)
    else:
        yield StepResult(path, Verdict.GRAPH, "", graph.seconds)


def _repeat(
    path: tuple[str, ...], call: RecordedCall, client: Client, tolerance: Tolerance
) -> StepResult:
    alone = client.repeat(call)
    in_graph = ModelResult(call.outputs, call.error, 0)
    if not (difference := _difference(in_graph, alone, tolerance)):
        note = "" if call.error is None else "it fails both ways"
        return StepResult(path, Verdict.SAME, note, call.seconds, alone.seconds)
    if _difference(alone, client.repeat(call), tolerance):
        cause = "Two calls alone differ too: the model is random, or keeps state."
    else:
        cause = "Two calls alone agree: look at batching, the model's instances, or its first call."
    return StepResult(path, Verdict.DIFFERS, f"{difference}\n{cause}", call.seconds, alone.seconds)


def _difference(in_graph: ModelResult, alone: ModelResult, tolerance: Tolerance) -> str | None:
    if in_graph.error is not None and alone.error is None:
        return f"it fails only in the graph: {in_graph.error!r}"
    if in_graph.error is None and alone.error is not None:
        return f"it fails only alone: {alone.error!r}"
    return first_difference(in_graph.outputs, alone.outputs, tolerance)
