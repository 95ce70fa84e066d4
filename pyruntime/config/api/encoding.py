"""Turns the config classes into the schema's JSON form, where None leaves a field unset."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pyruntime.config.api.dynamic_batcher import DynamicBatcher
from pyruntime.config.api.field_checks import data_type
from pyruntime.config.api.models import EnsembleConfig, ModelConfig
from pyruntime.config.api.sequence_batcher import (
    SequenceBatcher,
    SequenceBatcherInitialState,
    SequenceBatcherState,
    SequenceBatcherStrategyOldest,
)
from pyruntime.config.api.tensors import (
    ModelWarmupInput,
    ModelWarmupInputDataType,
    OutputTensorSpec,
    TensorSpec,
)
from pyruntime.config.files import INITIAL_STATE_FOLDER
from pyruntime.config.formats import ENSEMBLE

Plain = dict[str, Any]
# Puts a file in one of the model's subfolders, and gives its name there.
Attach = Callable[[str | Path, str], str]


def encode(config: ModelConfig | EnsembleConfig, attach: Attach) -> Plain:
    plain = {
        "max_batch_size": config.max_batch_size,
        "input": [_tensor(one) for one in config.inputs],
        "output": [_output(one, attach) for one in config.outputs],
        "response_cache": {"enable": True} if config.response_cache else None,
    }
    if isinstance(config, ModelConfig):
        return plain | _model(config, attach)
    scheduling = {
        "step": _plain(config.steps),
        "max_inflight_requests": config.max_inflight_requests,
    }
    return plain | {"platform": ENSEMBLE, "ensemble_scheduling": scheduling}


def _model(config: ModelConfig, attach: Attach) -> Plain:
    plain: Plain = {
        "backend": config.backend,
        "default_model_filename": config.default_model_filename,
        "instance_group": _plain(config.instance_groups),
        "parameters": {key: {"string_value": text} for key, text in config.parameters.items()},
        "model_transaction_policy": {"decoupled": True} if config.decoupled else None,
        "model_warmup": [
            {
                "name": name,
                "batch_size": sample.batch_size,
                "count": sample.iterations,
                "inputs": {key: _warmup_input(one, attach) for key, one in sample.inputs.items()},
            }
            for name, sample in config.warmup.items()
        ],
    }
    if isinstance(config.batcher, DynamicBatcher):
        plain["dynamic_batching"] = _plain(config.batcher)
    elif config.batcher:
        plain["sequence_batching"] = _sequence_batcher(config.batcher, attach)
    return plain


def _tensor(tensor: TensorSpec) -> Plain:
    reshape = None if tensor.reshape is None else {"shape": _plain(tensor.reshape)}
    return _fields(tensor) | {"reshape": reshape}


def _output(tensor: OutputTensorSpec, attach: Attach) -> Plain:
    labels = tensor.label_filename
    return _tensor(tensor) | {"label_filename": attach(labels, "") if labels else None}


def _warmup_input(tensor: ModelWarmupInput, attach: Attach) -> Plain:
    plain = _fields(tensor, "input_data_type", "input_data_file")
    if tensor.input_data_file:
        return plain | {"input_data_file": attach(tensor.input_data_file, "warmup")}
    is_zero = tensor.input_data_type is ModelWarmupInputDataType.ZERO
    return plain | {"zero_data" if is_zero else "random_data": True}


def _sequence_batcher(batcher: SequenceBatcher, attach: Attach) -> Plain:
    is_oldest = isinstance(batcher.strategy, SequenceBatcherStrategyOldest)
    return _fields(batcher, "strategy", "control_inputs", "states") | {
        "oldest" if is_oldest else "direct": _plain(batcher.strategy),
        "control_input": [
            {"name": one.input_name, "control": _plain(one.controls)}
            for one in batcher.control_inputs
        ],
        "state": [_state(one, attach) for one in batcher.states],
    }


def _state(state: SequenceBatcherState, attach: Attach) -> Plain:
    initial = [_initial_state(one, state, attach) for one in state.initial_states]
    return _fields(state, "initial_states") | {"initial_state": initial}


def _initial_state(
    initial: SequenceBatcherInitialState, state: SequenceBatcherState, attach: Attach
) -> Plain:
    plain = {"data_type": data_type(state.dtype)} | _fields(initial, "zero_data", "data_file")
    if initial.data_file:
        return plain | {"data_file": attach(initial.data_file, INITIAL_STATE_FOLDER)}
    return plain | {"zero_data": True}


def _fields(value: Any, *skipped: str) -> Plain:
    """All of a dataclass's fields, so that a new one cannot be forgotten."""
    names = (field.name for field in dataclasses.fields(value) if field.name not in skipped)
    plain = {name: _plain(getattr(value, name)) for name in names}
    if "shape" in plain:
        plain["dims"] = plain.pop("shape")
    if (dtype := plain.pop("dtype", None)) is not None:
        plain["data_type"] = data_type(dtype)
    return plain


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
