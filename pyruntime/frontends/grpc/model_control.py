"""The methods of the model repository extension."""

from __future__ import annotations

from pyruntime.config.schema import Message
from pyruntime.service import Json, Service


async def index(service: Service, ask: Message) -> Json:
    return {"models": await service.repository_index(ask.ready)}


async def load(service: Service, ask: Message) -> Json:
    await service.load_model(ask.model_name, _parameters(ask))
    return {}


async def unload(service: Service, ask: Message) -> Json:
    await service.unload_model(ask.model_name, _parameters(ask))
    return {}


def _parameters(ask: Message) -> dict[str, object]:
    return {
        key: getattr(value, choice) if (choice := value.WhichOneof("parameter_choice")) else None
        for key, value in ask.parameters.items()
    }
