"""The rules for any model, as in Triton. `problems` also runs those of batching and warm-up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyruntime.config import execution_timeout
from pyruntime.config.errors import DeferredCheck, FieldPath, at, within
from pyruntime.config.files import leads_outside
from pyruntime.config.read import read_labels
from pyruntime.config.rules import batching, sequences, warmup
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import type_name

_MAX_ELEMENTS = 2**63 - 1
_MAX_RANK = 32  # of a shape in a request


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    if config.max_batch_size < 0:
        yield at(
            f"max_batch_size is {config.max_batch_size}; use 0 for no batching, or more",
            "max_batch_size",
        )
    for role, tensors in (("input", config.input), ("output", config.output)):
        counts = Counter(tensor.name for tensor in tensors)
        last_index = {tensor.name: index for index, tensor in enumerate(tensors)}
        for index, tensor in enumerate(tensors):
            subject = f"{role} {tensor.name!r} "
            if not tensor.name:
                yield at(f"an {role} has no name", role, index)
            elif (count := counts[tensor.name]) > 1 and index == last_index[tensor.name]:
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
    yield from batching.problems(config)
    yield from execution_timeout.problems(config)
    yield from warmup.problems(config, folder)
    found = batching.dynamic_problems(config.dynamic_batching, config.max_batch_size)
    yield from within(found, "dynamic_batching: ", "dynamic_batching")
    if config.HasField("sequence_batching"):
        yield from sequences.problems(config, folder)


def _tensor_problems(tensor: Message, batches: bool) -> Iterator[str]:
    if not type_name(tensor):
        yield at("needs a data_type, such as TYPE_FP32", deferral=DeferredCheck.COMPLETION)
    dims, reshape = list(tensor.dims), list(tensor.reshape.shape)
    if not dims:
        yield at(
            "needs dims; for one value to a row, write dims: [1] and reshape { shape: [] }",
            deferral=DeferredCheck.COMPLETION,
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
            deferral=DeferredCheck.COMPLETION,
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
    runs = [1]
    for size in shape:
        if size == -1:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs


def _image_problems(config: ModelConfig) -> Iterator[str]:
    for index, tensor in enumerate(config.input):
        if tensor.format in (tensor.FORMAT_NHWC, tensor.FORMAT_NCHW) and len(tensor.dims) != 3:
            yield at(
                f"input {tensor.name!r} has {tensor.Format.Name(tensor.format)}, "
                f"which needs 3 dims, not {list(tensor.dims)}",
                "input",
                index,
                "format",
                deferral=None if tensor.dims else DeferredCheck.COMPLETION,
            )


def _label_problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    for index, tensor in enumerate(config.output):
        if not (name := tensor.label_filename):
            continue
        subject = f"output {tensor.name!r} has label_filename {name!r}"
        field: FieldPath = ("output", index, "label_filename")
        is_outside = leads_outside(name)
        if is_outside or not (folder / name).is_file():
            problem = f"{subject}, which is not a file in the model's folder"
            yield at(problem, *field, deferral=None if is_outside else DeferredCheck.MACHINE)
        elif line := _first_non_utf8_line(read_labels(folder / name)):
            problem = f"{subject}, whose line {line} is not UTF-8; save the file in that encoding"
            yield at(problem, *field)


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


def _first_non_utf8_line(labels: list[bytes]) -> int | None:
    """JSON could not hold such a label. UTF-16 may pass for UTF-8, but for its zeros."""
    for number, label in enumerate(labels, 1):
        if b"\0" in label or label.decode(errors="replace").encode() != label:
            return number
    return None
