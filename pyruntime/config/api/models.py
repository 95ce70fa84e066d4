"""The configuration of a model or an ensemble, with its tensors, warm-up and instances."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import DTypeLike

from pyruntime.config.api.batchers import DynamicBatcher, SequenceBatcher
from pyruntime.config.api.field_checks import (
    as_dtype,
    expect,
    expect_at_least,
    expect_each,
    expect_mapping,
    expect_shape,
)
from pyruntime.config.errors import ConfigError


@dataclass
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike
    reshape: tuple[int, ...] | None = None
    is_shape_tensor: bool = False

    def __post_init__(self) -> None:
        expect(f"{type(self).__name__}.name", self.name, str)
        subject = f"{type(self).__name__} {self.name!r}: "
        expect_shape(subject + "shape", self.shape)
        self.dtype = as_dtype(subject + "dtype", self.dtype)
        if self.reshape not in (None, ()):
            expect_shape(subject + "reshape", self.reshape)


class InputTensorFormat(enum.Enum):
    FORMAT_NONE = 0
    FORMAT_NHWC = 1
    FORMAT_NCHW = 2


@dataclass
class InputTensorSpec(TensorSpec):
    """An input. `shape` leaves out the batch axis, and -1 is any size.

    `reshape` is the shape that the model sees, if that differs: `()` for one value to a row.
    """

    optional: bool = False
    format: InputTensorFormat | None = None
    allow_ragged_batch: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        expect(f"InputTensorSpec {self.name!r}: format", self.format, InputTensorFormat, None)


@dataclass
class OutputTensorSpec(TensorSpec):
    """An output, shaped as an input is. The file of labels is copied into the model's folder."""

    label_filename: str | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        subject = f"OutputTensorSpec {self.name!r}: label_filename"
        expect(subject, self.label_filename, str, Path, None)


class ModelWarmupInputDataType(enum.Enum):
    ZERO = "ZERO"
    RANDOM = "RANDOM"
    FILE = "FILE"


@dataclass
class ModelWarmupInput:
    """One row of a warm-up input. `input_data_file` is copied into the model's `warmup/`."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    input_data_type: ModelWarmupInputDataType
    input_data_file: str | Path | None = None

    def __post_init__(self) -> None:
        expect_shape("ModelWarmupInput.shape", self.shape)
        self.dtype = as_dtype("ModelWarmupInput.dtype", self.dtype)
        expect("ModelWarmupInput.input_data_type", self.input_data_type, ModelWarmupInputDataType)
        expect("ModelWarmupInput.input_data_file", self.input_data_file, str, Path, None)
        if (self.input_data_type is ModelWarmupInputDataType.FILE) != bool(self.input_data_file):
            raise ConfigError(
                f"ModelWarmupInput is {self.input_data_type.name}, with input_data_file "
                f"{self.input_data_file!r}; FILE needs a file, and the others take none"
            )


@dataclass
class ModelWarmup:
    """A request that runs `iterations` times, or once, before the model counts as ready."""

    inputs: Mapping[str, ModelWarmupInput]
    batch_size: int = 1
    iterations: int = 0

    def __post_init__(self) -> None:
        expect_mapping("ModelWarmup.inputs", self.inputs, str, ModelWarmupInput)
        expect_at_least("ModelWarmup.batch_size", self.batch_size, 1)
        expect_at_least("ModelWarmup.iterations", self.iterations, 0)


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
