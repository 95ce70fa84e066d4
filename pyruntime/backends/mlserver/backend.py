"""Loads an `MLModel`, and calls it on an event loop of its own."""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import Any

import pandas
import pydantic
from mlserver import MLModel, ModelSettings
from mlserver.context import model_context
from mlserver.errors import MLServerError
from mlserver.logging import logger as models_log

from pyruntime.backends.base import Config, InferenceRequest, InferenceResponse, Instance, LoadError
from pyruntime.backends.common.builtin_backend import BuiltinBackend
from pyruntime.backends.common.errors import RunError, answer_each, bad_request
from pyruntime.backends.common.parameters import mlserver_settings
from pyruntime.backends.mlserver import payloads
from pyruntime.backends.python.async_execute import ModelLoop

log = logging.getLogger(__name__)


class MLServerBackend(BuiltinBackend):
    def load(self, config: Config) -> None:
        instance = self._instance
        self._settings = _settings(config, instance)
        self._has_sequences = "sequence_batching" in config
        models_log.setLevel(logging.DEBUG)  # the server's level decides
        models_log.handlers = logging.getLogger("pyruntime").handlers[:]
        with contextlib.suppress(pandas.errors.OptionError):
            pandas.set_option("future.infer_string", False)  # mlserver's codecs predate pandas 3
        sys.path.insert(0, str(instance.version_folder))
        self._loop = ModelLoop(instance.model_name)
        self._model = self._wait_for(self._load())

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return answer_each(requests, lambda one: one, self._key, self._answer, self._failure)

    def unload(self) -> None:
        self._wait_for(self._model.unload())

    def _wait_for(self, work: Any) -> Any:
        async def in_context() -> Any:
            with model_context(self._settings):
                return await work

        return self._loop.wait_for(in_context())

    async def _load(self) -> MLModel:
        path = self._settings.implementation_
        try:
            model_class = self._settings.implementation
        except (ImportError, ValueError) as error:
            raise LoadError(
                f"cannot import the implementation {path!r}: {error}; it must be MODULE.CLASS, "
                "from a file beside model-settings.json or from an installed package"
            ) from None
        if not isinstance(model_class, type) or not issubclass(model_class, MLModel):
            raise LoadError(f"the implementation {path!r} is not a subclass of mlserver.MLModel")
        payloads.register_json_codecs()
        model = model_class(self._settings)
        await model.load()  # many return `self.ready`, which is false until now
        model.ready = True
        return model

    def _key(self, request: InferenceRequest) -> str | None:
        # A batch that fails runs again, which a step of a sequence must not.
        return None if self._has_sequences else payloads.batch_key(request, self._settings)

    def _answer(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        payload = payloads.payload_of(requests, self._settings)
        try:
            prediction = self._wait_for(self._model.predict(payload))
        except Exception:  # an estimator, for one, refuses an empty table
            empty = len(requests) == 1 and payloads.no_rows_response(requests[0], self._settings)
            if empty:
                return [empty]
            raise
        return payloads.responses_of(prediction, requests)

    def _failure(self, error: Exception) -> InferenceResponse:
        name = self._settings.name
        if isinstance(error, RunError):
            return error.response()
        if isinstance(error, MLServerError) and error.status_code < 500:
            return bad_request(str(error)).response()
        log.error("model %r: predict raised an exception", name, exc_info=error)
        why = f"model {name!r} failed: {type(error).__name__}: {error}"
        return RunError(why).response()


def _settings(config: Config, instance: Instance) -> ModelSettings:
    given = mlserver_settings(config)
    parameters = given["parameters"]
    parameters["uri"] = parameters.get("uri") or str(instance.version_folder)
    parameters["version"] = parameters.get("version") or str(instance.version)
    source = str(instance.version_folder / "model-settings.json")  # what `uri` is relative to
    given |= {"name": instance.model_name, "_source": source}
    try:
        return ModelSettings.model_validate(given)
    except pydantic.ValidationError as error:
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
        raise LoadError(f"{source}: {'; '.join(problems)}") from None
