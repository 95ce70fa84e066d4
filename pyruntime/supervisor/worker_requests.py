"""What a worker may ask of the server."""

from __future__ import annotations

import asyncio
import itertools
import logging
from pathlib import Path
from typing import Any

from pyruntime.repository.name_locks import waiting_model
from pyruntime.repository.runtime import Runtime
from pyruntime.supervisor.model_metrics import Holding
from pyruntime.worker.control import Start

model_log = logging.getLogger("pyruntime.model")


class WorkerCalls:
    """The methods that start with `on_` are the calls, for one worker."""

    def __init__(self, runtime: Runtime, start: Start, pid: int) -> None:
        self.is_loading = True
        self.has_unloaded = asyncio.Event()
        self._runtime = runtime
        self._start = start
        self._pid = pid
        self._holdings: dict[int, Holding] = {}
        self._handles = itertools.count()

    def answer(self, method: str, arguments: dict[str, Any]) -> Any:
        return getattr(self, f"on_{method}")(**arguments)

    def close(self) -> None:
        for handle in list(self._holdings):
            self.on_drop_family(handle)

    def on_log(self, level: int, text: str, path: str, line: int) -> None:
        if model_log.isEnabledFor(level):
            words = (self._start["instance_name"], text)
            model_log.handle(
                model_log.makeRecord(model_log.name, level, path, line, "[%s] %s", words, None)
            )

    def on_unloaded(self) -> None:
        self.has_unloaded.set()

    def on_add_family(self, name: str, description: str, kind: str) -> int:
        handle = next(self._handles)
        self._holdings[handle] = self._runtime.model_metrics.hold(name, description, kind)
        return handle

    def on_drop_family(self, family: int) -> None:
        self._runtime.model_metrics.release(self._holdings.pop(family))

    def on_add_metric(
        self, family: int, labels: dict[str, str], bounds: list[float]
    ) -> tuple[int, int, list[float]]:
        key = tuple(sorted(labels.items()))
        series, share = self._runtime.model_metrics.join(self._holdings[family], key, bounds)
        return series.head, share, series.bounds

    def on_read_metric(self, family: int, share: int) -> float:
        holding = self._holdings[family]
        return self._runtime.model_metrics.read(holding.family.series[holding.shares[share]])[0]

    async def on_load_model(self, name: str, config: str, files: dict[str, int]) -> None:
        """Each file is a descriptor of the worker's, so that no large message holds up the loop."""
        self._note_waiting()
        contents = {
            key: await asyncio.to_thread(Path(f"/proc/{self._pid}/fd/{fd:d}").read_bytes)
            for key, fd in files.items()
        }
        await self._runtime.model_control.load_model(name, config, contents)

    async def on_unload_model(self, name: str, dependents: bool) -> None:
        self._note_waiting()
        await self._runtime.model_control.unload_model(name, dependents)

    async def on_is_model_ready(self, name: str, version: str) -> bool:
        return await self._runtime.readiness.check_model(name, version)

    def _note_waiting(self) -> None:
        waiting_model.set(self._start["model_name"] if self.is_loading else None)
