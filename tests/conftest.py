import os

import pytest

from pyruntime import _core

# Tests import ONNX Runtime themselves, and it would otherwise report usage to its vendor.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture
def native_server(server):
    if not hasattr(_core, "GrpcSession"):
        pytest.skip("built without libnghttp2")
    return server
