"""An inference call in progress, and the `Response` and `Stream` that its caller gets.

The caller's thread and the server's share a call with no lock, because the garbage collector may
cancel it on any thread, at any moment. They change it only in ways that the GIL makes atomic.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime import _core
from pyruntime._worker import Tensor, bf16_tensor, deserialize_strings
from pyruntime.common.datatypes import DTYPES
from pyruntime.embedded.errors import Error, UnsupportedError, public_error
from pyruntime.embedded.server_thread import ServerThread

_MAX_UNREAD = 8  # then the model's sender blocks, after a few more


class PendingCall:
    def __init__(
        self,
        thread: ServerThread,
        inference: _core.Inference,
        timeout_us: int | None,
        is_stream: bool,
    ) -> None:
        self.is_stream = is_stream
        self._thread = thread
        self._inference = inference
        self._unread: deque[_core.Packet | Error] = deque()
        self._wakers: set[Callable[[], object]] = set()
        self._has_ended = False
        self._is_cancelled = False
        self._is_paused = False
        thread.begin(self, partial(self._start, timeout_us))

    # On the caller's thread.

    def next(self) -> Response | None:
        """None after the last."""
        self._thread.require_other_thread()
        while not self._is_over():
            if (response := self._take()) is not None:
                return response
            woken = threading.Lock()
            woken.acquire()
            self._wakers.add(woken.release)
            try:
                if not self._is_readable():
                    woken.acquire()
            finally:
                self._wakers.discard(woken.release)
        return None

    async def async_next(self) -> Response | None:
        self._thread.require_other_thread()
        while not self._is_over():
            if (response := self._take()) is not None:
                return response
            woken = asyncio.Event()
            wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
            self._wakers.add(wake)
            try:
                if not self._is_readable():
                    await woken.wait()
            finally:
                self._wakers.discard(wake)
        return None

    def cancel(self) -> None:
        if not self._is_over() and self._thread.is_in_this_process:
            self._is_cancelled = True
            self._wake()
            self._thread.post(self._drop)

    def _is_over(self) -> bool:
        return self._is_cancelled or (self._has_ended and not self._unread)

    def _is_readable(self) -> bool:
        return self._is_cancelled or self._has_ended or bool(self._unread)

    def _take(self) -> Response | None:
        try:
            reply = self._unread.popleft()
        except IndexError:
            return None
        if self._is_paused and len(self._unread) <= _MAX_UNREAD // 2:
            self._thread.post(self._resume_if_read)
        if isinstance(reply, Error):
            raise reply
        response = Response(reply)
        if reply.nbytes >= _core.SMALLEST_POOLED_TENSOR:
            engine = reply.engine
            del reply
            self._thread.post(engine.run_pass)  # which gives the blocks back to their worker
        return response

    def _wake(self) -> None:
        for _ in range(len(self._wakers)):
            with contextlib.suppress(KeyError, RuntimeError):  # it has left, or its loop is closed
                self._wakers.pop()()

    # On the server's thread.

    def abort(self, error: Error) -> None:
        if not self._has_ended:
            self._unread.append(error)
            self._end()

    def _start(self, timeout_us: int | None) -> None:
        try:
            if self.is_stream:
                self._inference.start_stream(self._on_responses, timeout_us, list)
            else:
                self._inference.start(self._on_response, timeout_us, list)
        except _core.Error as error:
            if error.args[0] is _core.Code.UNSUPPORTED:
                self.abort(UnsupportedError("the model is decoupled; call it with stream()"))
            else:
                self.abort(public_error(error))

    def _on_response(self) -> None:
        self._receive()
        self._end()

    def _on_responses(self) -> None:
        while self._inference.next_response():
            is_final = self._inference.is_final
            if not self._inference.is_empty:
                self._receive()
            if is_final:
                return self._end()
        if len(self._unread) >= _MAX_UNREAD:
            self._is_paused = True
            self._inference.pause()
            self._resume_if_read()  # the reader may have caught up, and seen no pause
        return self._wake()

    def _receive(self) -> None:
        try:
            self._unread.append(self._inference.take_reply())
        except _core.Error as error:
            self._unread.append(public_error(error))

    def _resume_if_read(self) -> None:
        if self._is_paused and len(self._unread) <= _MAX_UNREAD // 2:
            self._is_paused = False
            self._inference.resume()

    def _drop(self) -> None:
        self._unread.clear()
        self._end()

    def _end(self) -> None:
        self._has_ended, self._is_paused = True, False
        self._inference.close()
        self._thread.end(self)
        self._wake()


class Stream:
    """A call's responses, for `for` or `async for`. Dropping it cancels the call.

    A response that is an error is raised. The model may send more, so iteration may go on.
    """

    def __init__(self, call: PendingCall, server: object) -> None:
        self._call = call
        self._server = server  # which would close if it were dropped
        weakref.finalize(self, call.cancel).atexit = False

    def cancel(self) -> None:
        """From any thread. Iteration ends, and the model's `is_cancelled` turns true."""
        self._call.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Response:
        if (response := self._call.next()) is None:
            raise StopIteration
        return response

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Response:
        if (response := await self._call.async_next()) is None:
            raise StopAsyncIteration
        return response


class Response(Mapping[str, NDArray[Any]]):
    """The outputs by name. BYTES is an object array of `bytes`, and BF16 its bits as uint16."""

    def __init__(self, reply: _core.Packet) -> None:
        self.model: str = reply.model
        self.version: int = reply.version
        self.request_id: str = reply.context.id
        self.parameters: dict[str, bool | int | float | str] = reply.parameters
        self._outputs = [(t.name, t.datatype, _copied(t), t.parameters) for t in reply.tensors]
        self._arrays: dict[str, NDArray[Any]] = {}
        for name, _, array, _ in self._outputs:
            self._arrays.setdefault(name, array)

    @property
    def tensors(self) -> list[Tensor]:
        """Every output in order, even if a name repeats, with its datatype and parameters."""
        return [
            (bf16_tensor if datatype == "BF16" else Tensor)(name, array, parameters)
            for name, datatype, array, parameters in self._outputs
        ]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Response({self.model!r}, {self._arrays!r})"


def _copied(tensor: _core.Tensor) -> NDArray[Any]:
    """A view would hold pool memory for as long as the caller liked, and a fork would share it."""
    if tensor.datatype == "BYTES":
        return deserialize_strings(bytes(tensor.data)).reshape(tensor.shape)
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype]).reshape(tensor.shape).copy()
