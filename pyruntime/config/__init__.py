"""Typed model configurations, and `add_model`, which writes a model's folder from one.

Only the names in `__all__` are public. The submodules are how the server reads and checks
configurations, and the server never uses these names, so they are imported on first use.
"""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "ConfigError",
    "DeviceKind",
    "DynamicBatcher",
    "EnsembleConfig",
    "EnsembleStep",
    "InputTensorFormat",
    "InputTensorSpec",
    "InstanceGroup",
    "ModelConfig",
    "ModelWarmup",
    "ModelWarmupInput",
    "ModelWarmupInputDataType",
    "OutputTensorSpec",
    "QueuePolicy",
    "SequenceBatcher",
    "SequenceBatcherControl",
    "SequenceBatcherControlInput",
    "SequenceBatcherControlKind",
    "SequenceBatcherInitialState",
    "SequenceBatcherState",
    "SequenceBatcherStrategyDirect",
    "SequenceBatcherStrategyOldest",
    "TimeoutAction",
    "add_model",
]

if TYPE_CHECKING:
    from pyruntime.config.api.batchers import *
    from pyruntime.config.api.models import *
    from pyruntime.config.api.write_folder import add_model
    from pyruntime.config.errors import ConfigError
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for part in ("batchers", "models", "write_folder"):
                module = importlib.import_module(f"{__name__}.api.{part}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
