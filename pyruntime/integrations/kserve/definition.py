"""An InferenceGraph as the repository sees it, with inputs and outputs inferred from its steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from pyruntime.config.errors import ConfigError
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.steps import Models, Signature, Tensors, config_of, input_mismatches
from pyruntime.graphs.yaml_reader import read_values
from pyruntime.integrations.kserve import PLATFORM
from pyruntime.integrations.kserve.compiler import Compiler
from pyruntime.integrations.kserve.graph_spec import (
    ROOT,
    RouterNode,
    RouterType,
    Spec,
    Step,
    read_spec,
)
from pyruntime.options.fields import GRAPH_JSON_NAME

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


@dataclass(frozen=True)
class InferenceGraph(Definition):
    spec: Spec

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        signature = self._node_signature(self.spec.nodes[ROOT], scope.models)
        config = signature.as_config(self.name, PLATFORM)
        return config, Compiler(self.spec, scope.models).graph()

    def tensor_mismatches(self, models: Models) -> Iterator[str]:
        """Of the local steps that take another's response, matched as the core matches it."""
        sequences = (n for n in self.spec.nodes.values() if n.router_type is RouterType.SEQUENCE)
        for earlier, step in (pair for node in sequences for pair in pairwise(node.steps)):
            outputs = self._step_signature(earlier, models).outputs
            if not (outputs and step.model and step.takes_response):
                continue
            model = config_of(models, step.model)
            names = [tensor.name for tensor in model.input]
            needed = [tensor.name for tensor in model.input if not tensor.optional] or names
            given = {one.name: (one.data_type, one.dims) for one in outputs if one.name in names}
            if not given and len(outputs) == len(needed) == 1:
                given = {needed[0]: (outputs[0].data_type, outputs[0].dims)}
            yield from input_mismatches(step.label, model, given, is_complete=True)

    def draw(self, models: Models) -> Diagram:
        from pyruntime.integrations.kserve.diagram import draw

        return draw(self.name, self.spec, models)

    def _node_signature(self, node: RouterNode, models: Models) -> Signature:
        signatures = (self._step_signature(step, models) for step in node.steps)
        inputs, outputs = zip(*signatures, strict=True)
        if node.router_type is RouterType.SEQUENCE:
            may_end_early = any(step.condition for step in node.steps)
            return Signature(inputs[0], _common(outputs) if may_end_early else outputs[-1])
        if node.router_type is not RouterType.ENSEMBLE:
            return Signature(_common(inputs), _common(outputs))
        keyed = tuple(
            tensor._replace(name=f"{step.key}.{tensor.name}")
            for step, tensors in zip(node.steps, outputs, strict=True)
            for tensor in tensors
        )
        return Signature(_common(inputs), keyed if all(outputs) else ())

    def _step_signature(self, step: Step, models: Models) -> Signature:
        if step.node:
            return self._node_signature(self.spec.nodes[step.node], models)
        return Signature.of(models, step.model)  # of a remote step, nothing is known


def _common(candidates: tuple[Tensors, ...]) -> Tensors:
    return candidates[0] if len(set(candidates)) == 1 else ()


def read(document: Document) -> InferenceGraph:
    spec = read_spec(document)
    steps: dict[str, Part] = {}
    for node in spec.nodes.values():
        for step in node.steps:
            if step.model:
                steps.setdefault(step.model, step.part["serviceName"])
    return InferenceGraph(document.name, steps, {}, spec)


def graph_json_document(spec: str) -> Document:
    flag = "--graph-json"
    values = read_values(spec.encode(errors="surrogateescape"), flag)
    if len(values) != 1 or not isinstance(values[0].value, dict):
        raise ConfigError(f'{flag}: it takes the spec of an InferenceGraph, as in {{"nodes": ...}}')
    whole = {"metadata": {"name": GRAPH_JSON_NAME}, "spec": values[0].value}
    return Document("InferenceGraph", GRAPH_JSON_NAME, Part(whole, flag, {}), is_from_flag=True)
