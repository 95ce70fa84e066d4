"""Converts a batch of requests to one MLServer `InferenceRequest`, and its response back."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from mlserver import types
from mlserver.codecs.base import InputCodec, find_input_codec, register_input_codec
from numpy.typing import NDArray

from pyruntime._worker import TritonModelException, requested_outputs
from pyruntime.backends.base import InferenceRequest, InferenceResponse, Tensor
from pyruntime.backends.common.arrays import cast, join, split_rows
from pyruntime.backends.common.errors import bad_request
from pyruntime.common.datatypes import DATATYPES, DTYPES
from pyruntime.common.loose_elements import JSON_CONTENT_TYPE, SENT_AS, carried

_BYTES = list(DTYPES).index("BYTES") + 1  # in the schema, where 0 is no type


def batch_key(request: InferenceRequest, settings: Any) -> str | None:
    """Equal for requests that differ only in their rows. None if it must run alone."""
    inputs = request.inputs()
    rows = {tuple(tensor.shape()[:1]) for tensor in inputs}
    if len(rows) != 1 or () in rows:
        return None
    request_type = _content_type_of(request, settings)
    if any(_depends_on_values(one, request_type, settings) for one in inputs):
        return None
    # Each request of a pipeline has an id of its own.
    headers = {name: one for name, one in request.headers().items() if name != "x-request-id"}
    tensors = [(t.name(), t.triton_dtype(), t.shape()[1:], t.parameters()) for t in inputs]
    return repr((tensors, request.parameters(), requested_outputs(request), headers))


def _content_type_of(request: InferenceRequest, settings: Any) -> Any:
    return json.loads(request.parameters()).get("content_type") or settings.parameters.content_type


def _wants_text(tensor: Tensor, request_type: Any, settings: Any) -> bool:
    """Whether to pass `str`: MLServer's `pd` codec leaves bytes undecoded, and `np` splits them."""
    defaults = {one.name: one.parameters.content_type for one in settings.inputs if one.parameters}
    own = tensor.parameters().get("content_type") or defaults.get(tensor.name())
    return bool(own == "np" if own else request_type in ("np", "pd"))


def _may_be_numbers(tensor: Tensor, request_type: Any) -> bool:
    """BYTES that came under `np` with only numbers travel as JSON, which only `pd` decodes."""
    return request_type != "pd" and tensor.parameters().get("content_type") == JSON_CONTENT_TYPE


def _depends_on_values(tensor: Tensor, request_type: Any, settings: Any) -> bool:
    """Whether its elements could change the form in which a batch's other rows reach the model."""
    if tensor.triton_dtype() != _BYTES or SENT_AS in tensor.parameters():
        return False
    if _wants_text(tensor, request_type, settings):
        return _texts(tensor.as_numpy().ravel().tolist()) is None
    return _may_be_numbers(tensor, request_type)


def _texts(elements: list[bytes]) -> list[str] | None:
    try:
        return [one.decode() for one in elements]
    except UnicodeDecodeError:
        return None


def payload_of(requests: list[InferenceRequest], settings: Any) -> types.InferenceRequest:
    first = requests[0]
    request_type = _content_type_of(first, settings)
    inputs = [
        _input_of(tensors, request_type, settings)
        for tensors in zip(*(request.inputs() for request in requests), strict=True)
    ]
    parameters = json.loads(first.parameters()) | {"headers": first.headers()}
    return types.InferenceRequest(
        id=first.request_id() or str(uuid.uuid4()),
        parameters=types.Parameters(**parameters),
        inputs=inputs,
        outputs=[types.RequestOutput(name=name) for name in requested_outputs(first)] or None,
    )


def no_rows_response(request: InferenceRequest, settings: Any) -> InferenceResponse | None:
    """The outputs that the settings list, if they list any and the request has no rows."""
    shapes = {tuple(one.shape()[:1]) for one in request.inputs()}
    if shapes != {(0,)} or not settings.outputs:
        return None
    tensors = []
    for one in settings.outputs:
        shape = [0, *(max(size, 0) for size in one.shape[1:])]
        empty = np.empty(shape, DTYPES[types.Datatype(one.datatype).value])
        tensors.append(Tensor(one.name, empty, _plain(one.parameters)))
    return InferenceResponse(tensors)


def _input_of(tensors: Sequence[Tensor], request_type: Any, settings: Any) -> types.RequestInput:
    """`request_type` is the content type of the whole request."""
    name = tensors[0].name()
    parameters: dict[str, Any] = tensors[0].parameters()
    try:
        array = join([tensor.as_numpy() for tensor in tensors])
    except TritonModelException:
        raise bad_request(
            f"input {name!r} is BF16, which MLServer lacks; send it as FP32"
        ) from None
    data = array.ravel().tolist()
    sent_as = parameters.pop(SENT_AS, None)
    if array.dtype.hasobject and sent_as is not None:
        data = _from_json(name, data)
        parameters["content_type"] = sent_as or None
    elif array.dtype.hasobject and _wants_text(tensors[0], request_type, settings):
        data = _texts(data) or data
    elif array.dtype.hasobject and _may_be_numbers(tensors[0], request_type):
        values = _from_json(name, data)
        if values and all(type(one) in (int, float) for one in values):
            # As BYTES, the codec would cut their digits short.
            data, array = values, np.reshape(values, array.shape)
            parameters["content_type"] = "np"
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
        raise bad_request(f"input {name!r} must be JSON texts: {error}") from None


def responses_of(prediction: Any, requests: list[InferenceRequest]) -> list[InferenceResponse]:
    if not isinstance(prediction, types.InferenceResponse):
        raise TypeError(
            f"predict must return an InferenceResponse, not {type(prediction).__name__}"
        )
    counts = [one.inputs()[0].shape()[0] for one in requests] if len(requests) > 1 else None
    outputs: list[list[Tensor]] = [[] for _ in requests]
    for output in prediction.outputs:
        array = _array_of(output)
        parts = split_rows(output.name, array, counts) if counts else [array]
        for own, part in zip(outputs, parts, strict=True):
            own.append(Tensor(output.name, *carried(part, _plain(output.parameters))))
    return [InferenceResponse(own, parameters=_plain(prediction.parameters)) for own in outputs]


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
        if value is not None and not name.startswith("_")  # MLServer keeps a decoded payload there
    }


class _JsonList(InputCodec):  # type: ignore[misc]
    """For a transform that reads a Hugging Face model's results, without `mlserver_huggingface`."""

    ContentType = "hg_jsonlist"

    @classmethod
    def decode_input(cls, request_input: types.RequestInput) -> Any:
        return [json.loads(one) for one in request_input.data]

    @classmethod
    def encode_output(cls, name: str, payload: Any, **_: Any) -> types.ResponseOutput:
        return types.ResponseOutput(
            name=name,
            datatype=types.Datatype.BYTES,
            shape=[len(payload), 1],
            data=types.TensorData([json.dumps(one).encode() for one in payload]),
            parameters=types.Parameters(content_type=cls.ContentType),
        )


class _Json(_JsonList):
    ContentType = "hg_json"

    @classmethod
    def decode_input(cls, request_input: types.RequestInput) -> Any:
        return json.loads(request_input.data[0])

    @classmethod
    def encode_output(cls, name: str, payload: Any, **_: Any) -> types.ResponseOutput:
        return super().encode_output(name, [payload]).model_copy(update={"shape": [1]})


def register_json_codecs() -> None:
    for codec in (_JsonList, _Json):
        if find_input_codec(codec.ContentType) is None:
            register_input_codec(codec)
