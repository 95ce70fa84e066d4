"""The Prometheus endpoint."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException
from wire import fetch

from pyruntime.telemetry.metrics.definitions import METRICS


def test_counters_are_declared_under_tritons_names(server):
    lines = fetch(server.metrics, "/metrics").body.decode().splitlines()
    assert "# TYPE nv_inference_request_success counter" in lines
    assert "# TYPE pyruntime_copied_bytes_total counter" in lines
    declared = {line.split()[2] for line in lines if line.startswith("# TYPE")}
    sampled = {line.split("{")[0].split()[0] for line in lines if not line.startswith("#")}
    assert sampled == declared


def test_samples_have_the_labels_that_the_manual_lists(server):
    declared = {metric.name: metric.labels for section in METRICS.values() for metric in section}
    lines = fetch(server.metrics, "/metrics").body.decode().splitlines()
    samples = "\n".join(line for line in lines if line.startswith(("nv_", "pyruntime_")))
    for family in text_string_to_metric_families(samples):
        assert tuple(family.samples[0].labels) == declared[family.name]


def test_metrics_agree_with_statistics(server):
    server.infer("batched", np.zeros((3, 2)))
    model = server.statistics("batched")
    expected = {
        "nv_inference_request_success": model.inference_stats.success.count,
        "nv_inference_count": model.inference_count,
        "nv_inference_exec_count": model.execution_count,
        "nv_inference_request_duration_us": model.inference_stats.success.ns // 1000,
        "nv_inference_queue_duration_us": model.inference_stats.queue.ns // 1000,
        "nv_inference_compute_infer_duration_us": model.inference_stats.compute_infer.ns // 1000,
        "pyruntime_worker_restarts_total": 0,
    }
    assert {
        name: server.metric(name, model="batched", version="1") for name in expected
    } == expected


def test_a_models_error_counts_as_a_backend_failure(server):
    labels = {"model": "complainer", "reason": "BACKEND"}
    before = server.metric("nv_inference_request_failure", **labels)
    with pytest.raises(InferenceServerException):
        server.infer("complainer", {"X": np.array([b"no"], object)})
    assert server.metric("nv_inference_request_failure", **labels) == before + 1


def test_the_pool_reports_its_limit_and_its_warm_memory(server):
    server.infer("add_one", np.zeros(1 << 20))
    assert server.metric("pyruntime_pool_limit_bytes") == 2 << 30
    assert server.metric("pyruntime_pool_resident_bytes") > 0
