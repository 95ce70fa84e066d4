"""Each server's requests and replies over HTTP: JSON, but bytes for images and large tensors."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from real.load import Failure, body_of, post
from real.pipelines.base import Array, Pipeline, Tensors

_Lists = dict[str, list[Any]]
_JSON, _BYTES = "application/json", "application/octet-stream"
_BOUNDARY = "7d1f3c9a52e84b60a1c5e9d2f4b8a637"


@dataclass(frozen=True)
class Protocol:
    encode: Callable[[Pipeline, Tensors], bytes]
    decode: Callable[[Any], _Lists]  # from a reply's JSON

    def check(self, reply: bytes, expected: Tensors) -> None:
        """Allows for the rounding that another batch or number of threads brings."""
        found = self.decode(json.loads(body_of(reply)))
        for name, tensor in expected.items():
            values, right = found.get(name, []), _list(tensor)
            if tensor.dtype == object or len(values) != len(right):
                is_right = values == right
            else:
                is_right = np.allclose(values, right, rtol=1e-3, atol=1e-5)
            if not is_right:
                raise Failure(f"wrong answer: {name} starts {values[:5]}, and not {right[:5]}")


def _list(tensor: Array) -> list[Any]:
    return [one.decode() if isinstance(one, bytes) else one for one in tensor.ravel().tolist()]


def _lists(request: Tensors) -> _Lists:
    return {name: _list(tensor) for name, tensor in request.items()}


def _bytes(request: Tensors) -> bytes:
    (tensor,) = request.values()
    return bytes(tensor.item()) if tensor.dtype == object else tensor.tobytes()


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _encode_v2(pipeline: Pipeline, request: Tensors) -> bytes:
    path = f"/v2/models/{pipeline.name}/infer"
    inputs = [
        {"name": one.name, "datatype": one.datatype, "shape": request[one.name].shape}
        for one in pipeline.inputs
    ]
    if not pipeline.is_binary:
        inputs = [one | {"data": _list(request[str(one["name"])])} for one in inputs]
        return post(path, _json({"inputs": inputs}), _JSON)
    data = _bytes(request)
    if inputs[0]["datatype"] == "BYTES":
        data = len(data).to_bytes(4, "little") + data
    head = _json({"inputs": [{**inputs[0], "parameters": {"binary_data_size": len(data)}}]})
    return post(path, head + data, _BYTES, f"Inference-Header-Content-Length: {len(head)}")


def _encode_plain(pipeline: Pipeline, request: Tensors) -> bytes:
    body = _bytes(request) if pipeline.is_binary else _json(_lists(request))
    return post(f"/{pipeline.name}", body, _BYTES)


def _encode_bentoml(pipeline: Pipeline, request: Tensors) -> bytes:
    if not pipeline.is_binary:
        return post(f"/{pipeline.name}", _json({"requests": [_lists(request)]}), _JSON)
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="requests"; filename="a"\r\n\r\n'
    body = head.encode() + _bytes(request) + f"\r\n--{_BOUNDARY}--\r\n".encode()
    return post(f"/{pipeline.name}", body, f"multipart/form-data; boundary={_BOUNDARY}")


V2 = Protocol(_encode_v2, lambda reply: {one["name"]: one["data"] for one in reply["outputs"]})
PLAIN = Protocol(_encode_plain, dict)
BENTOML = Protocol(_encode_bentoml, lambda reply: dict(reply[0]))
