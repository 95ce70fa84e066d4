"""The server: `python -m pyruntime.serve --model-repository DIR`.

Whatever changes the whole process is done here, or behind `Runtime.owns_process`, because an
embedded server must not do it.
"""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import logging
import math
import signal
import sys
from collections.abc import Sequence

import uvloop

from pyruntime import _core
from pyruntime.common.standard_streams import open_closed_streams
from pyruntime.options.fields import Options
from pyruntime.options.resolve import parse_options
from pyruntime.shutdown import StopRequests
from pyruntime.supervisor.process import reaping_orphans
from pyruntime.supervisor.runtime import Runtime
from pyruntime.telemetry import logs

log = logging.getLogger("pyruntime")

# How long another Python thread may keep the loop waiting for the GIL.
_SWITCH_INTERVAL_S = 100e-6
# For killing the workers and ending, once the time to drain is over.
_EXIT_GRACE_S = 1


class _Command:
    """The `ServerHooks` of a server that has its process to itself."""

    def __init__(self, options: Options) -> None:
        self.stops = StopRequests()
        self._options = options
        self._is_signalled = False
        self._is_draining = False

    def on_hangup(self) -> None:
        """It never counts as a second signal, because a terminal that closes may send it twice."""
        if not self._is_signalled:
            self.on_signal()

    def on_signal(self) -> None:
        self._is_signalled = True
        self.stops.add()
        options = self._options
        _exit_after(0 if self._is_draining else options.exit_delay_s + options.exit_timeout_s)

    def on_loaded(self) -> None:
        gc.collect()
        gc.freeze()  # so that no later collection walks what start-up made
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    def on_serving(self, service: object, endpoints: object) -> None:
        pass

    def on_failure(self, error: Exception) -> None:
        log.critical("%s", error)
        self._begin_drain(self._options.exit_timeout_s)

    def on_stopping(self, seconds: float) -> None:
        log.info("stopping; a second signal stops at once")
        self._begin_drain(seconds)

    def _begin_drain(self, seconds: float) -> None:
        self._is_draining = True
        _exit_after(seconds)


def _exit_after(seconds: float) -> None:
    """Prints all threads' stacks and exits, from a native thread that nothing stuck can block."""
    _core.exit_after(math.ceil(seconds) + _EXIT_GRACE_S + 1)  # in case it cannot print
    faulthandler.dump_traceback_later(seconds + _EXIT_GRACE_S, file=2, exit=True)


async def serve(options: Options) -> int:
    """Runs the server until it is told to stop, and returns its exit status."""
    command = _Command(options)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, command.on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        loop.add_signal_handler(signal.SIGHUP, command.on_hangup)
    with reaping_orphans():
        try:
            runtime = Runtime(options.pool_bytes, options.exit_timeout_s)
        except OSError as error:
            log.critical("cannot start: %s", error.args[-1])
            return 1
        runtime.engine.trim_heap_too()
        # The fork server is now importing NumPy, and this overlaps with it.
        from pyruntime import server

        return 0 if await server.run(options, runtime, command.stops, command) else 1


def main(argv: Sequence[str] | None = None) -> int:
    open_closed_streams()
    options = parse_options(argv)
    _core.keep_one_heap()
    try:
        logs.configure(options.log)
    except OSError as error:
        log.critical("cannot open --log-file: %s", error)
        return 1
    return uvloop.run(serve(options))


if __name__ == "__main__":
    sys.exit(main())
