"""The protobuf messages of `protos/`, from the descriptor set that the build makes.

They live in a pool of their own, since tritonclient puts the same names in the default one.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import ServiceDescriptor

import pyruntime


def _read_descriptor_set() -> bytes:
    # An editable install keeps what the build made apart from the sources.
    for folder in pyruntime.__path__:
        if (path := Path(folder, "protocol.desc")).is_file():
            return path.read_bytes()
    raise ImportError("pyruntime has not been built: run `pip install .` or `make build`")


POOL: Any = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_read_descriptor_set()).file:
    POOL.Add(_file)


def message_class(name: str) -> Any:
    """The class of a message, such as "ModelMetadataResponse"."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


SERVICE: ServiceDescriptor = POOL.FindServiceByName("inference.GRPCInferenceService")

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any
if TYPE_CHECKING:
    ModelConfig: TypeAlias = Any
else:
    ModelConfig = message_class("ModelConfig")


def parameters_of(config: ModelConfig) -> dict[str, str]:
    return {key: value.string_value for key, value in config.parameters.items()}
