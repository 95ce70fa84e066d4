"""What makes a `sequence_batching` invalid, its initial states' files included."""

import math
from collections.abc import Iterator
from pathlib import Path

from pyruntime.config.errors import DeferredCheck, FieldPath, at, within
from pyruntime.config.files import INITIAL_STATE_FOLDER, leads_outside
from pyruntime.config.rules.batching import preferred_size_problems
from pyruntime.config.schema import Message, ModelConfig
from pyruntime.config.tensors import element_bytes, fits, type_name

PAIRS = ("int32_false_true", "fp32_false_true", "bool_false_true")
_ID_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")
_LENGTH_BYTES = 4  # before each string of a file


def problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    if config.response_cache.enable:
        yield at(
            "response_cache cannot go with sequence_batching, whose answers depend on earlier "
            "requests; remove it",
            "response_cache",
        )
    yield from within(_problems(config, folder), "sequence_batching: ", "sequence_batching")


def _problems(config: ModelConfig, folder: Path) -> Iterator[str]:
    batching = config.sequence_batching
    yield from _strategy_problems(batching, config.max_batch_size)
    yield from _name_problems(config)
    carriers: dict[int, str] = {}
    for index, tensor in enumerate(batching.control_input):
        found = _control_input_problems(tensor, carriers)
        yield from within(found, f"control_input {tensor.name!r} ", "control_input", index)
    outputs = {tensor.name: tensor for tensor in config.output}
    for index, state in enumerate(batching.state):
        found = _state_problems(state, outputs.get(state.output_name), folder)
        yield from within(found, f"state {state.input_name!r} ", "state", index)


def _strategy_problems(batching: Message, max_batch_size: int) -> Iterator[str]:
    if not 0 <= (share := batching.direct.minimum_slot_utilization) <= 1:
        problem = f"minimum_slot_utilization is {share:g}; use a share of the slots, from 0 to 1"
        yield at(problem, "direct", "minimum_slot_utilization")
    if (count := batching.oldest.max_candidate_sequences) < 0:
        problem = f"max_candidate_sequences is {count}; use 1 or more, or 0 for max_batch_size"
        yield at(problem, "oldest", "max_candidate_sequences")
    yield from within(preferred_size_problems(batching.oldest, max_batch_size), "", "oldest")


def _name_problems(config: ModelConfig) -> Iterator[str]:
    """Each of the model's inputs has one source: the client, a batch, a control or a state."""
    batching = config.sequence_batching
    sources = {name: "a batch_input" for one in config.batch_input for name in one.target_name}
    declared = {tensor.name for tensor in config.input}
    for part, key in (("control_input", "name"), ("state", "input_name")):
        for index, entry in enumerate(getattr(batching, part)):
            name: str = getattr(entry, key)
            field: FieldPath = (part, index, key)
            if not name:
                yield at(f"a {part} has no {key}", *field)
            elif name in declared:
                yield at(
                    f"the server fills in {part} {name!r}, so clients cannot send it; "
                    "remove it from input",
                    *field,
                )
            elif name in sources:
                yield at(f"{part} {name!r} has the name of {sources[name]}; rename one", *field)
            sources.setdefault(name, f"an earlier {part}")

    writers: dict[str, str] = {}
    for index, state in enumerate(batching.state):
        subject, name = f"state {state.input_name!r}", state.output_name
        if not name:
            yield at(f"{subject} has no output_name", "state", index)
        elif name in writers:
            problem = f"{subject} has output_name {name!r}, as {writers[name]} does"
            yield at(f"{problem}; give each its own", "state", index, "output_name")
        writers.setdefault(name, subject)


def _control_input_problems(tensor: Message, carriers: dict[int, str]) -> Iterator[str]:
    """`carriers` has the tensor that carries each kind of control so far, and is added to."""
    if (count := len(tensor.control)) > 1:
        yield at(f"has {count} controls; give each a control_input of its own", "control", 1)
    for index, control in enumerate(tensor.control):
        if control.kind not in control.Kind.values():
            kinds = ", ".join(control.Kind.keys())
            yield at(f"has kind {control.kind}; use one of {kinds}", "control", index, "kind")
            continue
        subject = f"is {control.Kind.Name(control.kind)}, which "
        if control.kind in carriers:
            problem = f"{subject}{carriers[control.kind]!r} is already; keep one"
            yield at(problem, "control", index, "kind")
        carriers.setdefault(control.kind, tensor.name)
        yield from within(_control_problems(control), subject, "control", index)


