"""What makes a `dynamic_batching`, a `batch_input` or a `batch_output` invalid."""

from collections import Counter
from collections.abc import Iterator

from pyruntime.config.errors import DeferredCheck, at, choices, within
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import model_dims, type_name


def problems(config: ModelConfig) -> Iterator[str]:
    inputs = {tensor.name: tensor for tensor in config.input}
    for field in ("batch_input", "batch_output"):
        entries = getattr(config, field)
        for index, entry in enumerate(entries):
            yield from within(_entry_problems(entry, inputs), f"{field} ", field, index)
        for name, count in Counter(name for one in entries for name in one.target_name).items():
            if count > 1:
                yield at(f"{field} has target_name {name!r} {count} times; keep one", field)
    for index, entry in enumerate(config.batch_input):
        found = _batch_input_problems(entry, inputs)
        yield from within(found, "batch_input ", "batch_input", index)
    if config.output:  # or else the backend has yet to list them
        for index, entry in enumerate(config.batch_output):
            found = _scatter_problems(entry, config, inputs)
            yield from within(found, "batch_output ", "batch_output", index)


def dynamic_problems(batching: Message, max_batch_size: int) -> Iterator[str]:
    yield from preferred_size_problems(batching, max_batch_size)
    if levels := batching.priority_levels:
        allowed = f"must be from 1 to priority_levels ({levels})"
        if not 1 <= batching.default_priority_level <= levels:
            problem = f"default_priority_level {batching.default_priority_level} {allowed}"
            yield at(problem, "default_priority_level")
        for level in sorted(batching.priority_queue_policy):
            if not 1 <= level <= levels:
                problem = f"priority_queue_policy's key {level} {allowed}"
                yield at(problem, "priority_queue_policy", (str(level),))

    if batching.preserve_ordering:
        if levels > 1:
            problem = f"preserve_ordering allows one priority level, not {levels}"
            yield at(problem, "preserve_ordering")
        policies = [batching.default_queue_policy, *batching.priority_queue_policy.values()]
        if any(p.default_timeout_microseconds and p.timeout_action == p.DELAY for p in policies):
            problem = "preserve_ordering does not allow timeout_action DELAY; use REJECT"
            yield at(problem, "preserve_ordering")


def preferred_size_problems(batcher: Message, max_batch_size: int) -> Iterator[str]:
    for size in batcher.preferred_batch_size:
        if not 1 <= size <= max_batch_size:
            yield at(
                f"preferred_batch_size {size} must be from 1 to max_batch_size ({max_batch_size})",
                "preferred_batch_size",
                deferral=None if max_batch_size else DeferredCheck.COMPLETION,
            )


def _entry_problems(entry: Message, inputs: dict[str, Message]) -> Iterator[str]:
    if entry.kind not in entry.Kind.values():
        yield f"has kind {entry.kind}; use one of {', '.join(entry.Kind.keys())}"
    if len(entry.source_input) != 1:
        yield f"needs one source_input, not {len(entry.source_input)}"
    elif inputs and (name := entry.source_input[0]) not in inputs:
        yield f"has source_input {name!r}, which is not an input; {choices(name, inputs)}"


def _batch_input_problems(entry: Message, inputs: dict[str, Message]) -> Iterator[str]:
    if type_name(entry) not in ("TYPE_INT32", "TYPE_FP32"):
        yield at("needs a data_type of TYPE_INT32 or TYPE_FP32", "data_type")
    for name in sorted(inputs.keys() & entry.target_name):
        yield f"makes {name!r}, so clients cannot send it; remove it from input"


def _scatter_problems(
    entry: Message, config: ModelConfig, inputs: dict[str, Message]
) -> Iterator[str]:
    outputs = {tensor.name: tensor for tensor in config.output}
    for name in entry.target_name:
        if name not in outputs:
            yield f"has target_name {name!r}, which is not an output; {choices(name, outputs)}"
            continue
        dims = model_dims(outputs[name])
        for source in sorted(inputs.keys() & entry.source_input):
            if -1 in dims[len(model_dims(inputs[source])) :]:
                yield (
                    f"takes each -1 in {name!r}, of dims {dims}, from the same axis of "
                    f"{source!r}, which has only {model_dims(inputs[source])}"
                )
