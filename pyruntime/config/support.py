"""What this server does with each setting of the schema.

A setting that is not honoured is refused if its loss would change results, and warned about if it
only tunes. The manual's table of config fields is generated from TABLE.
"""

import enum
from collections.abc import Iterator, MutableSequence
from typing import NamedTuple

from pyruntime.config.errors import DeferredCheck, FieldPath, at
from pyruntime.config.rules.backends import BUILT_IN, ESTIMATOR_BACKENDS
from pyruntime.config.schema import Message, ModelConfig


class Status(enum.Enum):
    HONOURED = "honoured"
    ACCEPTED = "accepted"  # has nothing to do here, and loses nothing
    WARNED = "warned"
    REFUSED = "refused"


class Support(NamedTuple):
    status: Status
    reason: str = ""
    honoured_by: tuple[str, ...] = ()  # backends that are exceptions to `status`


def _warned(reason: str, *honoured_by: str) -> Support:
    return Support(Status.WARNED, reason, honoured_by)


def _refused(reason: str, *honoured_by: str) -> Support:
    return Support(Status.REFUSED, reason, honoured_by)


_ACCEPTED = Support(Status.ACCEPTED)
_TENSORRT = _refused("it is for TensorRT models", "tensorrt")
_TENSORRT_ONLY = _warned("only the tensorrt backend uses it", "tensorrt")
_NON_LINEAR = _refused("an engine's inputs and outputs must have the linear format")
_ONNX_ONLY = _warned("only the onnxruntime backend uses it", "onnxruntime")
_CPU_BACKENDS = (*ESTIMATOR_BACKENDS, "tensorflow", "mlserver")
_STATELESS_BACKENDS = (*ESTIMATOR_BACKENDS, "fil", "huggingface", "mlserver")
_DRIVER_WAITS = _warned("a worker waits for its GPU in the driver's way")

# The honoured fields of each message. They are all listed, so that a field added to the schema is
# never taken for honoured. `_refused_values` refuses some values of `runtime`, `kind` and `gpus`.
_HONOURED = {
    "": "name platform backend runtime max_batch_size default_model_filename parameters "
    "metric_tags response_cache.enable",
    "version_policy.": "latest.num_versions all specific.versions",
    "input.": "name data_type format dims reshape.shape optional allow_ragged_batch",
    "output.": "name data_type dims reshape.shape label_filename",
    "batch_input.": "kind target_name data_type source_input",
    "batch_output.": "kind target_name source_input",
    "dynamic_batching.": "preferred_batch_size max_queue_delay_microseconds preserve_ordering "
    "priority_levels default_priority_level priority_queue_policy",
    "dynamic_batching.default_queue_policy.": "timeout_action default_timeout_microseconds "
    "allow_timeout_override max_queue_size",
    "sequence_batching.": "max_sequence_idle_microseconds iterative_sequence control_input.name",
    "sequence_batching.control_input.control.": "kind int32_false_true fp32_false_true "
    "bool_false_true data_type",
    "sequence_batching.direct.": "max_queue_delay_microseconds minimum_slot_utilization",
    "sequence_batching.oldest.": "max_candidate_sequences preferred_batch_size "
    "max_queue_delay_microseconds preserve_ordering",
    "sequence_batching.state.": "input_name output_name data_type dims "
    "use_same_buffer_for_input_output",
    "sequence_batching.state.initial_state.": "name data_type dims zero_data data_file",
    "ensemble_scheduling.": "max_inflight_requests",
    "ensemble_scheduling.step.": "model_name model_version input_map output_map",
    "instance_group.": "name count kind gpus",
    "model_warmup.": "name batch_size inputs count",
    "model_metrics.metric_control.": "metric_identifier.family histogram_options.buckets",
}

