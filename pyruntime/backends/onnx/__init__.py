"""The `onnxruntime` backend."""

import os

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("ONNX models", "onnx", "onnxruntime")
# ONNX Runtime reads this as it is imported, and otherwise reports usage to its vendor.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
