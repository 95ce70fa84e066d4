"""The `mlserver` backend: a user's subclass of `mlserver.MLModel`."""

from __future__ import annotations

from typing import ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.extras import require_extra


class MLServerBackend:
    writes_inputs: ClassVar[bool] = False  # the model is given lists

    def __init__(self, instance: Instance) -> None:
        require_extra("MLModel classes", "mlserver", "mlserver", note=", on Python 3.12 or earlier")
        self._instance = instance

    def complete_config(self, config: Config) -> Config:
        return config

    def load(self, config: Config) -> None:
        from pyruntime.backends.mlserver.runner import Runner  # imports the extra

        self._runner = Runner(config, self._instance)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return self._runner.execute(requests)

    def unload(self) -> None:
        self._runner.unload()
