"""The `pytorch` backend's class, which serves TorchScript, exported programs and source files."""

from __future__ import annotations

from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.sequences import keeps_own_state, with_sequence_tensors
from pyruntime.backends.pytorch.settings import PyTorchSettings


class PyTorchBackend(BuiltinBackend):
    # PyTorch has no read-only tensors, and `x.relu_()` on an input is common.
    writes_inputs = True

    def __init__(self, instance: Instance) -> None:
        require_extra("PyTorch models", "torch", "torch")
        super().__init__(instance)

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        settings = PyTorchSettings(config, self._instance)
        from pyruntime.backends.pytorch.runner import PyTorchRunner  # imports the extra

        run = PyTorchRunner(settings, config).run
        device = settings.device
        self._runner = BatchRunner(config, run, keeps_state=keeps_own_state(config), device=device)
        self.takes_device_inputs = device is not None
