"""Between a worker's requests and responses and MLServer's. A batch is joined by rows."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlserver import types
from numpy.typing import NDArray

from pyruntime._worker import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonModelException,
    requested_outputs,
)
from pyruntime.backends.arrays import cast, join, refusal, split_rows
from pyruntime.datatypes import DATATYPES, DTYPES
from pyruntime.loose_elements import SENT_AS, carried


def batch_key(request: InferenceRequest) -> str | None:
    """Equal for requests that differ only in their rows. None if it has no rows to speak of."""
    inputs = request.inputs()
    rows = {tuple(tensor.shape()[:1]) for tensor in inputs}
    if len(rows) != 1 or () in rows:
        return None
    # Each request of a pipeline has an id of its own.
    headers = {name: one for name, one in request.headers().items() if name != "x-request-id"}
    tensors = [(t.name(), t.triton_dtype(), t.shape()[1:], t.parameters()) for t in inputs]
    return repr((tensors, request.parameters(), requested_outputs(request), headers))


def payload_of(requests: list[InferenceRequest], settings: Any) -> types.InferenceRequest:
    first = requests[0]
    content_type = json.loads(first.parameters()).get("content_type")
    is_frame = (content_type or settings.parameters.content_type) == "pd"
    defaults = {one.name: one.parameters.content_type for one in settings.inputs if one.parameters}
    inputs = [
        _input_of(tensors, defaults.get(tensors[0].name()), is_frame)
        for tensors in zip(*(request.inputs() for request in requests), strict=True)
    ]
    return types.InferenceRequest(
        id=first.request_id() or str(uuid.uuid4()),
        parameters=types.Parameters(
            **json.loads(first.parameters()) | {"headers": first.headers()}
        ),
        inputs=inputs,
        outputs=[types.RequestOutput(name=name) for name in requested_outputs(first)] or None,
    )


def no_rows_response(request: InferenceRequest, settings: Any) -> InferenceResponse | None:
    """The outputs that the settings list, if they list any and the request has no rows."""
    shapes = {tuple(one.shape()[:1]) for one in request.inputs()}
    if shapes != {(0,)} or not settings.outputs:
        return None
    return InferenceResponse(
        [
            Tensor(
                one.name,
                np.empty(
                    [0, *(max(size, 0) for size in one.shape[1:])],
                    DTYPES[types.Datatype(one.datatype).value],
                ),
                _plain(one.parameters),
            )
            for one in settings.outputs
        ]
    )


def _input_of(tensors: Sequence[Tensor], default: str | None, is_frame: bool) -> types.RequestInput:
    """`default` is the content type that the settings give it."""
    name = tensors[0].name()
    parameters: dict[str, Any] = tensors[0].parameters()
    try:
        array = join([tensor.as_numpy() for tensor in tensors])
    except TritonModelException:
        raise refusal(f"input {name!r} is BF16, which MLServer lacks; send it as FP32") from None
    data = array.ravel().tolist()
    sent_as = parameters.pop(SENT_AS, None)
    if array.dtype.hasobject and sent_as is not None:
        data = _from_json(name, data)
        parameters["content_type"] = sent_as or None
    elif array.dtype.hasobject:
        content_type = parameters.get("content_type") or default
        # These codecs would leave a column undecoded, and cut texts up by the last dimension.
        is_packed = array.ndim and sum(map(len, data)) == array.size * array.shape[-1]
        if (is_frame and not content_type) or (content_type == "np" and not is_packed):
            with contextlib.suppress(UnicodeDecodeError):
                data = [one.decode() for one in data]
    return types.RequestInput(
        name=name,
        shape=list(array.shape),
        datatype=DATATYPES[array.dtype],
        parameters=types.Parameters(**parameters) if parameters else None,
        data=types.TensorData.model_construct(data),
    )


def _from_json(name: str, texts: list[bytes]) -> list[Any]:
    try:
        return [json.loads(one) for one in texts]
    except (ValueError, RecursionError) as error:
        raise refusal(f"input {name!r} must be JSON texts: {error}") from None


def responses_of(prediction: Any, requests: list[InferenceRequest]) -> list[InferenceResponse]:
    if not isinstance(prediction, types.InferenceResponse):
        raise TypeError(
            f"predict must return an InferenceResponse, not {type(prediction).__name__}"
        )
    outputs: list[list[Tensor]] = [[] for _ in requests]
    for output in prediction.outputs:
        parts = _split(output.name, _array_of(output), requests)
        for own, part in zip(outputs, parts, strict=True):
            own.append(Tensor(output.name, *carried(part, _plain(output.parameters))))
    return [InferenceResponse(own, parameters=_plain(prediction.parameters)) for own in outputs]


def _split(name: str, array: NDArray[Any], requests: list[InferenceRequest]) -> list[NDArray[Any]]:
    if len(requests) == 1:
        return [array]
    return split_rows(name, array, [request.inputs()[0].shape()[0] for request in requests])


def _array_of(output: types.ResponseOutput) -> NDArray[Any]:
    datatype = types.Datatype(output.datatype).value
    try:
        # As objects, so that no fraction is lost on the way to an integer.
        given = np.float64 if datatype.startswith("FP") else object
        array = np.array(getattr(output.data, "root", output.data), given)
        return cast(output.name, array, DTYPES[datatype]).reshape(output.shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(
            f"output {output.name!r} is not {datatype} of shape {output.shape}: {error}"
        ) from None


def _plain(parameters: types.Parameters | None) -> dict[str, Any]:
    """The protocol has only scalars, so any other value goes as its JSON text."""
    if parameters is None:
        return {}
    given = {"content_type": parameters.content_type} | (parameters.model_extra or {})
    return {
        name: value if isinstance(value, bool | int | float | str) else json.dumps(value)
        for name, value in given.items()
        if value is not None and not name.startswith("_")  # as is a decoded payload's
    }
