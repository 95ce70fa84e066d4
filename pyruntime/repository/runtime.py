"""What all models share: the native engine on the event loop, and the source of workers."""

from __future__ import annotations

import asyncio
import logging
import resource

from pyruntime import _core
from pyruntime.repository.process import Process, Template

log = logging.getLogger("pyruntime")


class Runtime:
    def __init__(self, pool_bytes: int, hands_off: bool) -> None:
        _allow_more_files()
        self.template = Template()
        self.processes: set[Process] = set()
        self.engine = _core.Engine(
            pool_bytes, hands_off, lambda message: log.warning("%s", message)
        )
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.engine.doorbell_fd, self.engine.on_doorbell)
        self._loop.add_reader(self.engine.timer_fd, self.engine.on_timer)

    def watch(self, pid: int) -> Process:
        process = Process(pid)
        self.processes.add(process)
        process.ending.add_done_callback(lambda _: self.processes.remove(process))
        return process

    async def close(self) -> None:
        """Kill whatever still runs."""
        self.template.close()
        for process in self.processes:
            process.kill()
        if self.processes:
            await asyncio.wait([process.ending for process in self.processes])
        self._loop.remove_reader(self.engine.doorbell_fd)
        self._loop.remove_reader(self.engine.timer_fd)


def _allow_more_files() -> None:
    """Each worker takes several descriptors, and the usual soft limit is only 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
