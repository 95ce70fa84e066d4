"""A model's inputs and outputs, and the made-up requests that warm it up."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import DTypeLike

from pyruntime.config.api.field_checks import (
    as_dtype,
    expect,
    expect_at_least,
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
