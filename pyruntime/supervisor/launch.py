"""The first steps of any worker: its link to the engine, its control socket and its process."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from pyruntime import _core
from pyruntime.supervisor.process import ForkServer, Process
from pyruntime.supervisor.runtime import Runtime

_Started = TypeVar("_Started")


class WorkerError(Exception):
    """A worker could not load its model."""


async def started(
    starting: Coroutine[Any, Any, _Started], discard: Callable[[_Started], None]
) -> _Started:
    """Shields it, as somebody has to look after what has been asked for. Raises WorkerError."""
    task = asyncio.create_task(starting)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError, _core.Error):
            discard(await task)
        raise
    except (OSError, _core.Error) as error:
        raise WorkerError(f"cannot start a worker: {error.args[-1]}") from None


@contextlib.contextmanager
def new_link(runtime: Runtime) -> Iterator[tuple[_core.WorkerLink, list[int]]]:
    """A link, which an error closes, and the descriptors to send to its worker meanwhile."""
    link = runtime.engine.open_link()
    fds = link.take_worker_fds()
    try:
        yield link, fds
    except BaseException:
        runtime.engine.close_link(link, "did not start")
        raise
    finally:
        for fd in fds:
            os.close(fd)


async def connect(
    send: Callable[[int], Awaitable[None]], starter: str
) -> tuple[socket.socket, int]:
    """Has `send` pass on a new control socket. Returns our end, and the id that its taker gives."""
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours).setblocking(False)
        with theirs:
            theirs.setblocking(True)  # whatever default timeout the program has set
            await send(theirs.fileno())
        if not (number := await asyncio.get_running_loop().sock_recv(ours, 32)):
            raise ConnectionError(f"{starter} ended")
        on_failure.pop_all()
    return ours, int(number)


async def fork_process(
    runtime: Runtime, fork_server: ForkServer, fds: Sequence[int]
) -> tuple[Process, socket.socket]:
    """A worker process that has copies of `fds`, and its control socket."""

    async def send(control_fd: int) -> None:
        await fork_server.fork([control_fd, runtime.shared_counters_fd, *fds])

    with fork_server.monitored():
        try:
            ours, pid = await connect(send, "the fork server")
        except ConnectionError:  # a fork server that died starts again
            ours, pid = await connect(send, "the fork server")
    try:
        return runtime.watch(pid, fork_server), ours
    except OSError:
        ours.close()
        raise
