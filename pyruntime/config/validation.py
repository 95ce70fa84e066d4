"""Fills in a configuration's defaults and checks it, before its model loads.

The rules for tensors are here. Those for other sections are in rules/.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from pyruntime.config import execution_timeout, support
from pyruntime.config.errors import DeferredCheck, FieldPath, at, refuse, within
from pyruntime.config.files import ENSEMBLE, leads_outside, version_numbers
from pyruntime.config.read import read_labels
from pyruntime.config.rules import backends, batching, padding, sequences, warmup
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import type_name

# Triton's default number of instances in a group on the CPU, where it is not one.
_DEFAULT_COUNTS = {"onnxruntime": 2, "tensorflow": 2}
_DEFAULT_SEQUENCE_IDLE_US = 1_000_000

_MAX_ELEMENTS = 2**63 - 1
_MAX_RANK = 32  # of a shape in a request


def finish_config(
    config: ModelConfig, folder: Path, deferred: Collection[DeferredCheck] = ()
) -> list[str]:
    """Fill in the defaults, refuse what is invalid or unsupported, and return any warnings.

    Problems of the `deferred` kinds are not errors. It may be called again, once a backend has
    added to the configuration.
    """
    warnings: list[str] = []

    def not_deferred(problems: Iterable[str]) -> Iterator[str]:
        for problem in map(at, problems):
            if problem.deferral not in deferred:
                yield problem
            elif problem.deferral is DeferredCheck.MACHINE:
                warnings.append(problem)

    refuse(folder, not_deferred(backends.selection_problems(config)))
    found = list(backends.problems(config))
    warnings += _move_forests_to_cpu(config)
    fill_defaults(config)
    problems = chain(support.refusals(config), found, general_problems(config, folder))
    refuse(folder, not_deferred(problems))
    warnings += chain(support.warnings(config), backends.warnings(config))
    return [*warnings, *_version_warnings(config, folder)]


def _move_forests_to_cpu(config: ModelConfig) -> Iterator[str]:
    """Many `fil` models ask for a GPU, and give the same answers without one."""
    for index, group in enumerate(config.instance_group if config.backend == "fil" else ()):
        if group.kind == group.KIND_GPU or (group.kind == group.KIND_AUTO and group.gpus):
            group.kind = group.KIND_CPU
            group.ClearField("gpus")
            problem = "instance_group asks for a GPU, but fil models run on the CPU; use KIND_CPU"
            yield at(problem, "instance_group", index)


def auto_groups(config: ModelConfig) -> dict[int, int]:
    """Before `fill_defaults`: the groups that leave their kind open, and each one's `count`."""
    if not config.instance_group:
        return {0: 0}
    groups = enumerate(config.instance_group)
    return {n: one.count for n, one in groups if one.kind == one.KIND_AUTO and not one.gpus}


def fill_defaults(config: ModelConfig) -> None:
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    if config.platform == ENSEMBLE:
        # Whatever the file says, an ensemble is decoupled only if a step is.
        config.model_transaction_policy.decoupled = False
        return

    batcher = config.sequence_batching
    if config.HasField("sequence_batching") and not batcher.max_sequence_idle_microseconds:
        batcher.max_sequence_idle_microseconds = _DEFAULT_SEQUENCE_IDLE_US
    for owner, field in ((config, "dynamic_batching"), (batcher, "oldest")):
        sizes = getattr(owner, field).preferred_batch_size
        if owner.HasField(field) and config.max_batch_size > 0 and not sizes:
            sizes.append(config.max_batch_size)

    for buffer in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(buffer):
            getattr(config.optimization, buffer).enable = True

    if not config.instance_group:
        config.instance_group.add(name=config.name)
    for index, group in enumerate(config.instance_group):
        group.name = group.name or f"{config.name}_{index}"
        if group.kind == group.KIND_AUTO:
            group.kind = group.KIND_GPU if group.gpus else group.KIND_CPU
        if group.count < 1:
            is_gpu = group.kind == group.KIND_GPU
            group.count = 1 if is_gpu else _DEFAULT_COUNTS.get(config.backend, 1)


def _version_warnings(config: ModelConfig, folder: Path) -> Iterator[str]:
    present = version_numbers(folder)
    if present and (missing := set(config.version_policy.specific.versions) - set(present)):
        problem = f"version_policy lists versions that have no folder: {sorted(missing)}"
        yield at(problem, "version_policy")
    for path in sorted(folder.glob("0[0-9]*")):
        if path.is_dir():
            yield f"the folder {path.name!r} is ignored: a version's number has no leading zero"


def general_problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    """By the rules for any backend, which are Triton's."""
    if config.max_batch_size < 0:
        problem = f"max_batch_size is {config.max_batch_size}; use 0 for no batching, or more"
        yield at(problem, "max_batch_size")
    for role, tensors in (("input", config.input), ("output", config.output)):
        counts = Counter(tensor.name for tensor in tensors)
        last_index = {tensor.name: index for index, tensor in enumerate(tensors)}
        for index, tensor in enumerate(tensors):
            subject = f"{role} {tensor.name!r} "
            if not tensor.name:
                yield at(f"an {role} has no name", role, index)
            elif (count := counts[tensor.name]) > 1 and index == last_index[tensor.name]:
                yield at(f"{subject}is declared {count} times; keep one", role, index, "name")
            found = _tensor_problems(tensor, config.max_batch_size != 0)
            yield from within(found, subject, role, index)
    yield from _image_problems(config)
    yield from _label_problems(config, folder)
    yield from _metrics_problems(config)
    if config.response_cache.enable and config.model_transaction_policy.decoupled:
        problem = "response_cache cannot hold a decoupled model's responses; remove it"
        yield at(problem, "response_cache")
    yield from batching.problems(config)
    yield from padding.problems(config)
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
        problem = "needs dims; for one value to a row, write dims: [1] and reshape { shape: [] }"
        yield at(problem, deferral=DeferredCheck.COMPLETION)
        return
    for field, shape in (("dims", dims), ("reshape", reshape)):
        if any(size < 1 and size != -1 for size in shape):
            problem = f"has {field} {shape}; each size must be at least 1, or -1 for any size"
            yield at(problem, field)
            return
    if (rank := len(dims) + batches) > _MAX_RANK:
        yield at(f"has {rank} dimensions, but a tensor may have at most {_MAX_RANK}", "dims")
    if tensor.HasField("reshape"):
        yield from within(_reshape_problems(dims, reshape, batches), "", "reshape")


def _reshape_problems(dims: list[int], reshape: list[int], batches: bool) -> Iterator[str]:
    if not reshape and not batches:
        problem = "has an empty reshape, which needs a max_batch_size above 0"
        yield at(problem, deferral=DeferredCheck.COMPLETION)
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
            subject = f"input {tensor.name!r} has {tensor.Format.Name(tensor.format)}"
            problem = f"{subject}, which needs 3 dims, not {list(tensor.dims)}"
            deferral = None if tensor.dims else DeferredCheck.COMPLETION
            yield at(problem, "input", index, "format", deferral=deferral)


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
            needed = "metric_identifier.family and histogram_options.buckets"
            problem = f"model_metrics: a metric_control needs {needed}"
            yield at(problem, "model_metrics", "metric_control", index)


def _first_non_utf8_line(labels: list[bytes]) -> int | None:
    """JSON could not hold such a label. UTF-16 may pass for UTF-8, but for its zeros."""
    for number, label in enumerate(labels, 1):
        if b"\0" in label or label.decode(errors="replace").encode() != label:
            return number
    return None
