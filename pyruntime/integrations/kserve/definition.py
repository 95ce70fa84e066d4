"""An InferenceGraph as the repository sees it. This implements `graphs.definition.Definition`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pyruntime.config.errors import ConfigError
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Definition, Scope
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.graphs.steps import Models
from pyruntime.graphs.yaml_reader import read_values
from pyruntime.integrations.kserve.compiler import compile_graph
from pyruntime.integrations.kserve.graph_manifest import read_spec
from pyruntime.integrations.kserve.graph_spec import Spec
from pyruntime.integrations.kserve.signatures import describe, tensor_mismatches
from pyruntime.options import GRAPH_JSON_NAME

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


@dataclass(frozen=True)
class InferenceGraph:
    name: str
    spec: Spec
    steps: Mapping[str, Part]
    sources: Mapping[str, Part] = field(default_factory=dict)

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        models = scope.models
        return describe(self.name, self.spec, models), compile_graph(self.spec, models)

    def tensor_mismatches(self, models: Models) -> Iterable[str]:
        return tensor_mismatches(self.spec, models)

    def draw(self, models: Models) -> Diagram:
        from pyruntime.integrations.kserve.diagram import draw

        return draw(self.name, self.spec, models)

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterable[str]:
        return ()


def read(document: Document) -> InferenceGraph:
    spec = read_spec(document)
    steps: dict[str, Part] = {}
    for node in spec.nodes.values():
        for step in node.steps:
            if step.model:
                steps.setdefault(step.model, step.part["serviceName"])
    return InferenceGraph(document.name, spec, steps)


def graph_json_document(spec: str) -> Document:
    flag = "--graph-json"
    values = read_values(spec.encode(errors="surrogateescape"), flag)
    if len(values) != 1 or not isinstance(values[0].value, dict):
        raise ConfigError(f'{flag}: it takes the spec of an InferenceGraph, as in {{"nodes": ...}}')
    whole = {"metadata": {"name": GRAPH_JSON_NAME}, "spec": values[0].value}
    return Document("InferenceGraph", GRAPH_JSON_NAME, Part(whole, flag, {}), is_from_flag=True)
