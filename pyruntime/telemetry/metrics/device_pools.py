"""The metrics of the pool on the GPUs. A machine without one has none."""

from __future__ import annotations

from collections.abc import Iterator

from pyruntime import _core
from pyruntime.telemetry.metrics.exposition import gauge, plain_family

# In the order of `_core.device_pools` and `_core.pinned_pool`.
_ON_EACH_GPU = {
    "pyruntime_cuda_pool_limit_bytes": "The most the pool may hold on a GPU",
    "pyruntime_cuda_pool_resident_bytes": "What the pool holds on a GPU",
    "pyruntime_cuda_pool_leased_bytes": "What tensors are using on a GPU",
}
_PINNED = {
    "nv_pinned_memory_pool_total_bytes": "The most host memory that may be pinned",
    "nv_pinned_memory_pool_used_bytes": "The host memory that is pinned",
}


def device_pool_families(engine: _core.Engine) -> Iterator[str]:
    if not (pools := _core.device_pools(engine)):
        return
    for column, (name, meaning) in enumerate(_ON_EACH_GPU.items()):
        sizes = (([("device", str(gpu))], row[column]) for gpu, row in enumerate(pools))
        yield plain_family("gauge", name, meaning, sizes)
    for (name, meaning), value in zip(_PINNED.items(), _core.pinned_pool(engine), strict=True):
        yield gauge(name, meaning, value)
