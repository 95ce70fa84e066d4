"""Calls to other models from a process that a model has started. Its worker makes them for it.

The worker sends None once the call has begun, then each response, and then None again. The child
may send one word: to cancel the call, or to let it go on unread. If it dies, the call is cancelled.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading

from pyruntime import _worker
from pyruntime._worker import InferenceRequest, InferenceResponse, TritonModelException
from pyruntime.worker import relay

_CANCEL, _LEAVE = "cancel", "leave"


class Responses:
    """As `ResponseIterator`."""

    _link: relay.Link | None = None  # until the last response

    def __init__(self, request: InferenceRequest, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._link = relay.open_link(_call, request, is_stream)
        self._link.receive()

    def __iter__(self) -> Responses:
        return self

    def __next__(self) -> InferenceResponse:
        response: InferenceResponse | None = self._link.receive() if self._link else None
        if response is None:
            self._close()
            raise StopIteration
        return response

    def cancel(self) -> None:
        self._say(_CANCEL)

    def result(self) -> InferenceResponse | Responses:
        if self._is_stream:
            return self
        try:
            return next(self)
        finally:
            self._close()

    def _say(self, word: str) -> None:
        if link := self._link:
            with contextlib.suppress(OSError):
                link.send(word)

    def _close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def __del__(self) -> None:
        self._say(_LEAVE)
        self._close()


def call(request: InferenceRequest, is_stream: bool) -> InferenceResponse | Responses:
    return Responses(request, is_stream).result()


def call_async(request: InferenceRequest, is_stream: bool) -> asyncio.Future[object]:
    loop = asyncio.get_running_loop()
    responses = Responses(request, is_stream)
    future: asyncio.Future[object] = loop.run_in_executor(None, responses.result)
    future.add_done_callback(lambda done: responses.cancel() if done.cancelled() else None)
    return future


def _call(link: relay.Link, request: InferenceRequest, is_stream: bool) -> None:
    responses = _worker.begin_call(request, is_stream)
    sending = threading.Thread(target=_send_all, args=(link, responses), daemon=True)
    sending.start()
    try:
        word = link.receive()
    except TritonModelException:
        word = _CANCEL
    if word == _CANCEL:
        responses.cancel()
    sending.join()


def _send_all(link: relay.Link, responses: _worker.ResponseIterator) -> None:
    with contextlib.suppress(OSError):
        link.send(None)
        try:
            for response in responses:
                link.send(response)
            link.send(None)
        except Exception as error:
            link.send(error)