def _control_problems(control: Message) -> Iterator[str]:
    given = [field for field in PAIRS if getattr(control, field)]
    if control.kind == control.CONTROL_SEQUENCE_CORRID:
        if given:
            yield at(f"carries the sequence's id and takes no {given[0]}; remove it", given[0])
        if type_name(control) not in _ID_TYPES:
            yield at(f"needs a data_type among {', '.join(_ID_TYPES)}", "data_type")
    elif len(given) != 1:
        found = f"not {' and '.join(given)}" if given else "such as int32_false_true: [0, 1]"
        yield f"needs one of {', '.join(PAIRS)}, {found}"
    elif len(values := list(getattr(control, given[0]))) != 2:
        yield at(f"needs two values in {given[0]}, for false and true, not {values}", given[0])


def _state_problems(state: Message, output: Message | None, folder: Path) -> Iterator[str]:
    dims = list(state.dims)
    if not type_name(state):
        yield at("needs a data_type, such as TYPE_FP32", "data_type")
        return
    if any(size < 1 and size != -1 for size in dims):
        yield at(f"has dims {dims}; each size must be at least 1, or -1 for any size", "dims")
        return
    if output and type_name(output) not in ("", type_name(state)):
        yield at(
            f"is {type_name(state)}, but output {output.name!r}, which is the same tensor, is "
            f"{type_name(output)}; make them equal",
            "data_type",
        )
    if (count := len(state.initial_state)) > 1:
        yield at(f"has initial_state {count} times; keep one", "initial_state", 1)
    elif count:
        found = _initial_problems(state.initial_state[0], state, folder)
        yield from within(found, "has an initial_state ", "initial_state")


def _initial_problems(initial: Message, state: Message, folder: Path) -> Iterator[str]:
    if not initial.name:
        yield "with no name; give it any"
    if not initial.WhichOneof("state_data"):
        yield "with no data; give it zero_data: true, or a data_file"
    shape, dims = list(initial.dims), list(state.dims)
    if initial.data_type != state.data_type:
        found = type_name(initial) or "no data_type"
        yield at(f"of {found}; use the state's own, {type_name(state)}", "data_type")
    elif any(size < 0 for size in shape):
        yield at(f"of dims {shape}; give each a fixed size", "dims")
    elif not fits(shape, dims):
        yield at(f"of dims {shape}, which do not fit the state's, {dims}", "dims")
    elif initial.HasField("data_file"):
        subject = f"whose data_file {initial.data_file!r} "
        yield from within(_file_problems(initial, folder), subject, "data_file")


def _file_problems(initial: Message, folder: Path) -> Iterator[str]:
    relative = Path(INITIAL_STATE_FOLDER, initial.data_file)
    if leads_outside(relative):
        yield f"is outside the model's folder; put it in {INITIAL_STATE_FOLDER}/"
        return
    if not (path := folder / relative).is_file():
        problem = f"is not a file in the model's {INITIAL_STATE_FOLDER}/"
        yield at(problem, deferral=DeferredCheck.MACHINE)
        return
    count, datatype = math.prod(initial.dims), type_name(initial)
    if datatype == "TYPE_STRING":
        if not _holds_strings(path.read_bytes(), count):
            yield (
                f"does not hold the {count} strings of dims {list(initial.dims)}; write each as "
                f"its length, in {_LENGTH_BYTES} little-endian bytes, and then its bytes"
            )
    elif (size := path.stat().st_size) != (needed := count * element_bytes(datatype)):
        # Triton reads the start of a longer file, and so takes a .npy's header for numbers.
        yield (
            f"has {size} bytes, but {datatype} of dims {list(initial.dims)} takes {needed}; "
            "write the raw values, as NumPy's tofile does"
        )


def _holds_strings(data: bytes, count: int) -> bool:
    offset = 0
    while count and offset < len(data):
        offset += _LENGTH_BYTES + int.from_bytes(data[offset : offset + _LENGTH_BYTES], "little")
        count -= 1
    return not count and offset == len(data)
