"""Python's calls on the bulk threads."""

import asyncio
import gc
import subprocess
import sys
import threading

import pytest

from pyruntime.common import bulk


def test_a_result_or_an_error_comes_back_from_another_thread():
    async def main():
        assert await bulk.run(threading.get_ident) != threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            await bulk.run(divmod, 1, 0)

    asyncio.run(main())


def test_a_failed_calls_arguments_do_not_wait_for_a_garbage_collection():
    dropped = threading.Event()

    class Argument:
        def __del__(self):
            dropped.set()

    async def main():
        with pytest.raises(ZeroDivisionError):
            await bulk.run(lambda _: 1 / 0, Argument())

    gc.disable()
    try:
        asyncio.run(main())
        assert dropped.wait(10)
    finally:
        gc.enable()


def test_the_loop_drops_a_cancelled_calls_arguments_once_they_are_unused():
    began, may_end = threading.Event(), threading.Event()

    async def main():
        dropped = asyncio.get_running_loop().create_future()

        class Argument:
            def __del__(self):
                dropped.set_result(threading.get_ident())

        call = bulk.run(lambda _: (began.set(), may_end.wait(30)), Argument())
        began.wait(30)
        call.cancel()
        await asyncio.sleep(0)
        assert not dropped.done()
        may_end.set()
        assert await dropped == threading.get_ident()

    asyncio.run(main())


def test_a_program_may_fork_and_exit_in_the_middle_of_a_call():
    program = """
import asyncio, os, sys, threading, time
from pyruntime.common import bulk

async def leave_running():
    began = threading.Event()
    bulk.run(lambda: (began.set(), time.sleep(0.2), os.write(1, b"ended ")))
    began.wait()

async def add():
    return await bulk.run(sum, (3, 4))

asyncio.run(leave_running())
if os.fork() == 0:
    sys.exit(asyncio.run(add()))
status = os.waitstatus_to_exitcode(os.wait()[1])
asyncio.run(leave_running())
sys.exit(status)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=50)
    assert (done.returncode, done.stdout) == (7, b"ended ended ")
