"""The `tensorrt` backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.device_batching import DeviceBatchRunner
from pyruntime.backends.common.extras import require_extra
from pyruntime.backends.common.row_independence import batched_if_independent, leaves_batching_open
from pyruntime.backends.common.sequences import with_sequence_tensors
from pyruntime.backends.tensorrt import config as tensorrt_config
from pyruntime.backends.tensorrt.settings import Settings

if TYPE_CHECKING:
    from pyruntime.backends.tensorrt.engine import Engine


class TensorRTBackend:
    writes_inputs: ClassVar[bool] = False
    takes_device_inputs = True

    def __init__(self, instance: Instance) -> None:
        if instance.device is None:
            raise LoadError(
                "a TensorRT model runs only on a GPU, and this instance has none; "
                "it needs NVIDIA's driver, and an instance_group of KIND_GPU or KIND_AUTO"
            )
        require_extra(
            "TensorRT models", "tensorrt-cu13", "tensorrt", "cupy", note=" (-cu12 for CUDA 12)"
        )
        self._instance = instance
        self._device = instance.device
        self._engine: Engine | None = None
        self._settings: Settings | None = None

    def complete_config(self, config: Config) -> Config:
        from pyruntime.backends.tensorrt.runner import Runner  # imports the extra

        engine = self._open(config)
        filled = tensorrt_config.completed(config, engine.outline)
        if not leaves_batching_open(config):
            return filled
        profiles = tensorrt_config.profiles_of(self._instance.group(config), engine.outline)
        widest = max(profiles, key=lambda profile: profile.most_rows)
        shapes = {name: sizes.best[1:] for name, sizes in widest.ranges.items()}
        no_graphs: Config = filled | {"optimization": {}}
        return batched_if_independent(
            filled, lambda: Runner(engine, profiles, no_graphs, self._device).run, shapes
        )

    def load(self, config: Config) -> None:
        from pyruntime.backends.tensorrt.runner import Runner  # imports the extra

        engine = self._open(config)
        config = with_sequence_tensors(config)
        profiles = tensorrt_config.profiles_of(self._instance.group(config), engine.outline)
        tensorrt_config.check(config, engine.outline, profiles)
        runner = Runner(engine, profiles, config, self._device)
        self._runner = DeviceBatchRunner(config, runner.run, self._device, runner.input_buffers)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return self._runner.execute(requests)

    def unload(self) -> None:
        """The engine holds nothing that outlives the process."""

    def _open(self, config: Config) -> Engine:
        from pyruntime.backends.tensorrt.plans import open_engine  # imports the extra

        settings = Settings.of(config, self._instance)
        if self._engine is None or settings != self._settings:
            self._engine = open_engine(settings, self._device, self._engine)
            self._settings = settings
        return self._engine
