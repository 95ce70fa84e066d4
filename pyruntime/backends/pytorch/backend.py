"""The `pytorch` backend."""

from __future__ import annotations

from typing import ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.device_batching import DeviceBatchRunner
from pyruntime.backends.common.extras import require_extra
from pyruntime.backends.common.sequences import keeps_own_state, with_sequence_tensors
from pyruntime.backends.pytorch.settings import Settings


class PyTorchBackend:
    # PyTorch has no read-only tensors, and `x.relu_()` on an input is common.
    writes_inputs: ClassVar[bool] = True

    def __init__(self, instance: Instance) -> None:
        require_extra("PyTorch models", "torch", "torch")
        self._instance = instance

    def complete_config(self, config: Config) -> Config:
        return config

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        settings = Settings.of(config, self._instance)
        from pyruntime.backends.pytorch.runner import Runner  # imports the extra

        run = Runner(settings, config).run
        keeps_state = keeps_own_state(config)
        if settings.device is None:
            self._runner = BatchRunner(config, run, keeps_state)
        else:
            self._runner = DeviceBatchRunner(config, run, settings.device, keeps_state=keeps_state)
            self.takes_device_inputs = True

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return self._runner.execute(requests)

    def unload(self) -> None:
        """The model holds nothing that outlives the process."""
