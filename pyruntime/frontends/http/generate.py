"""The generate extension, which takes a flat JSON object, and answers with one, or with a stream of
Server-Sent Events. C++ decodes and encodes the bodies, on a thread if they are large.
"""

import abc
from collections.abc import Callable
from functools import partial

from pyruntime._core import Code, Engine, Error, Inference
from pyruntime.common.tasks import ThreadTask
from pyruntime.frontends.http.messages import JSON, Reply, Request, failure_reply
from pyruntime.graphs.codecs import MAX_JSON_READ_ON_LOOP, MAX_TENSOR_BYTES_PRINTED_ON_LOOP

# The last line stops nginx from holding events back.
_EVENT_STREAM = (
    b"Content-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\n"
    b"X-Accel-Buffering: no\r\n"
)


class _Generation(abc.ABC):
    """Runs the call, and encodes its responses in order."""

    _is_paused = False
    _respond: Callable[[Reply], None]

    def __init__(self, engine: Engine, request: Request, model: str, version: str) -> None:
        self._engine = engine
        self._request = request
        self._model = model
        self._version = version
        self._inference: Inference | None = None  # from when it is decoded until it is closed
        self._task: ThreadTask | None = None  # while a thread decodes or encodes

    def cancel(self) -> None:
        inference, task = self._inference, self._task
        self._inference = self._task = None
        if task is None:
            if inference is not None:
                inference.close()
        elif inference is None:
            task.cancel()
        else:
            inference.cancel()
            task.cancel(inference.close)  # its thread may be reading the outputs

    def _adopt(self, inference: Inference) -> None:
        """Gives a decoded request its reservation, forwarded headers and trace. Raises Error."""
        self._inference, self._task = inference, None
        request = self._request
        inference.take_over(request.reservation)
        if request.forwarded:
            inference.forward_headers(request.forwarded)
        if parent := request.headers.get(b"traceparent"):
            inference.join_trace(parent, request.headers.get(b"tracestate", b""))

    @abc.abstractmethod
    def _deliver(self, replies: list[Reply], is_last: bool) -> None:
        """Takes a reply for each new response. With `is_last`, the call is closed."""

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        body = self._request.take_body()
        decode = partial(Inference.from_generate, self._engine, self._model, self._version, body)
        if len(body) > MAX_JSON_READ_ON_LOOP:
            self._task = ThreadTask(partial(decode, True), self._submit, self._fail)
            return
        try:
            inference = decode(False)
        except Error as error:
            self._fail(error)
        else:
            self._submit(inference)

    def _submit(self, inference: Inference) -> None:
        try:
            self._adopt(inference)
            inference.start_stream(self._deliver_ready, None, self._request.all_headers)
        except Error as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._task = None
        self.cancel()
        self._respond(failure_reply(error))

    def _deliver_ready(self) -> None:
        """Delivers the responses that have come, in groups that are worth one write."""
        while (inference := self._inference) and self._task is None and not self._is_paused:
            replies, size, is_last = [], 0, False
            while size < MAX_TENSOR_BYTES_PRINTED_ON_LOOP and inference.next_response():
                if inference.printed_bytes() > MAX_TENSOR_BYTES_PRINTED_ON_LOOP:
                    inference.pause()
                    encode = partial(_encode, inference, True)
                    self._task = ThreadTask(encode, self._on_encoded, self._fail)
                    break
                is_last = inference.is_final
                if not inference.is_empty:
                    replies.append(_encode(inference, False))
                    size += len(replies[-1].body)
            if is_last:
                self.cancel()
            elif not replies:
                return
            self._deliver(replies, is_last)

    def _on_encoded(self, reply: Reply) -> None:
        assert self._inference is not None
        self._task = None
        if is_last := self._inference.is_final:
            self.cancel()
        self._deliver([reply], is_last)
        self._continue()

    def _continue(self) -> None:
        self._deliver_ready()
        if self._inference is not None and self._task is None and not self._is_paused:
            self._inference.resume()


class GenerateHandler(_Generation):
    _reply: Reply | None = None

    def _deliver(self, replies: list[Reply], is_last: bool) -> None:
        if self._reply is not None:
            replies = [self._reply, *replies]
        failure = next((reply for reply in replies if reply.status != 200), None)
        if failure is not None:
            self.cancel()
            self._respond(failure)
        elif len(replies) != 1:
            self.cancel()
            self._respond(failure_reply(_wrong_count("more" if replies else "none")))
        elif is_last:
            self._respond(replies[0])
        else:
            self._reply = replies[0]


class GenerateStreamHandler(_Generation):
    """A request that is refused gets a plain error. Any later error is an event in the stream."""

    _is_admitted = False

    def _submit(self, inference: Inference) -> None:
        super()._submit(inference)
        self._engine.run_pass()  # it delivers a refusal, and never a worker's result
        self._is_admitted = True

    def pause(self) -> None:
        self._is_paused = True
        if self._inference is not None:
            self._inference.pause()

    def has_blocked_others(self) -> bool:
        return self._inference is not None and self._inference.has_blocked_others()

    def resume(self) -> None:
        self._is_paused = False
        self._continue()

    def _deliver(self, replies: list[Reply], is_last: bool) -> None:
        status = replies[0].status if replies else 200  # only the stream's first one is sent
        if status != 200 and is_last and not self._is_admitted:
            self._respond(replies[0])
        else:
            events = b"".join([b"data: %b\n\n" % bytes(reply.body) for reply in replies])
            self._respond(Reply(status, events, _EVENT_STREAM, None if is_last else self))


def _encode(inference: Inference, is_off_loop: bool) -> Reply:
    try:
        return Reply(200, inference.generate_reply(is_off_loop), JSON)
    except Exception as error:
        return failure_reply(error)


def _wrong_count(found: str) -> Error:
    return Error(
        Code.INVALID_ARGUMENT,
        f"generate expects model to produce exactly 1 response, but it produced {found}; "
        "use generate_stream",
    )
