"""The `mlserver` backend's class, which serves a user's subclass of `mlserver.MLModel`."""

from __future__ import annotations

from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra


class MLServerBackend(BuiltinBackend):
    def __init__(self, instance: Instance) -> None:
        require_extra("MLModel classes", "mlserver", "mlserver", note=", on Python 3.12 or earlier")
        super().__init__(instance)

    def load(self, config: Config) -> None:
        from pyruntime.backends.mlserver.runner import MLModelRunner  # imports the extra

        runner = MLModelRunner(config, self._instance)
        self._runner, self._unload_model = runner, runner.unload

    def unload(self) -> None:
        self._unload_model()
