"""The `huggingface` backend: a `transformers.pipeline` that is called as MLServer's is."""

import os

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("Hugging Face models", "huggingface", "transformers", "torch")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("USE_TF", "0")  # or transformers 4 imports it, if it is installed
