"""--metrics-config, a model's own metric settings, and the statistics of streams."""

import numpy as np
import pytest
import tritonclient.grpc
from harness import X_TO_Y, infer_inputs, serve, write_expression
from wire import fetch

FIRST_RESPONSE = "nv_inference_first_response_histogram_ms"
TUNED = f"""
metric_tags {{ key: "team-name" value: "a \\"b\\"" }}
model_metrics {{ metric_control {{
  metric_identifier {{ family: "{FIRST_RESPONSE}" }}
  histogram_options {{ buckets: [60000, 1] }}
}} }}
"""


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    root = tmp_path_factory.mktemp("latencies")
    write_expression(root, "tuned", "time.sleep(0.002) or x", X_TO_Y + TUNED)
    for name in ("add_one", "inner", "repeater"):
        (root / name).symlink_to(repository / name)
    settings = (
        "counter_latencies=false",
        "histogram_latencies=true",
        "summary_latencies=true",
        "summary_quantiles=0.5:0.05,1:0",
    )
    flags = [f"--metrics-config={one}" for one in settings]
    with serve(root, "--allow-cpu-metrics=false", *flags) as server:
        server.infer("tuned", [0])
        yield server


def lines(server):
    return fetch(server.metrics, "/metrics").body.decode().splitlines()


def test_what_is_turned_off_is_absent(server):
    assert not [line for line in lines(server) if "_duration_us" in line or "nv_cpu" in line]


def test_a_model_has_its_own_buckets_and_tags(server):
    labels = r'_team_name="a \"b\"",model="tuned",version="1"'
    assert [line for line in lines(server) if f"_bucket{{{labels}" in line] == [
        f'{FIRST_RESPONSE}_bucket{{{labels},le="{bound}"}} {count}'
        for bound, count in (("1", 0), ("60000", 1), ("+Inf", 1))
    ]


def test_quantiles_are_within_a_percent(server):
    total = server.statistics("tuned").inference_stats.compute_infer.ns / 1000
    name = "nv_inference_compute_infer_summary_us"
    assert server.metric(f"{name}_count", model="tuned") == 1
    assert server.metric(f"{name}_sum", model="tuned") == int(total)
    for quantile in ("0.5", "1"):
        assert server.metric(name, model="tuned", quantile=quantile) == pytest.approx(total, 0.01)


def test_an_ensemble_reports_the_sum_of_its_steps(server):
    name = "nv_inference_request_summary_us"
    assert np.isnan(server.metric(name, model="inner", quantile="0.5"))
    server.infer("inner", [0])
    whole, step = server.statistics("inner"), server.statistics("add_one")
    assert (whole.execution_count, step.execution_count) == (1, 2)
    assert whole.inference_stats.compute_infer.ns == step.inference_stats.compute_infer.ns
    assert not whole.memory_usage
    assert step.memory_usage[0].byte_size > 0
    assert not step.response_stats


def test_a_streams_responses_are_counted_by_their_position(server):
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: None)
        for numbers in ([1, 2], [1, -1, 3]):
            inputs = infer_inputs(tritonclient.grpc, {"X": np.array(numbers, np.float32)})
            client.async_stream_infer("repeater", inputs)
        client.stop_stream()
    assert {
        place: (one.success.count, one.fail.count, one.empty_response.count)
        for place, one in server.statistics("repeater").response_stats.items()
    } == {"0": (2, 0, 0), "1": (1, 1, 0), "2": (1, 0, 1), "3": (0, 0, 1)}
    assert server.metric(f"{FIRST_RESPONSE}_count", model="repeater") == 2


def test_only_a_cached_model_has_cache_metrics(tmp_path):
    write_expression(tmp_path, "cached", "x", X_TO_Y + "response_cache { enable: true }")
    write_expression(tmp_path, "plain", "x")
    with serve(tmp_path, "--cache-config=local,size=1048576") as server:
        for _ in range(3):
            server.infer("cached", [1])
        assert server.metric("nv_cache_num_hits_per_model") == 2
        assert server.metric("nv_cache_num_misses_per_model") == 1
        assert server.metric("nv_inference_count") == 1
        assert not [line for line in lines(server) if "nv_cache" in line and "plain" in line]
        assert server.statistics("cached").inference_stats.cache_hit.count == 2
        assert server.metric("nv_model_load_duration_secs", model="plain") > 0
        assert server.metric("nv_cpu_memory_used_bytes") > 0
