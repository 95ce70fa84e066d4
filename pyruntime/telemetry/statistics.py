"""Answers the protocol's statistics extension, in its JSON form, from the core's counters."""

import time
from typing import Any

from pyruntime._core import Code, Error, ResponseStatistics
from pyruntime.repository.catalog import Catalog
from pyruntime.repository.loaded_version import LoadedVersion

_COMPUTE = ("compute_input", "compute_infer", "compute_output")
_REQUEST = ("success", "fail", "queue", *_COMPUTE, "cache_hit", "cache_miss")


def statistics(catalog: Catalog, name: str, version: str) -> dict[str, Any]:
    """An empty name means every model, and an empty version every version."""
    if name and not (name in catalog and catalog[name].versions):
        raise Error(Code.INVALID_ARGUMENT, f"requested model '{name}' is not available")
    chosen = [
        one
        for model in ([name] if name else sorted(catalog))
        for number, one in sorted(catalog[model].versions.items())
        if not name or version in ("", str(number))
    ]
    if name and not chosen:
        raise Error(
            Code.INVALID_ARGUMENT,
            f"requested model version is not available for model '{name}': "
            f"found '{version}', expected one of {sorted(catalog[name].versions)}",
        )
    return {"model_stats": [_model_statistics(one) for one in chosen]}


def _model_statistics(version: LoadedVersion) -> dict[str, Any]:
    model, counts = version.model, version.model.statistics
    last_ns = counts.last_inference_ns
    epoch_ns = last_ns and last_ns + time.time_ns() - time.monotonic_ns()
    memory = {"type": "CPU", "id": 0, "byte_size": version.memory_bytes}
    return {
        "name": model.name,
        "version": str(model.version),
        "last_inference": epoch_ns // 1_000_000,
        "inference_count": counts.inference_count,
        "execution_count": counts.execution_count,
        "inference_stats": _durations(counts, *_REQUEST),
        "response_stats": {
            str(index): _response_statistics(one) for index, one in enumerate(counts.responses)
        },
        "batch_stats": [
            {"batch_size": size, **_durations(batch, *_COMPUTE)}
            for size, batch in sorted(counts.batches.items())
        ],
        "memory_usage": [memory] if version.memory_bytes else [],
    }


def _response_statistics(counts: ResponseStatistics) -> dict[str, Any]:
    """The server sees only when a response comes, so all of its time counts as inference."""
    computed = (counts.success, counts.fail, counts.empty_response)
    return {
        "compute_infer": {
            "count": sum(one.count for one in computed),
            "ns": sum(one.ns for one in computed),
        },
        "compute_output": {"count": counts.success.count + counts.fail.count, "ns": 0},
        **_durations(counts, "success", "fail", "empty_response", "cancel"),
    }


def _durations(counts: object, *names: str) -> dict[str, Any]:
    counters = {name: getattr(counts, name) for name in names}
    return {name: {"count": one.count, "ns": one.ns} for name, one in counters.items()}
