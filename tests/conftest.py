import os
from pathlib import Path

import pytest

from pyruntime import _core

# Tests import ONNX Runtime themselves, and it would otherwise report usage to its vendor.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# They load a large framework, download a model, start another program or wait for timeouts.
SLOW = """
backends/common/test_estimators.py backends/common/test_tables.py
backends/common/test_shortcuts.py backends/fil backends/lightgbm
backends/huggingface backends/mlserver backends/pytorch backends/tensorflow
deploy docs/test_guides.py examples gpu integrations/kafka
frontends/grpc/test_stream.py frontends/test_connections.py
frontends/test_stalled_readers.py frontends/test_start_and_stop.py
repository/test_manifest_models.py test_benchmarks.py tools/ui/test_page.py
"""


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / path) for path in SLOW.split()):
        item.add_marker("slow")


@pytest.fixture
def native_server(server):
    if not hasattr(_core, "GrpcSession"):
        pytest.skip("built without libnghttp2")
    return server
