"""The `tensorflow` backend's class, which opens a SavedModel and completes the config from it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.batching import BatchRunner
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.parameters import string_parameters
from pyruntime.backends.common.row_independence import batched_if_independent
from pyruntime.backends.common.sequences import keeps_own_state, with_sequence_tensors
from pyruntime.backends.common.signature import check, completed

if TYPE_CHECKING:
    from pyruntime.backends.tensorflow.saved_model import SavedModel


class TensorFlowBackend(BuiltinBackend):
    def __init__(self, instance: Instance) -> None:
        require_extra("TensorFlow models", "tensorflow", "tensorflow")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # read as it is imported
        super().__init__(instance)
        self._model: SavedModel | None = None

    def complete_config(self, config: Config) -> Config:
        model = self._open(config)
        if not config["input"] and model.inputs_of_any_rank:
            raise LoadError(
                f"the signature gives no shape for the inputs {model.inputs_of_any_rank}; "
                "list the inputs in config.pbtxt"
            )
        # TF Serving takes any number of rows, and does not batch unless it is told to.
        is_unlimited = string_parameters(config).get("answers_as") == "kserve"
        size = 0 if is_unlimited else self._instance.default_max_batch_size
        filled = completed(config, model.signature, size)
        tried = batched_if_independent(config, filled, lambda: model.run)
        if tried != filled:
            self._model = None  # the trial may have changed its variables
        return tried

    def load(self, config: Config) -> None:
        config = with_sequence_tensors(config)
        model = self._open(config)
        check(config, model.signature)
        self._runner = BatchRunner(config, model.run, keeps_state=keeps_own_state(config))

    def _open(self, config: Config) -> SavedModel:
        if self._model is None:
            folder = self._instance.version_folder / config["default_model_filename"]
            if not any(
                (folder / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt")
            ):
                raise LoadError(
                    f"found no {folder}/saved_model.pb; put the SavedModel there, "
                    "or set default_model_filename"
                )
            from pyruntime.backends.tensorflow.saved_model import SavedModel  # imports the extra

            self._model = SavedModel(folder, config)
        return self._model
