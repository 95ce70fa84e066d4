"""Connections that send in bulk give way to those that wait to be accepted, but not for ever."""

import asyncio
import time

from pyruntime.frontends.read_fairness import ReadFairness


def passes_until_turn(accepts):
    async def count():
        turns, has_turn = ReadFairness(), asyncio.Event()
        while turns.may_go_on(has_turn.set):
            time.sleep(0.005)  # a read that uses the round up
        for passes in range(1000):
            if has_turn.is_set():
                return passes
            if passes < accepts:
                turns.on_accept()
            await asyncio.sleep(0)
        return None

    return asyncio.run(count())


def test_bulk_reads_wait_while_connections_are_being_accepted():
    assert [passes_until_turn(accepts) for accepts in (0, 10, 1000)] == [1, 11, 65]
