"""The batchers. The sequence batcher's names and defaults are NVIDIA Model Navigator's."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import DTypeLike

from pyruntime.config.api.field_checks import (
    as_dtype,
    expect,
    expect_at_least,
    expect_each,
    expect_mapping,
    expect_shape,
)
from pyruntime.config.errors import ConfigError
from pyruntime.config.rules.sequences import PAIRS


class TimeoutAction(enum.Enum):
    REJECT = "REJECT"
    DELAY = "DELAY"


@dataclass
class QueuePolicy:
    """How long and how many requests may wait. Zero is no limit."""

    timeout_action: TimeoutAction = TimeoutAction.REJECT
    default_timeout_microseconds: int = 0
    allow_timeout_override: bool = False
    max_queue_size: int = 0

    def __post_init__(self) -> None:
        expect("QueuePolicy.timeout_action", self.timeout_action, TimeoutAction)


@dataclass
class DynamicBatcher:
    """Runs independent requests together. Priority level 1 goes first."""

    max_queue_delay_microseconds: int = 0
    preferred_batch_size: Sequence[int] | None = None
    preserve_ordering: bool = False
    priority_levels: int = 0
    default_priority_level: int = 0
    default_queue_policy: QueuePolicy | None = None
    priority_queue_policy: Mapping[int, QueuePolicy] | None = None

    def __post_init__(self) -> None:
        expect_at_least("DynamicBatcher.priority_levels", self.priority_levels, 0)
        expect_at_least("DynamicBatcher.default_priority_level", self.default_priority_level, 0)
        expect("DynamicBatcher.default_queue_policy", self.default_queue_policy, QueuePolicy, None)
        policies = self.priority_queue_policy or {}
        expect_mapping("DynamicBatcher.priority_queue_policy", policies, int, QueuePolicy)
        levels = [("a priority_queue_policy for level", level) for level in policies]
        if self.default_priority_level:
            levels.append(("default_priority_level", self.default_priority_level))
        for use, level in levels:
            if not 1 <= level <= self.priority_levels:
                raise ConfigError(
                    f"DynamicBatcher has {use} {level}; "
                    f"levels go from 1 to priority_levels, which is {self.priority_levels}"
                )


class SequenceBatcherControlKind(enum.Enum):
    CONTROL_SEQUENCE_START = "CONTROL_SEQUENCE_START"
    CONTROL_SEQUENCE_READY = "CONTROL_SEQUENCE_READY"
    CONTROL_SEQUENCE_END = "CONTROL_SEQUENCE_END"
    CONTROL_SEQUENCE_CORRID = "CONTROL_SEQUENCE_CORRID"


@dataclass
class SequenceBatcherControl:
    """What a control input tells the model.

    CORRID is the sequence's id, as a `dtype`. The others are flags, with one pair of values.
    """

    kind: SequenceBatcherControlKind
    dtype: DTypeLike | None = None
    int32_false_true: list[int] = field(default_factory=list)
    fp32_false_true: list[float] = field(default_factory=list)
    bool_false_true: list[bool] = field(default_factory=list)

    def __post_init__(self) -> None:
        expect("SequenceBatcherControl.kind", self.kind, SequenceBatcherControlKind)
        subject = f"SequenceBatcherControl {self.kind.name}"
        for name in PAIRS:
            expect(f"{subject}: {name}", getattr(self, name), list, tuple, None)
        pairs = {name: pair for name in PAIRS if (pair := getattr(self, name))}
        if self.kind is SequenceBatcherControlKind.CONTROL_SEQUENCE_CORRID:
            if self.dtype is None:
                raise ConfigError(f"{subject} needs the id's dtype, such as np.uint64")
            if pairs:
                raise ConfigError(f"{subject} takes only a dtype; remove {' and '.join(pairs)}")
            self.dtype = as_dtype(f"{subject}: dtype", self.dtype)
        elif self.dtype is not None:
            raise ConfigError(f"{subject} takes no dtype; it has that of its pair of values")
        elif not pairs:
            raise ConfigError(f"{subject} needs one of {', '.join(PAIRS)}, such as [0, 1]")
        for name, pair in pairs.items():
            if len(pair) != 2:
                raise ConfigError(f"{subject}: {name} is {pair}; give two values, false then true")


@dataclass
class SequenceBatcherControlInput:
    """An input that the server fills in. `controls` holds its one control."""

    input_name: str
    controls: list[SequenceBatcherControl]

    def __post_init__(self) -> None:
        subject = f"SequenceBatcherControlInput {self.input_name!r}: controls"
        expect_each(subject, self.controls, SequenceBatcherControl)


@dataclass
class SequenceBatcherInitialState:
    """A state's value when a sequence starts: zeros, or the raw values in `data_file`.

    The file is copied into the model's `initial_state/`. With no `dtype`, it has the state's.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike | None = None
    zero_data: bool | None = None
    data_file: str | Path | None = None

    def __post_init__(self) -> None:
        expect("SequenceBatcherInitialState.name", self.name, str)
        subject = f"SequenceBatcherInitialState {self.name!r}"
        expect(f"{subject}: data_file", self.data_file, str, Path, None)
        if bool(self.zero_data) == bool(self.data_file):
            found = "both" if self.zero_data else "neither"
            raise ConfigError(f"{subject} needs zero_data=True or a data_file, and has {found}")
        expect_shape(f"{subject}: shape", self.shape)
        if self.dtype is not None:
            self.dtype = as_dtype(f"{subject}: dtype", self.dtype)


@dataclass
class SequenceBatcherState:
    """An output that the server keeps, and gives back as an input of the sequence's next request.

    `shape` leaves out the batch axis. `initial_states` holds at most one.
    `use_same_buffer_for_input_output` is Triton's, and not in Model Navigator.
    """

    input_name: str
    output_name: str
    dtype: DTypeLike
    shape: tuple[int, ...]
    initial_states: list[SequenceBatcherInitialState] = field(default_factory=list)
    use_same_buffer_for_input_output: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        subject = f"SequenceBatcherState {self.input_name!r}: "
        self.dtype = as_dtype(subject + "dtype", self.dtype)
        expect_shape(subject + "shape", self.shape)
        expect_each(subject + "initial_states", self.initial_states, SequenceBatcherInitialState)


@dataclass
class SequenceBatcherStrategyDirect:
    """Each sequence keeps one slot of one instance's batch."""

    max_queue_delay_microseconds: int = 0
    minimum_slot_utilization: float = 0.0


@dataclass
class SequenceBatcherStrategyOldest:
    """Each instance keeps up to `max_candidate_sequences`, and batches their oldest requests."""

    max_candidate_sequences: int
    preferred_batch_size: list[int] = field(default_factory=list)
    max_queue_delay_microseconds: int = 0
    preserve_ordering: bool = field(default=False, kw_only=True)


@dataclass
class SequenceBatcher:
    """Keeps a sequence's requests in order, on one instance. With no `strategy`, it is direct."""

    strategy: SequenceBatcherStrategyDirect | SequenceBatcherStrategyOldest | None = None
    max_sequence_idle_microseconds: int | None = None
    control_inputs: list[SequenceBatcherControlInput] = field(default_factory=list)
    states: list[SequenceBatcherState] = field(default_factory=list)
    iterative_sequence: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        strategies = (SequenceBatcherStrategyDirect, SequenceBatcherStrategyOldest, None)
        expect("SequenceBatcher.strategy", self.strategy, *strategies)
        controls = self.control_inputs
        expect_each("SequenceBatcher.control_inputs", controls, SequenceBatcherControlInput)
        expect_each("SequenceBatcher.states", self.states, SequenceBatcherState)
