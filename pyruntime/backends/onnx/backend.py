"""The `onnxruntime` backend's class, which opens a session and completes the config from it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.row_independence import batched_if_independent
from pyruntime.backends.common.sequences import with_sequence_tensors
from pyruntime.backends.common.signature import check, completed
from pyruntime.backends.onnx.settings import OnnxSettings

if TYPE_CHECKING:
    from pyruntime.backends.onnx.session import Session


class OnnxBackend(BuiltinBackend):
    def __init__(self, instance: Instance) -> None:
        require_extra("ONNX models", "onnx", "onnxruntime")
        # ONNX Runtime reads this as it is imported, and otherwise reports usage to its vendor.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        super().__init__(instance)
        self._session: Session | None = None

    def complete_config(self, config: Config) -> Config:
        if config["input"] and config["output"]:
            return config
        from pyruntime.backends.onnx.runner import OnnxRunner  # imports the extra

        session = self._open(config)
        filled = completed(config, session.signature, self._instance.default_max_batch_size)
        return batched_if_independent(config, filled, lambda: OnnxRunner(session, filled).run)

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        session = self._open(config)
        check(config, session.signature)
        from pyruntime.backends.onnx.runner import OnnxRunner  # imports the extra

        # Strings cannot be bound, so a model that takes any is given all its inputs on the host.
        takes_strings = any(one["data_type"] == "TYPE_STRING" for one in config["input"])
        device = None if takes_strings else self._instance.device
        self._runner = BatchRunner(config, OnnxRunner(session, config, device).run, device=device)
        self.takes_device_inputs = device is not None

    def _open(self, config: Config) -> Session:
        from pyruntime.backends.onnx.session import Session  # imports the extra

        settings = OnnxSettings(config, self._instance)
        if self._session is None or vars(self._session.settings) != vars(settings):
            self._session = None  # so that the weights are never in memory twice
            self._session = Session(settings)
        return self._session
