import os

# Tests import ONNX Runtime themselves, and it would otherwise report usage to its vendor.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
