"""The base class of the backends that wrap a framework, and the check that it is installed."""

import importlib.util
from collections.abc import Callable
from typing import ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.common.extras import from_extra


class BuiltinBackend:
    """Defaults for `base.Backend`. A subclass adds `load`, which must set `execute`."""

    writes_inputs: ClassVar[bool] = False
    # `load` sets it if several threads may be in `execute` at once, and gain by that.
    is_thread_safe = False
    execute: Callable[[list[InferenceRequest]], list[InferenceResponse]]

    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    def complete_config(self, config: Config) -> Config:
        return config

    def unload(self) -> None:
        """Most models hold nothing that outlives the backend."""


def require_extra(models: str, extra: str, *modules: str, note: str = "") -> None:
    """Raises LoadError if one of `modules` is not installed. It does not import them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise LoadError(f"{models} need {module}, {from_extra(extra)}{note}")
