"""Gives up a reader on the grpcio transport, which does not say how far a write has got."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

_LONGEST_WRITE_S = 3  # of one message, while it is in others' way


class WriteWatch:
    def __init__(self, is_in_the_way: Callable[[], bool], give_up: Callable[[], object]) -> None:
        self._is_in_the_way = is_in_the_way
        self._give_up = give_up
        self._check_later()

    def close(self) -> None:
        self._timer.cancel()

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LONGEST_WRITE_S, self._check)

    def _check(self) -> None:
        if self._is_in_the_way():
            self._give_up()
        else:
            self._check_later()
