"""Between a worker's requests and responses and MLServer's. A batch is joined by rows."""

from __future__ import annotations

import json
import uuid
from typing import Any

import numpy as np
from mlserver import types
from numpy.typing import NDArray

from pyruntime._worker import InferenceRequest, InferenceResponse, Tensor, requested_outputs
from pyruntime.backends.arrays import split_rows
from pyruntime.datatypes import DATATYPES, DTYPES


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


def payload_of(requests: list[InferenceRequest]) -> types.InferenceRequest:
    first = requests[0]
    inputs = []
    for tensors in zip(*(request.inputs() for request in requests), strict=True):
        arrays = [tensor.as_numpy() for tensor in tensors]
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        parameters = tensors[0].parameters()
        inputs.append(
            types.RequestInput(
                name=tensors[0].name(),
                shape=list(array.shape),
                datatype=DATATYPES[array.dtype],
                parameters=types.Parameters(**parameters) if parameters else None,
                data=types.TensorData.model_construct(array.ravel().tolist()),
            )
        )
    return types.InferenceRequest(
        id=first.request_id() or str(uuid.uuid4()),
        parameters=types.Parameters(
            **json.loads(first.parameters()) | {"headers": first.headers()}
        ),
        inputs=inputs,
        outputs=[types.RequestOutput(name=name) for name in requested_outputs(first)] or None,
    )


def responses_of(prediction: Any, requests: list[InferenceRequest]) -> list[InferenceResponse]:
    if not isinstance(prediction, types.InferenceResponse):
        raise TypeError(
            f"predict must return an InferenceResponse, not {type(prediction).__name__}"
        )
    outputs: list[list[Tensor]] = [[] for _ in requests]
    for output in prediction.outputs:
        parts = _split(output.name, _array_of(output), requests)
        for own, part in zip(outputs, parts, strict=True):
            own.append(Tensor(output.name, part, _plain(output.parameters)))
    return [InferenceResponse(own, parameters=_plain(prediction.parameters)) for own in outputs]


def _split(name: str, array: NDArray[Any], requests: list[InferenceRequest]) -> list[NDArray[Any]]:
    if len(requests) == 1:
        return [array]
    return split_rows(name, array, [request.inputs()[0].shape()[0] for request in requests])


def _array_of(output: types.ResponseOutput) -> NDArray[Any]:
    datatype = types.Datatype(output.datatype).value
    try:
        array = np.array(getattr(output.data, "root", output.data), DTYPES[datatype])
        return array.reshape(output.shape)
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
