"""What makes a configuration invalid, here and in Triton. Each rule yields its problems."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyruntime.config import batch_rules, execution_timeout, sequence_rules, warmup_rules
from pyruntime.config.errors import DeferredCheck, at, choices, within
from pyruntime.config.files import leads_outside
from pyruntime.config.formats import ENSEMBLE, FORMATS
from pyruntime.config.labels import first_bad_line, read_labels
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import type_name

_MAX_ELEMENTS = 2**63 - 1
_MAX_RANK = 32  # of a shape in a request


def backend_problems(config: ModelConfig) -> Iterator[str]:
    """Whether it is clear what runs the model, which the other rules depend on."""
    if config.platform == ENSEMBLE:
        yield from _ensemble_problems(config)
    elif config.HasField("ensemble_scheduling"):
        yield at(
            f'ensemble_scheduling needs platform: "{ENSEMBLE}", and no backend',
            "ensemble_scheduling",
        )
    elif config.backend:
        platforms = [one.platform for one in FORMATS if one.backend == config.backend]
        if any(platforms) and config.platform not in platforms:
            yield at(
                f"platform {config.platform!r} does not go with backend {config.backend!r}; "
                f"use {platforms[0]!r}, or leave platform out",
                "platform",
            )
    elif any(one.backend == config.platform for one in FORMATS):
        yield at(
            f'{config.platform!r} is not a platform; write backend: "{config.platform}"', "platform"
        )
    elif config.platform:
        known = [ENSEMBLE, *(one.platform for one in FORMATS if one.platform)]
        yield at(
            f"unknown platform {config.platform!r}; {choices(config.platform, known)}", "platform"
        )
    else:
        yield at(
            'nothing says which backend runs this model; set backend (such as "python" or '
            '"onnxruntime"), or put model.py or model.onnx in a version folder such as 1/',
            excuse=DeferredCheck.MACHINE,
        )


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    if config.max_batch_size < 0:
        yield at(
            f"max_batch_size is {config.max_batch_size}; use 0 for no batching, or more",
            "max_batch_size",
        )
    for role, tensors in (("input", config.input), ("output", config.output)):
        counts = Counter(tensor.name for tensor in tensors)
        lasts = {tensor.name: index for index, tensor in enumerate(tensors)}
        for index, tensor in enumerate(tensors):
            subject = f"{role} {tensor.name!r} "
            if not tensor.name:
                yield at(f"an {role} has no name", role, index)
            elif (count := counts[tensor.name]) > 1 and index == lasts[tensor.name]:
                yield at(f"{subject}is declared {count} times; keep one", role, index, "name")
            yield from within(
                _tensor_problems(tensor, config.max_batch_size != 0), subject, role, index
            )
    yield from _image_problems(config)
    yield from _label_problems(config, folder)
    yield from _metrics_problems(config)
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        yield at(
            "response_cache cannot hold a decoupled model's responses; remove it", "response_cache"
        )
    yield from batch_rules.problems(config)
    yield from execution_timeout.problems(config)
    yield from warmup_rules.problems(config, folder)
    if config.HasField("dynamic_batching"):
        found = batch_rules.dynamic_problems(config.dynamic_batching, config.max_batch_size)
        yield from within(found, "dynamic_batching: ", "dynamic_batching")
    if config.HasField("sequence_batching"):
        yield from sequence_rules.problems(config, folder)


def _tensor_problems(tensor: Message, batches: bool) -> Iterator[str]:
    if not type_name(tensor):
        yield at("needs a data_type, such as TYPE_FP32", excuse=DeferredCheck.COMPLETION)
    dims, reshape = list(tensor.dims), list(tensor.reshape.shape)
    if not dims:
        yield at(
            "needs dims; for one value to a row, write dims: [1] and reshape { shape: [] }",
            excuse=DeferredCheck.COMPLETION,
        )
        return
    for field, shape in (("dims", dims), ("reshape", reshape)):
        if any(size < 1 and size != -1 for size in shape):
            yield at(
                f"has {field} {shape}; each size must be at least 1, or -1 for any size", field
            )
            return
    if (rank := len(dims) + batches) > _MAX_RANK:
        yield at(f"has {rank} dimensions, but a tensor may have at most {_MAX_RANK}", "dims")
    if tensor.HasField("reshape"):
        yield from within(_reshape_problems(dims, reshape, batches), "", "reshape")


def _reshape_problems(dims: list[int], reshape: list[int], batches: bool) -> Iterator[str]:
    if not reshape and not batches:
        yield at(
            "has an empty reshape, which needs a max_batch_size above 0",
            excuse=DeferredCheck.COMPLETION,
        )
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
    for index, tensor in enumerate(config.input):
        if tensor.format in (tensor.FORMAT_NHWC, tensor.FORMAT_NCHW) and len(tensor.dims) != 3:
            yield at(
                f"input {tensor.name!r} has {tensor.Format.Name(tensor.format)}, "
                f"which needs 3 dims, not {list(tensor.dims)}",
                "input",
                index,
                "format",
                excuse=None if tensor.dims else DeferredCheck.COMPLETION,
            )


def _label_problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    for index, tensor in enumerate(config.output):
        if not (name := tensor.label_filename):
            continue
        is_outside = leads_outside(name)
        if is_outside or not (folder / name).is_file():
            yield at(
                f"output {tensor.name!r} has label_filename {name!r}, "
                "which is not a file in the model's folder",
                "output",
                index,
                "label_filename",
                excuse=None if is_outside else DeferredCheck.MACHINE,
            )
        elif line := first_bad_line(read_labels(folder / name)):
            yield at(
                f"output {tensor.name!r} has label_filename {name!r}, whose line {line} is not "
                "UTF-8; save the file in that encoding",
                "output",
                index,
                "label_filename",
            )


def _metrics_problems(config: ModelConfig) -> Iterator[str]:
    for index, control in enumerate(config.model_metrics.metric_control):
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            yield at(
                "model_metrics: a metric_control needs metric_identifier.family "
                "and histogram_options.buckets",
                "model_metrics",
                "metric_control",
                index,
            )


def _ensemble_problems(config: ModelConfig) -> Iterator[str]:
    """What needs no look at the wiring, which `pyruntime.graphs` checks."""
    if config.backend:
        yield at(f"an ensemble has no backend; remove backend {config.backend!r}", "backend")
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield at(
                f"an ensemble cannot have {field.name}; set it on the steps' models", field.name
            )
    if not config.ensemble_scheduling.step:
        yield at("an ensemble needs ensemble_scheduling, with at least one step", "platform")
    for number, step in enumerate(config.ensemble_scheduling.step, 1):
        if not step.model_name:
            yield at(f"step {number} needs a model_name", "ensemble_scheduling", "step", number - 1)
