"""The thread that runs an embedded server's loop, and how other threads give it work."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import uvloop

from pyruntime import _core, server
from pyruntime.common import affinity, tasks
from pyruntime.common.standard_streams import open_closed_streams
from pyruntime.embedded import isolation
from pyruntime.embedded.errors import (
    Error,
    StartError,
    UnavailableError,
    UnsupportedError,
    public_error,
)
from pyruntime.frontends.port import Endpoint
from pyruntime.options.fields import Options
from pyruntime.service import Service
from pyruntime.shutdown import StopRequests
from pyruntime.supervisor.runtime import Runtime, share_log_level

log = logging.getLogger("pyruntime")

_Result = TypeVar("_Result")

_CLOSED = "the server has been closed"
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}

_running: set[ServerThread] = set()


class Work(Protocol):
    """What a caller waits for, and shutdown must finish or abort."""

    is_stream: bool  # it may have no end, so closing does not wait for it

    def abort(self, error: Error) -> None: ...


class ServerThread:
    """The `ServerHooks` of an embedded server."""

    def __init__(self, options: Options) -> None:
        self.addresses: dict[str, str] = {}
        self.started: Future[None] = _uncancellable()
        self.ended: Future[None] = _uncancellable()
        self._options = options
        self._pid = os.getpid()
        self._service: Service | None = None
        self._failure = StartError("the server was closed while it started")
        self._work: set[Work] = set()
        self.is_closing = False
        self._is_stopping = False
        self._stops = StopRequests()
        open_closed_streams()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="pyruntime", daemon=True)
        isolation.leak_in_children(self)
        affinity.note_usable()
        _running.add(self)
        self._thread.start()

    @property
    def is_in_this_process(self) -> bool:
        return os.getpid() == self._pid

    @property
    def service(self) -> Service:
        """Raises Error unless this thread may give the server work."""
        self.require_other_thread()
        service = self._service
        if self.is_closing or service is None:
            raise UnavailableError(_CLOSED if self.is_closing else "the server is still starting")
        return service

    def require_other_thread(self) -> None:
        if not self.is_in_this_process:
            raise UnavailableError(
                f"the server belongs to process {self._pid}, from which this one was forked; "
                "call one of its endpoints, or start another server here"
            )
        if threading.current_thread() is self._thread:
            problem = "the server cannot be called from its own thread, as by a logger"
            raise UnsupportedError(problem)

    def post(self, action: Callable[..., object], *arguments: object) -> None:
        """Does nothing once the server has ended."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(action, *arguments)

    def begin(self, work: Work, start: Callable[[], None]) -> None:
        """Unless it raises, the work is started or aborted. Either must lead to `end`."""
        isolation.leak_in_children(work)
        self._work.add(work)
        if self.is_closing:  # after the above, so that `_run` cannot miss it
            self._work.discard(work)
            raise UnavailableError(_CLOSED)
        self.post(self._start, work, start)

    def end(self, work: Work) -> None:
        self._work.discard(work)

    def submit(self, action: Callable[[Service], Awaitable[_Result]]) -> Future[_Result]:
        return _ServiceTask(self, action).result

    def close(self, at_once: bool = False) -> None:
        """Starts the shutdown, and does not wait for it."""
        if self.is_in_this_process and (at_once or not self.is_closing):
            self.is_closing = True
            self.post(self._stops.add)

    def join(self) -> None:
        if self.is_in_this_process and threading.current_thread() is not self._thread:
            self.ended.result()
            self._thread.join()

    # On the server's thread.

    def on_loaded(self) -> None:
        pass

    def on_serving(self, service: Service, endpoints: Sequence[Endpoint]) -> None:
        self.addresses = {one.port.endpoint: one.port.location for one in endpoints}
        self._service = service
        self.started.set_result(None)

    def on_failure(self, error: Exception) -> None:
        self._failure = StartError(str(error))

    def on_stopping(self, seconds: float) -> None:
        self._is_stopping = True
        for work in self._work.copy():
            if work.is_stream:
                work.abort(UnavailableError(_CLOSED))

    def _start(self, work: Work, start: Callable[[], None]) -> None:
        if self._is_stopping:
            work.abort(UnavailableError(_CLOSED))
        else:
            share_log_level()  # `logging` tells nobody when the program changes it
            start()

    def _run(self) -> None:
        # The program's signals are for its own threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            with isolation.background_log_handlers():
                self._loop.run_until_complete(self._serve())
        except Exception as error:
            self._failure = StartError(f"{type(error).__name__}: {error}")
            log.exception("the server failed")
        finally:
            self.is_closing = self._is_stopping = True
            self._service = None
            for work in self._work.copy():
                work.abort(UnavailableError(_CLOSED))
            self._loop.close()
            _running.discard(self)
            if not self.started.done():
                self.started.set_exception(self._failure)
            self.ended.set_result(None)

    async def _serve(self) -> None:
        options = self._options
        runtime = Runtime(options.pool_bytes, options.exit_timeout_s, owns_process=False)
        self._loop.set_default_executor(_ShutdownSafeExecutor(initializer=affinity.unpin))
        try:
            await server.run(options, runtime, self._stops, self)
        finally:
            await tasks.cancel_all(asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_asyncgens()


class _ServiceTask:
    """A call of a Service method. It goes on if its caller leaves, so no change is half made."""

    is_stream = False

    def __init__(self, thread: ServerThread, action: Callable[[Service], Awaitable[Any]]) -> None:
        self.result: Future[Any] = _uncancellable()
        self._thread = thread
        self._service = thread.service
        self._action = action
        thread.begin(self, self._start)

    def abort(self, error: Exception) -> None:
        self._thread.end(self)
        self.result.set_exception(error)

    def _start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            self.result.set_result(await self._action(self._service))
            self._thread.end(self)
        except Exception as error:
            self.abort(public_error(error) if isinstance(error, _core.Error) else error)


class _ShutdownSafeExecutor(ThreadPoolExecutor):
    """Runs work inline once the main thread has ended, when Python allows no thread pool."""

    def submit(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):
                return super().submit(work, *args, **kwargs)
        outcome: Future[_Result] = Future()
        try:
            outcome.set_result(work(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)
        return outcome


def _uncancellable() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def close_at_exit() -> None:
    """Puts our exit handler before the existing ones, of which weakref's removes temporary folders.

    Call it after `weakref.finalize`, whose first use registers that handler.
    """
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def _close_all() -> None:
    threads = _running.copy()
    for thread in threads:
        thread.close()
    for thread in threads:
        thread.join()


def _detach_from_parents_servers() -> None:
    if addresses := [one for thread in _running for one in thread.addresses.values()]:
        isolation.close_sockets_on({int(address.rpartition(":")[2]) for address in addresses})
    _running.clear()


os.register_at_fork(after_in_child=_detach_from_parents_servers)
