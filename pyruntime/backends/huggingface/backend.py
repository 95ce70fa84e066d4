"""The `huggingface` backend: a `transformers.pipeline` that is called as MLServer's is."""

from __future__ import annotations

import os
import re
from typing import ClassVar

from pyruntime._worker import InferenceRequest, InferenceResponse
from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.extras import require_extra
from pyruntime.backends.common.model_settings import settings_of
from pyruntime.backends.huggingface.settings import Settings

_DECODERS = {"text": (), "audio": ("av",), "image": ("PIL",)}


class HuggingFaceBackend:
    writes_inputs: ClassVar[bool] = True  # arrays go to code that assumes that it may

    def __init__(self, instance: Instance) -> None:
        require_extra("Hugging Face models", "huggingface", "transformers", "torch")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("USE_TF", "0")  # or transformers 4 imports it, if it is installed
        self._instance = instance

    def complete_config(self, config: Config) -> Config:
        settings = Settings.of(config, self._instance)
        is_unset = not (config["max_batch_size"] or config["input"] or config["output"])
        size = settings_of(config).get("max_batch_size") or self._instance.default_max_batch_size
        if is_unset and settings.task.batches and size > 1:
            return {"dynamic_batching": {}} | config | {"max_batch_size": size}
        return config

    def load(self, config: Config) -> None:
        settings = Settings.of(config, self._instance)
        medium = settings.task.medium
        require_extra(f"Hugging Face {medium} models", "huggingface", *_DECODERS[medium])
        # Without CUDA, some versions of `transformers` would quietly run on the CPU.
        if gpu := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", str(settings.device)):
            from pyruntime.backends.common.torch_cuda import use_gpu

            use_gpu(int(gpu[1] or 0))
        from pyruntime.backends.common.torch_threads import set_threads
        from pyruntime.backends.huggingface.runner import Runner  # these import the extra

        set_threads(settings.intra_op_threads, settings.inter_op_threads, settings.most_threads)
        self._runner = Runner(settings, config)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return self._runner.execute(requests)

    def unload(self) -> None:
        """The pipeline holds nothing that outlives the process."""
