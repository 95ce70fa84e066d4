"""The server's end of a worker's control socket, and what a worker may ask for over it.

That is logs, custom metrics and model control. `pyruntime.ipc.control` describes the messages.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyruntime import _core
from pyruntime.common.tasks import resolve, spawn
from pyruntime.ipc import control
from pyruntime.supervisor.model_metrics import FamilyHandle
from pyruntime.supervisor.runtime import Runtime, loading_caller

log = logging.getLogger("pyruntime")
model_log = logging.getLogger("pyruntime.model")


class WorkerRequests:
    """For one worker. Its request NAME goes to the method `on_NAME`."""

    def __init__(self, runtime: Runtime, start: control.Start, pid: int) -> None:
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
            record = model_log.makeRecord(model_log.name, level, path, line, "[%s] %s", args, None)
            model_log.handle(record)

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


class ControlSocket:
    def __init__(
        self, connected: socket.socket, requests: WorkerRequests, on_corrupt: Callable[[str], None]
    ) -> None:
        self._socket = connected
        self._answer = requests.answer
        self._on_corrupt = on_corrupt
        self._decoder = control.Decoder()
        self._unsent = bytearray()
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[control.Message]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._closed_reply: control.Message | None = None  # once closed, the reply to every call
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connected.fileno(), self._read)

    async def call(self, method: str, **arguments: Any) -> Any:
        number = next(self._ids)
        reply = self._waiting[number] = self._loop.create_future()
        self._send(control.Message(id=number, method=method, arguments=arguments))
        try:
            return control.result_of(self._closed_reply or await reply)
        finally:
            del self._waiting[number]

    def notify(self, method: str, **arguments: Any) -> None:
        self._send(control.Message(method=method, arguments=arguments))

    def close(self, why: str) -> None:
        """Reads what the worker sent before it ended, and fails the unanswered calls."""
        while self._read():
            pass
        self._closed_reply = control.Message(error=why)
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        for reply in self._waiting.values():
            resolve(reply, self._closed_reply)

    def _read(self) -> bool:
        """Whether there may be more to read at once."""
        try:
            data = self._socket.recv(control.READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(self._socket.fileno())
            return False
        try:
            for message in self._decoder.feed(data):
                self._on_message(message)
        except (ValueError, TypeError, LookupError) as error:
            self._on_corrupt(f"it wrote to its control socket what is not a message ({error!r})")
        return True

    def _on_message(self, message: control.Message) -> None:
        if "method" not in message:
            if reply := self._waiting.get(message["id"]):
                resolve(reply, message)
        elif "id" not in message:
            self._answer(message["method"], message["arguments"])
        else:
            # Not cancelled if the worker ends: a model that it asked for goes on loading.
            spawn(self._reply(message), self._answering)

    async def _reply(self, call: control.Message) -> None:
        if self._closed_reply:
            return
        reply = control.Message(id=call["id"])
        try:
            result = self._answer(call["method"], call["arguments"])
            reply["result"] = await result if asyncio.iscoroutine(result) else result
        except control.CallError as error:
            reply["error"] = str(error)
        except _core.Error as error:
            reply["error"] = error.args[1]
        except Exception as error:  # the model is waiting, and must hear something
            log.exception("a worker's call of %s failed", call["method"])
            reply["error"] = repr(error)
        self._send(reply)

    def _send(self, message: control.Message) -> None:
        if not self._closed_reply:
            self._unsent += control.encode(message)
            self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._write)
        else:
            self._loop.remove_writer(self._socket.fileno())
