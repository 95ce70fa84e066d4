"""A whole model's configuration, and an ensemble's."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pyruntime.config.api.dynamic_batcher import DynamicBatcher
from pyruntime.config.api.field_checks import expect, expect_at_least, expect_each, expect_mapping
from pyruntime.config.api.sequence_batcher import SequenceBatcher
from pyruntime.config.api.tensors import InputTensorSpec, ModelWarmup, OutputTensorSpec
from pyruntime.config.errors import ConfigError


class DeviceKind(enum.Enum):
    KIND_AUTO = "KIND_AUTO"
    KIND_CPU = "KIND_CPU"
    KIND_GPU = "KIND_GPU"
    KIND_MODEL = "KIND_MODEL"


@dataclass
class InstanceGroup:
    """`count` copies of the model, each in a process of its own."""

    kind: DeviceKind | None = None
    count: int | None = None
    name: str | None = None
    gpus: Sequence[int] = field(default_factory=list)
    passive: bool = False
    host_policy: str | None = None
    profile: Sequence[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        expect("InstanceGroup.kind", self.kind, DeviceKind, None)
        if self.count is not None:
            expect_at_least("InstanceGroup.count", self.count, 1)
        if self.gpus and self.kind in (DeviceKind.KIND_CPU, DeviceKind.KIND_MODEL):
            raise ConfigError(f"InstanceGroup has gpus, so it cannot be {self.kind.name}")


@dataclass(kw_only=True)
class Config:
    max_batch_size: int = 0
    inputs: Sequence[InputTensorSpec] = field(default_factory=list)
    outputs: Sequence[OutputTensorSpec] = field(default_factory=list)
    response_cache: bool = False
    extra: str = ""

    def __post_init__(self) -> None:
        subject = type(self).__name__
        expect_at_least(f"{subject}.max_batch_size", self.max_batch_size, 0)
        expect_each(f"{subject}.inputs", self.inputs, InputTensorSpec)
        expect_each(f"{subject}.outputs", self.outputs, OutputTensorSpec)
        expect(f"{subject}.extra", self.extra, str)


@dataclass(kw_only=True)
class ModelConfig(Config):
    """A model that a `backend` runs, such as "python", "onnxruntime" or "pytorch".

    A `max_batch_size` of 0 is no batch axis. `extra` is text for the end of config.pbtxt, with any
    settings that have no field here.
    """

    backend: str
    default_model_filename: str | None = None
    batcher: DynamicBatcher | SequenceBatcher | None = None
    instance_groups: Sequence[InstanceGroup] = field(default_factory=list)
    parameters: Mapping[str, str] = field(default_factory=dict)
    warmup: Mapping[str, ModelWarmup] = field(default_factory=dict)
    decoupled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        expect("ModelConfig.backend", self.backend, str)
        expect("ModelConfig.default_model_filename", self.default_model_filename, str, None)
        expect("ModelConfig.batcher", self.batcher, DynamicBatcher, SequenceBatcher, None)
        expect_each("ModelConfig.instance_groups", self.instance_groups, InstanceGroup)
        expect_mapping("ModelConfig.parameters", self.parameters, str, str)
        expect_mapping("ModelConfig.warmup", self.warmup, str, ModelWarmup)


@dataclass
class EnsembleStep:
    """In both maps, a key is the model's name for a tensor and a value is the ensemble's."""

    model_name: str
    input_map: Mapping[str, str]
    output_map: Mapping[str, str]
    model_version: int = -1  # the latest

    def __post_init__(self) -> None:
        subject = f"EnsembleStep {self.model_name!r}: "
        expect_mapping(subject + "input_map", self.input_map, str, str)
        expect_mapping(subject + "output_map", self.output_map, str, str)
        expect_at_least(subject + "model_version", self.model_version, -1)


@dataclass(kw_only=True)
class EnsembleConfig(Config):
    """A model that passes tensors between others. Its other fields are as in `ModelConfig`."""

    steps: Sequence[EnsembleStep]
    max_inflight_requests: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_each("EnsembleConfig.steps", self.steps, EnsembleStep)
