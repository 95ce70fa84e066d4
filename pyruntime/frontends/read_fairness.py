"""Connections that send in bulk take turns, so that the loop always comes round soon."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable

BULK_BYTES = 16 << 10  # a shorter read never costs a connection its turn

_ROUND_S = 0.004
_TURNS_PER_ROUND = 4
_MOST_EMPTY_ROUNDS = 64  # in a row


class ReadFairness:
    """A round is one pass of the loop, which would otherwise read megabytes from every socket."""

    def __init__(self) -> None:
        self._round_ends: float | None = None
        self._waiting: deque[Callable[[], None]] = deque()
        self._has_accepted = False
        self._empty_rounds = 0

    def on_accept(self) -> None:
        """The loop accepts one connection a pass, so passes stay short while more may be queued."""
        self._has_accepted = True

    def may_go_on(self, on_turn: Callable[[], None]) -> bool:
        """After a bulk read. If not, the connection must read no more until `on_turn`."""
        if self._round_ends is None:
            self._begin_round()
        elif time.monotonic() > self._round_ends or self._waiting:
            self._waiting.append(on_turn)
            return False
        return True

    def _begin_round(self) -> None:
        self._round_ends = time.monotonic() + _ROUND_S
        asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._round_ends = None
        is_empty = self._has_accepted and self._empty_rounds < _MOST_EMPTY_ROUNDS
        self._has_accepted = False
        self._empty_rounds = self._empty_rounds + 1 if is_empty else 0
        for _ in range(0 if is_empty else min(len(self._waiting), _TURNS_PER_ROUND)):
            self._waiting.popleft()()
        if self._waiting:
            self._begin_round()
