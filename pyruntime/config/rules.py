"""What makes a configuration invalid, here and in Triton. Each rule yields its problems."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyruntime.config import batch_rules
from pyruntime.config.errors import choices
from pyruntime.config.formats import ENSEMBLE, FORMATS
from pyruntime.config.schema import Message, ModelConfig

_MAX_ELEMENTS = 2**63 - 1


def backend_problems(config: ModelConfig) -> Iterator[str]:
    """Whether it is clear what runs the model, which the other rules depend on."""
    if config.platform == ENSEMBLE:
        yield from _ensemble_problems(config)
    elif config.HasField("ensemble_scheduling"):
        yield f'ensemble_scheduling needs platform: "{ENSEMBLE}", and no backend'
    elif config.backend:
        platforms = [one.platform for one in FORMATS if one.backend == config.backend]
        if any(platforms) and config.platform not in platforms:
            yield (
                f"platform {config.platform!r} does not go with backend {config.backend!r}; "
                f"use {platforms[0]!r}, or leave platform out"
            )
    elif any(one.backend == config.platform for one in FORMATS):
        yield f'{config.platform!r} is not a platform; write backend: "{config.platform}"'
    elif config.platform:
        known = [ENSEMBLE, *(one.platform for one in FORMATS if one.platform)]
        yield f"unknown platform {config.platform!r}; {choices(config.platform, known)}"
    else:
        yield (
            'nothing says which backend runs this model; set backend (such as "python" or '
            '"onnxruntime"), or put model.py or model.onnx in a version folder such as 1/'
        )


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    if config.max_batch_size < 0:
        yield f"max_batch_size is {config.max_batch_size}; use 0 for no batching, or more"
        return
    for role, tensors in (("input", config.input), ("output", config.output)):
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if not name:
                yield f"an {role} has no name"
            elif count > 1:
                yield f"{role} {name!r} is declared {count} times; keep one"
        for tensor in tensors:
            for problem in _tensor_problems(tensor, config.max_batch_size > 0):
                yield f"{role} {tensor.name!r} {problem}"
    yield from _image_problems(config)
    yield from _label_problems(config, folder)
    yield from _metrics_problems(config)
    yield from batch_rules.problems(config)
    if config.HasField("dynamic_batching"):
        for problem in _batching_problems(config.dynamic_batching, config.max_batch_size):
            yield f"dynamic_batching: {problem}"


def _tensor_problems(tensor: Message, batches: bool) -> Iterator[str]:
    datatypes = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    if not tensor.data_type or tensor.data_type not in datatypes:
        yield "needs a data_type, such as TYPE_FP32"
    dims, reshape = list(tensor.dims), list(tensor.reshape.shape)
    if not dims:
        yield "needs dims; for one value to a row, write dims: [1] and reshape { shape: [] }"
        return
    for field, shape in (("dims", dims), ("reshape", reshape)):
        if any(size < 1 and size != -1 for size in shape):
            yield f"has {field} {shape}; each size must be at least 1, or -1 for any size"
            return
    if not tensor.HasField("reshape"):
        return
    if not reshape and not batches:
        yield "has an empty reshape, which needs a max_batch_size above 0"
    elif dims.count(-1) != reshape.count(-1):
        yield f"has dims {dims} and reshape {reshape}; they need the same number of -1s"
    elif _fixed_runs(dims) != _fixed_runs(reshape):
        where = " on each side of every -1" if -1 in dims else ""
        yield f"has dims {dims} and reshape {reshape}; they need as many elements{where}"
    elif max(_fixed_runs(dims)) > _MAX_ELEMENTS:
        yield f"has dims {dims}, which is too many elements to reshape"


def _fixed_runs(shape: Sequence[int]) -> list[int]:
    """The element counts between a shape's -1s: [2, 4, -1, 6] gives [8, 6]."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if size == -1:
            runs.append([])
        else:
            runs[-1].append(size)
    return [math.prod(run) for run in runs]


def _image_problems(config: ModelConfig) -> Iterator[str]:
    for tensor in config.input:
        if tensor.format in (tensor.FORMAT_NHWC, tensor.FORMAT_NCHW) and len(tensor.dims) != 3:
            yield (
                f"input {tensor.name!r} has {tensor.Format.Name(tensor.format)}, "
                f"which needs 3 dims, not {list(tensor.dims)}"
            )


def _label_problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    for tensor in config.output:
        if not (name := tensor.label_filename):
            continue
        relative = Path(os.path.normpath(name))
        if relative.is_absolute() or ".." in relative.parts or not (folder / name).is_file():
            yield (
                f"output {tensor.name!r} has label_filename {name!r}, "
                "which is not a file in the model's folder"
            )


def _metrics_problems(config: ModelConfig) -> Iterator[str]:
    for control in config.model_metrics.metric_control:
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            yield (
                "model_metrics: a metric_control needs metric_identifier.family "
                "and histogram_options.buckets"
            )


def _batching_problems(batching: Message, max_batch_size: int) -> Iterator[str]:
    for size in batching.preferred_batch_size:
        if not 1 <= size <= max_batch_size:
            yield f"preferred_batch_size {size} must be from 1 to max_batch_size ({max_batch_size})"

    if levels := batching.priority_levels:
        allowed = f"must be from 1 to priority_levels ({levels})"
        if not 1 <= batching.default_priority_level <= levels:
            yield f"default_priority_level {batching.default_priority_level} {allowed}"
        for level in sorted(batching.priority_queue_policy):
            if not 1 <= level <= levels:
                yield f"priority_queue_policy's key {level} {allowed}"

    if batching.preserve_ordering:
        if levels > 1:
            yield f"preserve_ordering allows one priority level, not {levels}"
        policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
        if any(p.default_timeout_microseconds and p.timeout_action == p.DELAY for p in policies):
            yield "preserve_ordering does not allow timeout_action DELAY; use REJECT"


def _ensemble_problems(config: ModelConfig) -> Iterator[str]:
    """What needs no look at the wiring, which `pyruntime.graphs` checks."""
    if config.backend:
        yield f"an ensemble has no backend; remove backend {config.backend!r}"
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield f"an ensemble cannot have {field.name}; set it on the steps' models"
    if not config.ensemble_scheduling.step:
        yield "an ensemble needs ensemble_scheduling, with at least one step"
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        if not step.model_name:
            yield f"step {number} needs a model_name"
