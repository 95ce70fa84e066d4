"""`pyruntime.Server`, the public class of an embedded server (docs/how-to/embedding.md)."""

from __future__ import annotations

import asyncio
import difflib
import json
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pyruntime.config.read import to_dict
from pyruntime.embedded.calls import PendingCall, Response, Stream
from pyruntime.embedded.errors import InvalidArgumentError, UnavailableError, UnsupportedError
from pyruntime.embedded.inputs import (
    Inputs,
    RequestOptions,
    build_inference,
    checked_model,
    timeout_us,
)
from pyruntime.embedded.server_thread import ServerThread, close_at_exit
from pyruntime.options.fields import Options
from pyruntime.options.flag_parser import Flag, ParsedFlags, UsageError, read_as
from pyruntime.options.flags import FLAGS
from pyruntime.options.resolve import ENDPOINTS, resolve_options
from pyruntime.repository.sources.overrides import FILE_PREFIX
from pyruntime.service import Service

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_Option = _Path | float | Sequence[_Path | float] | None

_FLAGS = {name.replace("-", "_"): one for one in FLAGS for name in (one.name, one.alias) if name}
_FOLDERS = ("model-repository", "graph")  # read again later, when the program may have moved


class Server:
    """A server on a thread of this program. Any thread may call it.

    Each option is a flag of `pyruntime serve`, with `_` for `-`, and a list repeats the
    flag. An endpoint is off unless it is given a port, an address or its `allow_` option.
    """

    def __init__(
        self, model_repository: _Path | Sequence[_Path] | None = None, **options: _Option
    ) -> None:
        try:
            self._options = _read_options({"model_repository": model_repository, **options})
        except UsageError as error:
            raise InvalidArgumentError(str(error)) from None
        self._thread: ServerThread | None = None
        self._opening = threading.Lock()

    def start(self) -> Server:
        """Waits until the models have loaded, as `with` does. Raises StartError."""
        thread = self._open()
        try:
            thread.started.result()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Ends the streams, answers the other calls that have begun, and unloads the models."""
        if thread := self._thread:
            thread.close()
            try:
                thread.join()
            except KeyboardInterrupt:
                thread.close(at_once=True)
                thread.join()
                raise

    def __enter__(self) -> Server:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Server:
        thread = self._open()
        try:
            await asyncio.wrap_future(thread.started)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if (thread := self._thread) and thread.is_in_this_process:
            thread.close()
            await asyncio.wrap_future(thread.ended)
            thread.join()

    @property
    def addresses(self) -> dict[str, str]:
        """HOST:PORT for each endpoint that is on, such as "http" or "grpc"."""
        return dict(self._started().addresses)

    def infer(self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]) -> Response:
        """Calls a model or a graph that gives one response."""
        call = self._call(model, inputs, options, is_stream=False)
        try:
            response = call.next()
        finally:
            call.cancel()
        assert response is not None
        return response

    async def async_infer(
        self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]
    ) -> Response:
        """Cancelling the task cancels the request."""
        call = self._call(model, inputs, options, is_stream=False)
        try:
            response = await call.async_next()
        finally:
            call.cancel()
        assert response is not None
        return response

    def stream(self, model: str, inputs: Inputs, **options: Unpack[RequestOptions]) -> Stream:
        """Calls any model or graph, decoupled or not, and returns at once."""
        return Stream(self._call(model, inputs, options, is_stream=True), self)

    def load(
        self,
        model: str,
        *,
        config: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Loads or reloads. `config` replaces the configuration, and `files` the folder."""
        self._load(model, config, files).result()

    async def async_load(
        self,
        model: str,
        *,
        config: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        await asyncio.wrap_future(self._load(model, config, files))

    def unload(self, model: str, *, dependents: bool = False, wait: bool = False) -> None:
        """With `wait`, returns when its open calls have ended and its workers have gone."""
        self._unload(model, dependents, wait).result()

    async def async_unload(
        self, model: str, *, dependents: bool = False, wait: bool = False
    ) -> None:
        await asyncio.wrap_future(self._unload(model, dependents, wait))

    def is_ready(self, model: str | None = None, *, version: int | None = None) -> bool:
        """Of a model, or else of the server. False when it is not running."""
        try:
            if model is None:
                return self._submit(Service.is_ready).result()
            names = checked_model(model, version)
            return self._submit(lambda service: service.is_model_ready(*names)).result()
        except UnavailableError:
            return False

    def metadata(self, model: str | None = None, *, version: int | None = None) -> dict[str, Any]:
        """Of a model, or else of the server."""
        if model is None:
            return self._read(Service.server_metadata)
        return self._read(lambda service: service.model_metadata(*checked_model(model, version)))

    def config(self, model: str, *, version: int | None = None) -> dict[str, Any]:
        """As it was completed when the model loaded."""
        return self._read(
            lambda service: to_dict(service.model_config(*checked_model(model, version)))
        )

    def statistics(self, model: str | None = None, *, version: int | None = None) -> dict[str, Any]:
        """Of a model, or else of them all."""
        return self._read(lambda service: service.statistics(*checked_model(model or "", version)))

    def index(self) -> list[dict[str, str]]:
        """The repository's models, with each version's state."""
        return self._submit(lambda service: service.repository_index(only_ready=False)).result()

    def metrics(self) -> str:
        """In Prometheus's format."""
        return self._read(Service.metrics).decode()

    def _open(self) -> ServerThread:
        with self._opening:
            if self._thread is None:
                self._thread = ServerThread(self._options)
                weakref.finalize(self, self._thread.close).atexit = False
                close_at_exit()
            elif self._thread.is_closing:
                raise UnsupportedError("a server that has been closed cannot start; make another")
        self._thread.require_other_thread()
        return self._thread

    def _started(self) -> ServerThread:
        if self._thread is None:
            raise UnavailableError("the server has not been started; use `with`, or call start()")
        return self._thread

    def _call(
        self, model: str, inputs: Inputs, options: RequestOptions, is_stream: bool
    ) -> PendingCall:
        thread, limit = self._started(), timeout_us(options)
        inference = build_inference(thread.service.engine, model, inputs, options)
        return PendingCall(thread, inference, limit, is_stream)

    def _submit(self, action: Callable[[Service], Awaitable[_Result]]) -> Future[_Result]:
        return self._started().submit(action)

    def _read(self, read: Callable[[Service], _Result]) -> _Result:
        async def action(service: Service) -> _Result:
            return read(service)

        return self._submit(action).result()

    def _load(
        self, model: str, config: Mapping[str, Any] | None, files: Mapping[str, bytes] | None
    ) -> Future[None]:
        name, _ = checked_model(model)
        parameters: dict[str, object] = {FILE_PREFIX + k: v for k, v in (files or {}).items()}
        if config is not None:
            if not isinstance(config, Mapping):
                raise InvalidArgumentError(f"config is a {type(config).__name__}; expected a dict")
            parameters["config"] = json.dumps(dict(config))
        return self._submit(lambda service: service.load_model(name, parameters))

    def _unload(self, model: str, dependents: bool, wait: bool) -> Future[None]:
        name, _ = checked_model(model)

        async def unload(service: Service) -> None:
            await service.unload_model(name, {"unload_dependents": dependents})
            if wait:
                await service.repository.wait_unloaded(name)

        return self._submit(unload)


def _read_options(keywords: Mapping[str, object]) -> Options:
    """Reads `http_port=0` as `--http-port=0`. None leaves a flag out. Raises UsageError."""
    flags = ParsedFlags(FLAGS)
    for keyword, value in keywords.items():
        flag = _flag_for(keyword)
        for one in value if isinstance(value, list | tuple) else [value]:
            if one is not None:
                flags.all(flag.name).append(_flag_value(keyword, flag, one))
    for name in ENDPOINTS:
        has_address = bool(flags.all(f"{name}-port") + flags.all(f"{name}-address"))
        flags.set_default(f"allow-{name}", has_address)
    # A platform's variables describe the program, unless this server is to answer the platform.
    is_hosted = flags.last("allow-sagemaker") or flags.last("allow-vertex-ai")
    return resolve_options(flags, os.environ if is_hosted else {})


def _flag_for(keyword: str) -> Flag:
    if keyword not in _FLAGS:
        hint = "".join(f"try {one}, or " for one in difflib.get_close_matches(keyword, _FLAGS, 1))
        raise UsageError(f"there is no option {keyword!r}; {hint}see pyruntime serve --help")
    if keyword.startswith("log_"):
        raise UsageError(
            f"{keyword} is only for the command; configure logging.getLogger('pyruntime') instead"
        )
    return _FLAGS[keyword]


def _flag_value(keyword: str, flag: Flag, value: object) -> object:
    if flag.read is None:
        if not isinstance(value, bool):
            raise UsageError(f"{keyword}: found {value!r}; expected True or False")
        return value
    if not isinstance(value, str | int | float | os.PathLike):
        raise UsageError(
            f"{keyword}: found a {type(value).__name__}; expected a string, a number, a bool or "
            "a path, or a list of them"
        )
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if flag.name in _FOLDERS and text and "://" not in text:
        text = str(Path(text).absolute())
    return read_as(keyword, flag.read, text)
