"""V2 inference for a request that Python has routed or inflated. A session serves the usual one
itself, with the same C++ call.
"""

from collections.abc import Callable

from pyruntime._core import Engine, HttpInfer
from pyruntime.frontends.http.compression import Compressing
from pyruntime.frontends.http.messages import Reply, Request


class InferHandler:
    _respond: Callable[[Reply], None]

    def __init__(self, engine: Engine, request: Request, model: str, version: str) -> None:
        self._call = HttpInfer(engine, request, model, version)
        self._compressing: Compressing | None = None
        request.take_body()

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        self._call.start(self._on_reply)

    def cancel(self) -> None:
        (self._compressing or self._call).cancel()

    def _on_reply(
        self, status: int, body: bytes | memoryview, headers: bytes, coding: bytes
    ) -> None:
        reply = Reply(status, body, headers)
        if coding:
            self._compressing = Compressing(reply, coding)
            self._compressing.start(self._respond)
        else:
            self._respond(reply)
