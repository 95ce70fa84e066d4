"""Finds the handler for a request's method and URL."""

import asyncio
import functools
import re
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any
from urllib.parse import unquote

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import (
    Pending,
    Reply,
    Request,
    error_reply,
    failure_reply,
    quoted,
)
from pyruntime.options.access import Api

# Takes the request, and then the groups of its route's pattern, percent-decoded. It may be `async`.
Handler = Callable[..., Reply | Pending | Coroutine[Any, Any, Reply]]

# The API whose key a client needs. A route that passes requests on works it out from their heads.
Access = Api | Callable[[Request], Api | Reply]

# The first two are the method and a pattern for the path.
Route = tuple[bytes, bytes, Access, Handler]

# A proxy may put the scheme and host before the path.
_URL = rb"(?:https?://[^/?#]*)?%b(?:\?.*)?"

_running: set[asyncio.Task[Reply]] = set()  # the loop refers to a task only weakly


class Routes:
    def __init__(self, *routes: Route) -> None:
        """The first match wins."""
        self._routes = [
            (method, re.compile(_URL % path), api, handler) for method, path, api, handler in routes
        ]
        self._resolve = functools.lru_cache(maxsize=256)(self._search)

    def handle(self, request: Request) -> Reply | Pending:
        found = self._resolve(request.method, request.url)
        if type(found) is Reply:
            return found
        _, handler, arguments = found
        try:
            outcome: Any = handler(request, *arguments)
        except Exception as error:
            return failure_reply(error)
        result: Reply | Pending = outcome
        return _AsyncHandler(outcome) if type(outcome) is CoroutineType else result

    def api_of(self, request: Request) -> Api | Reply:
        """A reply if the head alone shows that no route will take the request."""
        found = self._resolve(request.method, request.url)
        if isinstance(found, Reply):
            return found
        access = found[0]
        return access if isinstance(access, Api) else access(request)

    def has(self, request: Request) -> bool:
        return not isinstance(self._resolve(request.method, request.url), Reply)

    def _search(self, method: bytes, url: bytes) -> tuple[Access, Handler, list[str]] | Reply:
        allowed = set()
        for own_method, pattern, api, handler in self._routes:
            if match := pattern.fullmatch(url):
                if method == own_method:
                    return api, handler, [unquote(group) for group in match.groups(b"")]
                allowed.add(own_method)
        if allowed:
            listed = b", ".join(sorted(allowed))
            problem = f"Method Not Allowed: {quoted(url)} takes {listed.decode()}"
            return error_reply(405, problem, b"Allow: %b\r\n" % listed)
        return error_reply(404, f"Not Found: there is no route {quoted(url)}")


class _AsyncHandler:
    """Runs an `async` handler, to its end even if the client leaves, so no change is half made."""

    def __init__(self, handler: Coroutine[Any, Any, Reply]) -> None:
        self._handler = handler
        self._respond: Callable[[Reply], None] | None = None

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        task = asyncio.create_task(self._handler)
        _running.add(task)
        task.add_done_callback(self._on_done)

    def cancel(self) -> None:
        self._respond = None

    def _on_done(self, task: asyncio.Task[Reply]) -> None:
        _running.discard(task)
        if task.cancelled():
            reply = failure_reply(Error(Code.UNAVAILABLE, "the server is shutting down"))
        elif (error := task.exception()) is not None:
            reply = failure_reply(error)
        else:
            reply = task.result()
        if self._respond is not None:
            self._respond(reply)
