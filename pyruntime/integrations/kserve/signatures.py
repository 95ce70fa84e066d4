"""Infers an InferenceGraph's inputs and outputs from its local steps, and checks that they fit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.steps import (
    DeclaredTensor,
    Models,
    config_of,
    declared,
    input_mismatches,
    metadata_config,
)
from pyruntime.integrations.kserve.graph_spec import (
    PLATFORM,
    ROOT,
    RouterNode,
    RouterType,
    Spec,
    Step,
)

_Tensors = tuple[DeclaredTensor, ...]  # empty if they are not known


def describe(name: str, spec: Spec, models: Models) -> ModelConfig:
    signature = _SignatureInference(spec, models).of_node(spec.nodes[ROOT])
    return metadata_config(name, PLATFORM, *signature)


def tensor_mismatches(spec: Spec, models: Models) -> Iterator[str]:
    """Of the local steps that take another's response, matched as the core matches it."""
    inference = _SignatureInference(spec, models)
    for node in spec.nodes.values():
        if node.router_type is not RouterType.SEQUENCE:
            continue
        for earlier, step in pairwise(node.steps):
            _, outputs = inference.of_step(earlier)
            if not (outputs and step.model and step.takes_response):
                continue
            model = config_of(models, step.model)
            names = [tensor.name for tensor in model.input]
            needed = [tensor.name for tensor in model.input if not tensor.optional] or names
            given = {one.name: (one.data_type, one.dims) for one in outputs if one.name in names}
            if not given and len(outputs) == len(needed) == 1:
                given = {needed[0]: (outputs[0].data_type, outputs[0].dims)}
            yield from input_mismatches(step.label, model, given, is_complete=True)


class _SignatureInference:
    def __init__(self, spec: Spec, models: Models) -> None:
        self._spec = spec
        self._models = models

    def of_node(self, node: RouterNode) -> tuple[_Tensors, _Tensors]:
        inputs, outputs = zip(*map(self.of_step, node.steps), strict=True)
        if node.router_type is RouterType.SEQUENCE:
            may_end_early = any(step.condition for step in node.steps)
            return inputs[0], _common(outputs) if may_end_early else outputs[-1]
        if node.router_type is not RouterType.ENSEMBLE:
            return _common(inputs), _common(outputs)
        keyed = tuple(
            tensor._replace(name=f"{step.key}.{tensor.name}")
            for step, tensors in zip(node.steps, outputs, strict=True)
            for tensor in tensors
        )
        return _common(inputs), keyed if all(outputs) else ()

    def of_step(self, step: Step) -> tuple[_Tensors, _Tensors]:
        if step.node:
            return self.of_node(self._spec.nodes[step.node])
        if step.url:
            return (), ()
        config = config_of(self._models, step.model)
        return declared(config.input, config), declared(config.output, config)


def _common(candidates: tuple[_Tensors, ...]) -> _Tensors:
    return candidates[0] if len(set(candidates)) == 1 else ()
