"""The metrics of the bound on waiting bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pyruntime._core import Engine
from pyruntime.repository.catalog import Version
from pyruntime.telemetry.metrics.exposition import Labels, gauge, plain_family

_NO_MODEL = (("model", ""), ("version", ""))


def waiting_families(engine: Engine, models: Sequence[tuple[Labels, Version]]) -> Iterator[str]:
    yield gauge("pyruntime_waiting_limit_bytes", "The most that may wait", engine.max_waiting_bytes)
    yield gauge("pyruntime_waiting_bytes", "Requests, tensors and answers", engine.waiting_bytes)

    parts = [(at, one.model.model_quota) for at, one in models]
    name = "pyruntime_model_waiting_bytes"
    held = ((at, part.bytes) for at, part in parts)
    yield plain_family("gauge", name, "The model's part of what waits", held)
    name = "pyruntime_overload_refusals_total"
    refused = [(at, one.counters.read()["refusals",]) for at, one in models]
    refused.append((_NO_MODEL, engine.common_quota.refusals))
    yield plain_family("counter", name, "Requests that found no room to wait", refused)