# A row covers everything below its path.
TABLE: dict[str, Support] = {
    prefix + name: Support(Status.HONOURED)
    for prefix, names in _HONOURED.items()
    for name in names.split()
} | {
    "input.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _NON_LINEAR,
    "output.is_shape_tensor": _TENSORRT,
    "output.is_non_linear_format_io": _NON_LINEAR,
    "model_transaction_policy.decoupled": _refused("it gives each request one response", "python"),
    "sequence_batching.state.use_growable_memory": _ACCEPTED,  # any state may change its size
    "ensemble_scheduling.step.model_namespace": _ACCEPTED,  # Triton overwrites it
    "instance_group.profile": _TENSORRT,
    "instance_group.passive": _refused("every instance is sent requests"),
    "instance_group.rate_limiter": _warned("instances run whenever they have work"),
    "instance_group.secondary_devices": _warned("models run on the CPU or on GPUs"),
    "instance_group.host_policy": _warned("workers are not pinned to cores or NUMA nodes"),
    "cc_model_filenames": _TENSORRT_ONLY,
    "optimization.graph.level": _ONNX_ONLY,
    "optimization.priority": _warned("every worker has the same priority"),
    "optimization.cuda.graphs": _TENSORRT_ONLY,
    "optimization.cuda.graph_spec.batch_size": _TENSORRT_ONLY,
    "optimization.cuda.graph_spec.input": _TENSORRT_ONLY,
    "optimization.cuda.graph_spec.graph_lower_bound": _warned("a graph runs only its own shapes"),
    "optimization.cuda.busy_wait_events": _DRIVER_WAITS,
    "optimization.cuda.output_copy_stream": _DRIVER_WAITS,
    "optimization.gather_kernel_buffer_threshold": _warned("the kernel gathers every batch"),
    "optimization.execution_accelerators.gpu_execution_accelerator": _ONNX_ONLY,
    "optimization.execution_accelerators.cpu_execution_accelerator": _warned(
        "backends use their default CPU kernels"
    ),
    "optimization.eager_batching": _warned("the scheduler decides when to form a batch"),
    "optimization.input_pinned_memory": _ACCEPTED,
    "optimization.output_pinned_memory": _ACCEPTED,
    "model_operations.op_library_filename": _warned(
        "only the onnxruntime and tensorrt backends use it", "onnxruntime", "tensorrt"
    ),
    "model_repository_agents.agents": _refused("the model's files would not be checked or changed"),
}


def refusals(config: ModelConfig) -> Iterator[str]:
    for path, field in _unhonoured(config, Status.REFUSED).items():
        support = TABLE[path]
        deferral = _deferral(config) if support == _TENSORRT else None
        yield at(f"{path} is not supported: {support.reason}", *field, deferral=deferral)
    yield from _refused_values(config)


def warnings(config: ModelConfig) -> Iterator[str]:
    for path, field in _unhonoured(config, Status.WARNED).items():
        yield at(f"{path} has no effect: {TABLE[path].reason}", *field)


def _deferral(config: ModelConfig) -> DeferredCheck | None:
    """A problem that depends on the backend is deferred until the backend is known to be ours."""
    return None if config.backend in BUILT_IN else DeferredCheck.MACHINE


def _unhonoured(config: ModelConfig, status: Status) -> dict[str, FieldPath]:
    """Each of the table's paths with this status that is set, and the first field to set it."""
    runner = config.backend or config.platform
    found: dict[str, FieldPath] = {}
    for path, field in _settings(config, "", ()):
        if (support := TABLE[path]).status is status and runner not in support.honoured_by:
            found.setdefault(path, field)
    return found


def _settings(message: Message, prefix: str, parent: FieldPath) -> Iterator[tuple[str, FieldPath]]:
    """The table's paths that `message` sets, and where."""
    for field, value in message.ListFields():
        path = prefix + field.name
        if path not in TABLE:
            for index, item in enumerate(value if isinstance(value, MutableSequence) else [value]):
                yield from _settings(item, f"{path}.", (*parent, field.name, index))
        # An empty block, such as `cuda {}`, sets nothing unless it makes a choice.
        elif field.containing_oneof or not hasattr(value, "ListFields") or value.ListFields():
            yield path, (*parent, field.name)


def _refused_values(config: ModelConfig) -> Iterator[str]:
    for index, group in enumerate(config.instance_group):
        field: FieldPath = ("instance_group", index, "kind")
        if group.kind == group.KIND_MODEL:
            if config.backend not in ("python", "pytorch"):
                problem = "instance_group.kind KIND_MODEL is for python and pytorch; use KIND_CPU"
                yield at(problem, *field, deferral=_deferral(config))
        elif group.kind == group.KIND_GPU:
            if config.backend in _CPU_BACKENDS:
                problem = (
                    f"instance_group.kind KIND_GPU is not supported: {config.backend} models run "
                    "on the CPU; use KIND_CPU"
                )
                yield at(problem, *field, deferral=_deferral(config))
        elif group.kind != group.KIND_CPU:
            yield at(f"instance_group.kind {group.kind} is not a kind; use KIND_AUTO", *field)
        field = ("instance_group", index, "gpus")
        if group.gpus and group.kind != group.KIND_GPU:
            yield at("instance_group.gpus is only for KIND_GPU; remove it, or the kind", *field)
        elif min(group.gpus, default=0) < 0:
            yield at(f"instance_group.gpus has {min(group.gpus)}; GPUs count from 0", *field)
    for name in ("control_input", "state"):
        if config.backend in _STATELESS_BACKENDS and getattr(config.sequence_batching, name):
            problem = f"a {config.backend} model has no input for a sequence's {name}; remove it"
            yield at(problem, "sequence_batching", name)
    runtimes = ["", f"libtriton_{config.backend}.so"]
    if config.backend == "pytorch":
        runtimes.append("model.py")
    if config.runtime not in runtimes:
        problem = f"runtime {config.runtime!r} is not supported by this backend; remove it"
        yield at(problem, "runtime", deferral=_deferral(config))
