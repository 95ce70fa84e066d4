"""Runs a Python model's `async def execute` on an event loop in a thread of its own."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from pyruntime._worker import InferenceRequest, TritonModelException, fail_request
from pyruntime.backends.common import failures

log = logging.getLogger("pyruntime")

Execution = Coroutine[Any, Any, Any]


class ModelLoop:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._background: set[Future[None]] = set()  # the loop holds its tasks only weakly
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="pyruntime-loop", daemon=True).start()

    def _run_loop(self) -> None:
        """If the loop stops, as after `sys.exit`, the worker exits, or its requests would hang."""
        try:
            self._loop.run_forever()
            log.error("the model stopped its event loop")
        except BaseException:
            log.exception("the model ended its event loop")
        finally:
            os._exit(1)

    def start(self, execution: Execution, requests: list[InferenceRequest]) -> None:
        """Runs a decoupled model's `execute` in the background."""
        future = asyncio.run_coroutine_threadsafe(self._stream(execution, requests), self._loop)
        self._background.add(future)
        future.add_done_callback(self._background.discard)

    def wait_for(self, execution: Execution) -> Any:
        # The task outlives this call by a moment. If it held the outputs, they would be copied.
        result: list[Any] = []
        asyncio.run_coroutine_threadsafe(_collect(execution, result), self._loop).result()
        return result.pop()

    async def _stream(self, execution: Execution, requests: list[InferenceRequest]) -> None:
        try:
            if await execution is not None:
                raise TritonModelException(
                    "a decoupled model's execute must return None, and use senders"
                )
        except (Exception, asyncio.CancelledError) as error:
            message = failures.describe(self._model_name, error)
            for request in requests:
                fail_request(request, message)


async def _collect(execution: Execution, result: list[Any]) -> None:
    result.append(await execution)
