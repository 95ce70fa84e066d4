"""An inference call over HTTP. The core reads and writes the bodies; this picks the thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pyruntime._core import Engine, Error, Inference
from pyruntime.common.compression import MAX_DEFLATED_ON_LOOP
from pyruntime.frontends.http.compression import compressed, preferred_coding
from pyruntime.frontends.http.contexts import check_seldon_model, json_size_of, pass_headers
from pyruntime.frontends.http.messages import JSON, Reply, Request, failure_reply
from pyruntime.frontends.http.offload import Job
from pyruntime.graphs.codecs import MAX_JSON_READ_ON_LOOP, MAX_TENSOR_BYTES_PRINTED_ON_LOOP

_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"


class InferCall:
    __slots__ = ("_decode", "_gave_headers", "_inference", "_job", "_request", "_respond")

    _respond: Callable[[Reply], None]

    def __init__(self, engine: Engine, request: Request, model: str, version: str) -> None:
        body, json_size, regions = request.body, json_size_of(request), request.regions
        request.body = bytearray()  # it can go as soon as it is decoded
        if b"seldon-model" in request.headers:
            check_seldon_model(request, model)
        self._request = request
        self._gave_headers = False
        self._job: Job | None = None
        self._inference: Inference | None = None
        self._decode: Callable[[], Inference] | None = None
        if (len(body) if json_size is None else json_size) <= MAX_JSON_READ_ON_LOOP:
            self._inference = Inference.from_json(
                engine, model, version, body, json_size, regions, False
            )
        else:
            self._decode = partial(
                Inference.from_json, engine, model, version, body, json_size, regions, True
            )

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        if self._decode is not None:
            self._job = Job(self._decode, self._submit, self._fail)
            self._decode = None
        elif self._inference is not None:
            self._submit(self._inference)

    def cancel(self) -> None:
        if self._job is None:
            if self._inference is not None:
                self._inference.close()
        elif self._inference is None:
            self._job.cancel()
        else:
            self._job.cancel(self._inference.close)  # its thread may be reading the outputs
        self._job = self._inference = None

    def _submit(self, inference: Inference) -> None:
        self._job, self._inference = None, inference
        try:
            pass_headers(self._request, inference)
            inference.start(self._on_response, None, self._give_headers)
        except Error as error:
            self._fail(error)

    def _give_headers(self) -> list[tuple[bytes, bytes]]:
        self._gave_headers = True
        return self._request.all_headers()

    def _on_response(self) -> None:
        assert self._inference is not None
        if self._inference.printed_bytes() > MAX_TENSOR_BYTES_PRINTED_ON_LOOP:
            self._job = Job(partial(_encode, self._inference, True), self._end, self._fail)
        else:
            self._end(_encode(self._inference, False))

    def _end(self, reply: Reply) -> None:
        if self._inference is not None:
            if self._gave_headers:
                echoed = self._inference.reply_headers()
                reply.headers += b"".join([b"%b: %b\r\n" % header for header in echoed])
            self._inference.close()
        self._job = self._inference = None
        accepted = self._request.headers.get(b"accept-encoding")
        if accepted is None or reply.status != 200 or not (coding := preferred_coding(accepted)):
            self._respond(reply)
        elif len(reply.body) <= MAX_DEFLATED_ON_LOOP:
            self._respond(compressed(reply, coding))
        else:
            self._job = Job(partial(compressed, reply, coding), self._respond, self._fail)

    def _fail(self, error: BaseException) -> None:
        self._end(failure_reply(error))


def _encode(inference: Inference, is_off_loop: bool) -> Reply:
    try:
        body, json_size = inference.json_reply(is_off_loop)
    except Exception as error:
        return failure_reply(error)
    return Reply(200, body, JSON if json_size is None else _BINARY % json_size)
