"""Answers a worker's requests on its control socket: logs, custom metrics and model control."""

from __future__ import annotations

import asyncio
import itertools
import logging
from pathlib import Path
from typing import Any

from pyruntime.supervisor.model_metrics import FamilyHandle
from pyruntime.supervisor.runtime import Runtime, loading_caller
from pyruntime.worker.control import Start

model_log = logging.getLogger("pyruntime.model")


class WorkerRequests:
    """For one worker. Its request NAME goes to the method `on_NAME`."""

    def __init__(self, runtime: Runtime, start: Start, pid: int) -> None:
        self.is_loading = True
        self.has_unloaded = asyncio.Event()
        self._runtime = runtime
        self._start = start
        self._pid = pid
        self._families: dict[int, FamilyHandle] = {}
        self._family_ids = itertools.count()

    def answer(self, method: str, arguments: dict[str, Any]) -> Any:
        return getattr(self, f"on_{method}")(**arguments)

    def close(self) -> None:
        for family in list(self._families):
            self.on_drop_family(family)

    def on_log(self, level: int, text: str, path: str, line: int) -> None:
        if model_log.isEnabledFor(level):
            args = (self._start["instance_name"], text)
            model_log.handle(
                model_log.makeRecord(model_log.name, level, path, line, "[%s] %s", args, None)
            )

    def on_unloaded(self) -> None:
        self.has_unloaded.set()

    def on_add_family(self, name: str, description: str, kind: str) -> int:
        family = next(self._family_ids)
        self._families[family] = self._runtime.model_metrics.open_family(name, description, kind)
        return family

    def on_drop_family(self, family: int) -> None:
        self._runtime.model_metrics.release(self._families.pop(family))

    def on_add_metric(
        self, family: int, labels: dict[str, str], bounds: list[float]
    ) -> tuple[int, int, list[float]]:
        key = tuple(sorted(labels.items()))
        series, share = self._runtime.model_metrics.add_share(self._families[family], key, bounds)
        return series.head, share, series.bounds

    def on_read_metric(self, family: int, share: int) -> float:
        handle = self._families[family]
        return self._runtime.model_metrics.read(handle.family.series[handle.shares[share]])[0]

    async def on_load_model(self, name: str, config: str, files: dict[str, int]) -> None:
        """Each file is a descriptor of the worker's, so that no large message holds up the loop."""
        self._note_caller()
        contents = {
            key: await asyncio.to_thread(Path(f"/proc/{self._pid}/fd/{fd:d}").read_bytes)
            for key, fd in files.items()
        }
        await self._runtime.model_control.load_model(name, config, contents)

    async def on_unload_model(self, name: str, dependents: bool) -> None:
        self._note_caller()
        await self._runtime.model_control.unload_model(name, dependents)

    async def on_is_model_ready(self, name: str, version: str) -> bool:
        return await self._runtime.readiness.check_model(name, version)

    def _note_caller(self) -> None:
        loading_caller.set(self._start["model_name"] if self.is_loading else None)
