"""BentoML, as one service with an API for each pipeline, and no access log or metrics."""

from pathlib import Path
from typing import Any

import bentoml

from real.pipelines import PIPELINES
from real.pipelines.base import Pipeline, Tensors
from real.servers.deployment import Deployment, from_body, from_lists

_DEPLOYMENT = Deployment.current()
_Lists = dict[str, Any]


def _api(pipeline: Pipeline) -> Any:
    """It takes and gives lists of requests, as a batchable API must."""

    def answer(service: Any, requests: list[Tensors]) -> list[_Lists]:
        answers = service.runners[pipeline.name].run_batch(requests)
        return [{name: rows[0].tolist() for name, rows in one.items()} for one in answers]

    def from_files(self: Any, requests: list[Path]) -> list[_Lists]:
        return answer(self, [from_body(pipeline, one.read_bytes()) for one in requests])

    def from_json(self: Any, requests: list[_Lists]) -> list[_Lists]:
        return answer(self, [from_lists(pipeline, one) for one in requests])

    method = from_files if pipeline.is_binary else from_json
    method.__name__ = pipeline.name
    batching = {"batchable": True, "max_batch_size": pipeline.batch} if _DEPLOYMENT.batches else {}
    return bentoml.api(method, **batching)


def _load(self: Any) -> None:
    self.runners = {name: _DEPLOYMENT.load(name) for name in _DEPLOYMENT.files}


_METHODS = {name: _api(PIPELINES[name]) for name in _DEPLOYMENT.files}
Service = bentoml.service(
    type("Service", (), {"__module__": __name__, "__init__": _load, **_METHODS}),
    workers=_DEPLOYMENT.workers,
    logging={"access": {"enabled": False}},
    metrics={"enabled": False},
)
