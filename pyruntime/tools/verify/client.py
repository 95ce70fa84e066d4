"""Asks a server for a transcript, and repeats its calls, over HTTP with binary tensors."""

import http.client
import time
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec
import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import serialize_strings
from pyruntime.common.datatypes import DATATYPES
from pyruntime.common.transcript import Parameters, RecordedCall, RecordedTensor

Headers = Sequence[tuple[bytes, bytes]]

_JSON_SIZE = "Inference-Header-Content-Length"
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_NOT_ADMITTED = (401, 403, 413, 503)  # these say nothing about the model's answer


class VerifyError(Exception):
    """The input could not be read, or the server could not be called."""


class Body(NamedTuple):
    data: bytes
    json_size: int | None = None  # if tensors follow the JSON


class ModelResult(NamedTuple):
    outputs: list[RecordedTensor]
    error: str | None
    seconds: float


class _ErrorBody(msgspec.Struct):
    error: str


def read_input(path: Path) -> Body:
    try:
        if path.suffix.lower() != ".npz":
            return Body(path.read_bytes())
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return _request([_to_tensor(name, np.asarray(arrays[name])) for name in arrays])
    except OSError as error:
        raise VerifyError(f"{path}: {error.strerror or error}") from None
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise VerifyError(f"{path}: {error}; expected what numpy.savez writes") from None


class Client:
    def __init__(self, url: str, headers: Headers, timeout_s: float) -> None:
        self._url = url
        self._headers = headers
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            connect = _CONNECTIONS[parts.scheme]
            self._connection = connect(parts.hostname or "", parts.port, timeout=timeout_s)
        except (ValueError, KeyError, http.client.InvalidURL):
            raise VerifyError(f"--url is {url!r}; expected the like of http://HOST:8000") from None
        self._prefix = parts.path.rstrip("/")

    def close(self) -> None:
        self._connection.close()

    def transcribe(self, graph: str, version: str, body: Body) -> RecordedCall:
        status, reply = self._post(f"/v2/trace{_infer_path(graph, version)}", body, ())
        if status != 200:
            raise VerifyError(f"{self._url} answered {status}: {_message(reply)}")
        try:
            return msgspec.msgpack.decode(reply.data, type=RecordedCall)
        except msgspec.DecodeError as error:
            problem = f"{self._url} is not a server of this version of pyruntime: {error}"
            raise VerifyError(problem) from None

    def repeat(self, call: RecordedCall) -> ModelResult:
        """Sends the model what it was sent in the graph."""
        body = _request(call.inputs, call.requested, call.request_id, call.parameters)
        path = f"/v2{_infer_path(call.model, str(call.version))}"
        started = time.perf_counter()
        status, reply = self._post(path, body, call.headers)
        seconds = time.perf_counter() - started
        if status in _NOT_ADMITTED and call.error is None:
            raise VerifyError(f"calling {call.model!r} gave {status}: {_message(reply)}")
        if status != 200:
            return ModelResult([], _message(reply), seconds)
        return ModelResult(_outputs(reply), None, seconds)

    def _post(self, path: str, body: Body, more: Headers) -> tuple[int, Body]:
        connection = self._connection
        own = {name for name, _ in self._headers} | {b"host", b"content-length", b"accept-encoding"}
        own.add(_JSON_SIZE.lower().encode())
        try:
            connection.putrequest("POST", self._prefix + path)
            for name, value in (*self._headers, *(one for one in more if one[0] not in own)):
                connection.putheader(name, value)
            if body.json_size is not None:
                connection.putheader(_JSON_SIZE, str(body.json_size))
            connection.putheader("Content-Length", str(len(body.data)))
            connection.endheaders(body.data)
            reply = connection.getresponse()
            size = reply.getheader(_JSON_SIZE)
            return reply.status, Body(reply.read(), None if size is None else int(size))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise VerifyError(f"no answer from {self._url} to {path}: {error}") from None


def _infer_path(model: str, version: str) -> str:
    chosen = f"/versions/{quote(version, safe='')}" if version else ""
    return f"/models/{quote(model, safe='')}{chosen}/infer"


def _request(
    inputs: Sequence[RecordedTensor],
    outputs: Sequence[str] = (),
    request_id: str = "",
    parameters: Parameters | None = None,
) -> Body:
    fields = {
        "id": request_id,
        "parameters": {**(parameters or {}), "binary_data_output": True},
        "inputs": [
            {
                "name": one.name,
                "datatype": one.datatype,
                "shape": one.shape,
                "parameters": {**one.parameters, "binary_data_size": len(one.data)},
            }
            for one in inputs
        ],
        "outputs": [{"name": name, "parameters": {"binary_data": True}} for name in outputs],
    }
    head = msgspec.json.encode(fields)
    return Body(b"".join([head, *(one.data for one in inputs)]), len(head))


def _outputs(reply: Body) -> list[RecordedTensor]:
    response = msgspec.json.decode(reply.data[: reply.json_size])
    rest = memoryview(reply.data)[reply.json_size :]
    tensors = []
    for fields in response.get("outputs", ()):
        size = fields["parameters"].pop("binary_data_size")
        tensors.append(RecordedTensor(**fields, data=rest[:size]))
        rest = rest[size:]
    return tensors


def _message(reply: Body) -> str:
    try:
        return msgspec.json.decode(reply.data, type=_ErrorBody).error
    except msgspec.DecodeError:
        return repr(reply.data[:200])


def _to_tensor(name: str, array: NDArray[Any]) -> RecordedTensor:
    """Raises ValueError for a dtype that the protocol lacks."""
    if array.dtype.kind in "SUO":
        datatype, data = "BYTES", serialize_strings(array)
    elif array.dtype in DATATYPES:
        datatype, data = DATATYPES[array.dtype], array.tobytes()
    else:
        raise ValueError(f"{name!r} has the dtype {array.dtype}, which no model takes")
    return RecordedTensor(name, datatype, list(array.shape), memoryview(data))
