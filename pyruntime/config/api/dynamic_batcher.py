"""The dynamic batcher and its queues."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyruntime.config.api.field_checks import expect, expect_at_least, expect_mapping
from pyruntime.config.errors import ConfigError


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
