"""A version's statistics and counters go on across a reload."""

from harness import serve, wait_until, write_chain, write_expression
from manifest_writing import sequence, write_manifests


def test_counts_go_on_across_a_reload_and_end_at_an_unload(tmp_path):
    models = tmp_path / "models"
    write_expression(models, "step", "x + 1")
    write_chain(models, "chain", ["step"])
    manifests = write_manifests(tmp_path / "graph.yaml", sequence("graph", "chain"))
    flags = ("--model-control-mode=explicit", "--load-model=graph", f"--graph={manifests}")
    with serve(models, *flags) as server, server.http_client() as client:
        server.workers("step")[0].kill()
        wait_until(lambda: server.metric("pyruntime_worker_restarts", model="step") == 1)
        for calls in (1, 2, 3):
            assert server.infer("graph", [0])["Y"] == [calls]
            write_expression(models, "step", f"x + {calls + 1}")
            client.load_model("step")
            for name in ("step", "chain", "graph"):
                assert server.statistics(name).inference_stats.success.count == calls
                assert server.metric("nv_inference_request_success", model=name) == calls
            assert server.metric("pyruntime_graph_step_success", model="graph") == calls
        assert server.metric("pyruntime_worker_restarts", model="step") == 1

        client.unload_model("step")
        client.load_model("step")
        assert server.statistics("step").inference_stats.success.count == 0
