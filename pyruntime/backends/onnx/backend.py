"""The `onnxruntime` backend."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.device_batching import DeviceBatchRunner
from pyruntime.backends.common.extras import require_extra
from pyruntime.backends.common.row_independence import batched_if_independent, leaves_batching_open
from pyruntime.backends.common.sequences import with_sequence_tensors
from pyruntime.backends.common.signature import check, completed
from pyruntime.backends.onnx.settings import Settings

if TYPE_CHECKING:
    from pyruntime.backends.onnx.session import Session


class OnnxBackend:
    writes_inputs: ClassVar[bool] = False

    def __init__(self, instance: Instance) -> None:
        require_extra("ONNX models", "onnx", "onnxruntime")
        # ONNX Runtime reads this as it is imported, and otherwise reports usage to its vendor.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._instance = instance
        self._session: Session | None = None

    def complete_config(self, config: Config) -> Config:
        if config["input"] and config["output"]:
            return config
        from pyruntime.backends.onnx.session import Runner  # imports the extra

        session = self._open(config)
        filled = completed(config, session.signature, self._instance.default_max_batch_size)
        if not leaves_batching_open(config):
            return filled
        return batched_if_independent(filled, lambda: Runner(session, filled).run)

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        session = self._open(config)
        check(config, session.signature)
        from pyruntime.backends.onnx.gpu_runner import GpuRunner  # these import the extra
        from pyruntime.backends.onnx.session import Runner

        device = self._instance.device
        if device is None or any(one["data_type"] == "TYPE_STRING" for one in config["input"]):
            self._runner = BatchRunner(config, Runner(session, config).run)
        else:
            self._runner = DeviceBatchRunner(config, GpuRunner(session, config, device).run, device)
            self.takes_device_inputs = True

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return self._runner.execute(requests)

    def unload(self) -> None:
        """The session holds nothing that outlives the process."""

    def _open(self, config: Config) -> Session:
        from pyruntime.backends.onnx.session import Session  # imports the extra

        settings = Settings.of(config, self._instance)
        if self._session is None or self._session.settings != settings:
            self._session = None  # so that the weights are never in memory twice
            self._session = Session(settings)
        return self._session
