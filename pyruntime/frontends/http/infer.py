"""An inference call over HTTP. The core reads and writes the bodies; this picks the thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from pyruntime._core import Code, Engine, Error, Inference
from pyruntime.frontends.http.messages import JSON, Reply, Request, failure_reply, quoted

# Beyond these sizes the work would hold the loop up for longer than a hop to a thread takes.
_MAX_JSON_READ_ON_LOOP = 128 << 10
_MAX_TENSOR_BYTES_PRINTED_ON_LOOP = 32 << 10

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class InferCall:
    __slots__ = ("_decode", "_inference", "_job", "_respond")

    _respond: Callable[[Reply], None]

    def __init__(self, engine: Engine, request: Request, model: str, version: str) -> None:
        body, json_size = request.body, _json_size(request)
        request.body = bytearray()  # it can go as soon as it is decoded
        self._job: asyncio.Future[Any] | None = None
        self._inference: Inference | None = None
        self._decode: Callable[[], Inference] | None = None
        if (len(body) if json_size is None else json_size) <= _MAX_JSON_READ_ON_LOOP:
            self._inference = Inference.from_json(engine, model, version, body, json_size, False)
        else:
            self._decode = partial(
                Inference.from_json, engine, model, version, body, json_size, True
            )

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        if self._decode is not None:
            self._off_loop(self._decode, self._submit)
            self._decode = None
        elif self._inference is not None:
            self._submit(self._inference)

    def cancel(self) -> None:
        if self._job is not None:
            self._job.cancel()  # its thread may be reading the outputs, and will let them go
        elif self._inference is not None:
            self._inference.close()
        self._job = self._inference = None

    def _submit(self, inference: Inference) -> None:
        self._inference = inference
        try:
            inference.start(self._on_response, None)
        except Error as error:
            self._end(failure_reply(error))

    def _on_response(self) -> None:
        assert self._inference is not None
        if self._inference.printed_bytes() > _MAX_TENSOR_BYTES_PRINTED_ON_LOOP:
            self._off_loop(partial(_encode, self._inference, True), self._end)
        else:
            self._end(_encode(self._inference, False))

    def _end(self, reply: Reply) -> None:
        if self._inference is not None:
            self._inference.close()
            self._inference = None
        self._respond(reply)

    def _off_loop(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def on_done(job: asyncio.Future[Any]) -> None:
            if job.cancelled():
                return
            error = job.exception()
            if job is self._job:  # or else we were cancelled just after it ended
                self._job = None
                if error is None:
                    then(job.result())
                else:
                    self._end(failure_reply(error))

        self._job = asyncio.get_running_loop().run_in_executor(None, work)
        self._job.add_done_callback(on_done)


def _json_size(request: Request) -> int | None:
    text = request.headers.get(b"inference-header-content-length")
    if text is None:
        return None
    text, size = text.strip(), len(request.body)
    if not (text.isdigit() and len(text) < 20 and int(text) <= size):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"Inference-Header-Content-Length is {quoted(text)}; "
            f"expected the size of the JSON that starts the body's {size} bytes",
        )
    return int(text)


def _encode(inference: Inference, is_off_loop: bool) -> Reply:
    try:
        body, json_size = inference.json_reply(is_off_loop)
    except Exception as error:
        return failure_reply(error)
    return Reply(200, body, JSON if json_size is None else _BINARY % json_size)
