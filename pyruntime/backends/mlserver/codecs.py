"""The JSON content types of Hugging Face models, for the transforms that read their results.

Under MLServer they come with the package `mlserver_huggingface`, which is not needed here.
"""

from __future__ import annotations

import json
from typing import Any

from mlserver.codecs.base import InputCodec, find_input_codec, register_input_codec
from mlserver.types import Datatype, Parameters, RequestInput, ResponseOutput, TensorData


class _JsonList(InputCodec):  # type: ignore[misc]
    ContentType = "hg_jsonlist"

    @classmethod
    def decode_input(cls, request_input: RequestInput) -> Any:
        return [json.loads(one) for one in request_input.data]

    @classmethod
    def encode_output(cls, name: str, payload: Any, **_: Any) -> ResponseOutput:
        return ResponseOutput(
            name=name,
            datatype=Datatype.BYTES,
            shape=[len(payload), 1],
            data=TensorData([json.dumps(one).encode() for one in payload]),
            parameters=Parameters(content_type=cls.ContentType),
        )


class _Json(_JsonList):
    ContentType = "hg_json"

    @classmethod
    def decode_input(cls, request_input: RequestInput) -> Any:
        return json.loads(request_input.data[0])

    @classmethod
    def encode_output(cls, name: str, payload: Any, **_: Any) -> ResponseOutput:
        return super().encode_output(name, [payload]).model_copy(update={"shape": [1]})


def register_missing() -> None:
    for codec in (_JsonList, _Json):
        if find_input_codec(codec.ContentType) is None:
            register_input_codec(codec)
