"""An InferenceGraph's inputs and outputs, as far as its local steps tell them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import client_shape
from pyruntime.graphs.steps import input_misfits
from pyruntime.integrations.kserve.spec import PLATFORM, ROOT, Node, RouterType, Spec, Step


class _Tensor(NamedTuple):
    name: str
    data_type: int
    dims: tuple[int, ...]  # with the batch's


_Tensors = tuple[_Tensor, ...]  # empty if they cannot be told


def describe(name: str, spec: Spec, models: Mapping[str, ModelConfig]) -> ModelConfig:
    config = ModelConfig(name=name, platform=PLATFORM)
    inputs, outputs = _Teller(spec, models).of_node(spec.nodes[ROOT])
    for field, tensors in ((config.input, inputs), (config.output, outputs)):
        for tensor in tensors:
            field.add(**tensor._asdict())
    return config


def misfits(spec: Spec, models: Mapping[str, ModelConfig]) -> Iterator[str]:
    """Of the local steps that take another's response, matched as the router matches it."""
    teller = _Teller(spec, models)
    for node in spec.nodes.values():
        for earlier, step in pairwise(
            node.steps if node.router_type is RouterType.SEQUENCE else ()
        ):
            _, outputs = teller.of_step(earlier)
            if not (outputs and step.model and step.takes_response):
                continue
            model = models[step.model]
            names = [tensor.name for tensor in model.input]
            needed = [tensor.name for tensor in model.input if not tensor.optional] or names
            brought = {one.name: (one.data_type, one.dims) for one in outputs if one.name in names}
            if not brought and len(outputs) == len(needed) == 1:
                brought = {needed[0]: (outputs[0].data_type, outputs[0].dims)}
            yield from input_misfits(step.label, model, brought, is_all=True)


class _Teller:
    def __init__(self, spec: Spec, models: Mapping[str, ModelConfig]) -> None:
        self._spec = spec
        self._models = models

    def of_node(self, node: Node) -> tuple[_Tensors, _Tensors]:
        inputs, outputs = zip(*map(self.of_step, node.steps), strict=True)
        if node.router_type is RouterType.SEQUENCE:
            may_end_early = any(step.condition for step in node.steps)
            return inputs[0], _agreed(outputs) if may_end_early else outputs[-1]
        if node.router_type is not RouterType.ENSEMBLE:
            return _agreed(inputs), _agreed(outputs)
        keyed = tuple(
            tensor._replace(name=f"{step.key}.{tensor.name}")
            for step, tensors in zip(node.steps, outputs, strict=True)
            for tensor in tensors
        )
        return _agreed(inputs), keyed if all(outputs) else ()

    def of_step(self, step: Step) -> tuple[_Tensors, _Tensors]:
        if step.node:
            return self.of_node(self._spec.nodes[step.node])
        if step.url:
            return (), ()
        config = self._models[step.model]
        inputs, outputs = (
            tuple(_Tensor(one.name, one.data_type, (*client_shape(one, config),)) for one in field)
            for field in (config.input, config.output)
        )
        return inputs, outputs


def _agreed(candidates: tuple[_Tensors, ...]) -> _Tensors:
    return candidates[0] if len(set(candidates)) == 1 else ()
