"""Runs a `TritonPythonModel`."""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any, ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends import python_utils
from pyruntime.backends.base import Config, Instance, LoadError


class PythonBackend:
    writes_inputs: ClassVar[bool] = True

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._model: Any = None
        python_utils.set_model_dir(instance.version_folder)
        sys.modules["triton_python_backend_utils"] = python_utils
        sys.path += [str(instance.version_folder), str(instance.model_folder)]

    def complete_config(self, config: Config) -> Config:
        if not config["input"] and not config["output"]:
            raise LoadError(
                f"{self._instance.model_folder}: a Python model needs a config.pbtxt that lists "
                "its inputs and outputs"
            )
        return config

    def load(self, config: Config) -> None:
        instance = self._instance
        self._model = _import_class(instance.version_folder / config["default_model_filename"])()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config),
                    "model_instance_kind": _kind_of(instance, config),
                    "model_instance_name": instance.name,
                    "model_instance_device_id": "0",
                    "model_repository": str(instance.model_folder),
                    "model_version": str(instance.version),
                    "model_name": instance.model_name,
                }
            )

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        responses: list[InferenceResponse] = self._model.execute(requests)
        return responses

    def unload(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()


def _kind_of(instance: Instance, config: Config) -> str:
    group_name = instance.name.rpartition("_")[0]
    kinds: dict[str, str] = {group["name"]: group["kind"] for group in config["instance_group"]}
    return kinds[group_name].removeprefix("KIND_")


def _import_class(path: Path) -> Any:
    """Import the file as a module of its version folder, so that relative imports work."""
    if not path.is_file():
        raise LoadError(f"{path}: no such file")
    package = path.parent.name
    module = importlib.import_module(f"{package}.{path.stem}")
    model_class = getattr(module, "TritonPythonModel", None)
    if not hasattr(model_class, "execute"):
        raise LoadError(f"{path}: it must define a class TritonPythonModel with a method execute")
    return model_class
