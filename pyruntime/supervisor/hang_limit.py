"""How long a worker may stay at work that nobody waits for."""

from __future__ import annotations

_FIRST_LIMIT_S = 300.0
_LONGEST_LIMIT_S = 3600.0
_LOOKS = 10  # within one limit


class HangLimit:
    """Shared by a version's workers."""

    def __init__(self) -> None:
        self.seconds = _FIRST_LIMIT_S

    @property
    def look_interval_s(self) -> float:
        return self.seconds / _LOOKS

    def on_kill(self) -> None:
        """It may only have been slow, as a model that compiles on its first request is."""
        self.seconds = min(2 * self.seconds, _LONGEST_LIMIT_S)
