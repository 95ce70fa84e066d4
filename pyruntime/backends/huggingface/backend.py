"""The `huggingface` backend: a `transformers.pipeline` that is called as MLServer's is."""

from __future__ import annotations

import os
import re

from pyruntime.backends.base import Config, Instance
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.parameters import mlserver_settings
from pyruntime.backends.huggingface.settings import HuggingFaceSettings

_DECODERS = {"text": (), "audio": ("av",), "image": ("PIL",)}


class HuggingFaceBackend(BuiltinBackend):
    writes_inputs = True  # `transformers` may write to the arrays that it is given

    def __init__(self, instance: Instance) -> None:
        require_extra("Hugging Face models", "huggingface", "transformers", "torch")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("USE_TF", "0")  # or transformers 4 imports it, if it is installed
        super().__init__(instance)

    def complete_config(self, config: Config) -> Config:
        settings = HuggingFaceSettings(config, self._instance)
        is_unset = not (config["max_batch_size"] or config["input"] or config["output"])
        size = (
            mlserver_settings(config).get("max_batch_size") or self._instance.default_max_batch_size
        )
        if is_unset and settings.task.batches and size > 1:
            return {"dynamic_batching": {}} | config | {"max_batch_size": size}
        return config

    def load(self, config: Config) -> None:
        settings = HuggingFaceSettings(config, self._instance)
        medium = settings.task.medium
        require_extra(f"Hugging Face {medium} models", "huggingface", *_DECODERS[medium])
        from pyruntime.backends.common.torch_setup import set_threads, use_gpu
        from pyruntime.backends.huggingface.runner import PipelineRunner  # these import the extra

        # Without CUDA, some versions of `transformers` would quietly run on the CPU.
        if gpu := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", str(settings.device)):
            use_gpu(int(gpu[1] or 0))
        set_threads(settings.intra_op_threads, settings.inter_op_threads, settings.max_threads)
        self._runner = PipelineRunner(settings, config)
