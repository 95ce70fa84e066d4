"""The `tensorrt` backend's class, which opens an engine and completes the config from it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.row_independence import asks_for_batching, batched_if_independent
from pyruntime.backends.common.sequences import with_sequence_tensors
from pyruntime.backends.tensorrt import config as tensorrt_config
from pyruntime.backends.tensorrt.settings import TensorRTSettings

if TYPE_CHECKING:
    from pyruntime.backends.tensorrt.engine import Engine


class TensorRTBackend(BuiltinBackend):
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
        super().__init__(instance)
        self._device = instance.device
        self._engine: Engine | None = None
        self._settings: dict[str, object] = {}  # that the engine was opened with

    def complete_config(self, config: Config) -> Config:
        from pyruntime.backends.tensorrt.runner import TensorRTRunner  # imports the extra

        engine = self._open(config)
        filled = tensorrt_config.completed(config, engine.info)
        if asks_for_batching(config):
            return filled
        profiles = tensorrt_config.profiles_of(self._instance.group(config), engine.info)
        widest = max(profiles, key=lambda profile: profile.max_rows)
        shapes = {name: sizes.opt_shape[1:] for name, sizes in widest.ranges.items()}
        no_graphs: Config = filled | {"optimization": {}}
        return batched_if_independent(
            config,
            filled,
            lambda: TensorRTRunner(engine, profiles, no_graphs, self._device).run,
            shapes,
        )

    def load(self, config: Config) -> None:
        from pyruntime.backends.tensorrt.runner import TensorRTRunner  # imports the extra

        engine = self._open(config)
        config = with_sequence_tensors(config)
        profiles = tensorrt_config.profiles_of(self._instance.group(config), engine.info)
        tensorrt_config.check(config, engine.info, profiles)
        runner = TensorRTRunner(engine, profiles, config, self._device)
        self._runner = BatchRunner(
            config, runner.run, device=self._device, input_buffers=runner.input_buffers
        )

    def _open(self, config: Config) -> Engine:
        from pyruntime.backends.tensorrt.plan_cache import open_engine  # imports the extra

        settings = TensorRTSettings(config, self._instance)
        if self._engine is None or vars(settings) != self._settings:
            self._engine = open_engine(settings, self._device, self._engine)
            self._settings = vars(settings)
        return self._engine
