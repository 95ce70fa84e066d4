"""Ray Serve, with an application for each pipeline, in its mode for high throughput.

That mode can also put HAProxy in front, which is left out because it listens on every interface.
"""

import os
import signal
from pathlib import Path
from typing import Any

from real.pipelines import PIPELINES
from real.pipelines.base import Tensors
from real.servers.deployment import BATCH_WAIT_MS, Deployment, from_body, to_body

_ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",  # it is for HAProxy
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
}


class Replica:
    def __init__(self, name: str) -> None:
        from ray.serve._private import replica
        from starlette.responses import Response

        # It is about to listen for gRPC on every interface, and has no setting for that.
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")

        deployment = Deployment.current()
        self._pipeline, self._runner = PIPELINES[name], deployment.load(name)
        self._batches, self._response = deployment.batches, Response

    async def run_batch(self, requests: list[Tensors]) -> list[Tensors]:
        return self._runner.run_batch(requests)

    async def __call__(self, request: Any) -> Any:
        tensors: Any = from_body(self._pipeline, await request.body())
        answer: Any = await self.run_batch(tensors) if self._batches else self._runner.run(tensors)
        return self._response(to_body(answer), media_type="application/json")


def main() -> None:
    deployment = Deployment.current()
    # Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless
    # it finds a cluster's configuration at home.
    Path(deployment.folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_ENVIRONMENT, HOME=deployment.folder)
    import ray  # it reads the environment as it is imported
    from ray import serve

    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=256 << 20,
        resources={"TPU": 0},  # or it would ask a metadata service about any that it finds
        _temp_dir=f"{deployment.folder}/ray",
    )
    logging = {"enable_access_log": False, "log_level": "WARNING"}
    serve.start(http_options={"host": "127.0.0.1", "port": deployment.port}, logging_config=logging)
    applications = []
    for name in deployment.files:
        pipeline, methods = PIPELINES[name], {}
        if deployment.batches:
            batch = serve.batch(
                max_batch_size=pipeline.batch, batch_wait_timeout_s=BATCH_WAIT_MS / 1000
            )
            methods["run_batch"] = batch(Replica.run_batch)
        replicas = serve.deployment(
            num_replicas=deployment.workers,
            max_ongoing_requests=max(pipeline.in_flight, 2 * pipeline.batch),
            ray_actor_options={"num_cpus": 0},  # the pipelines take turns on the cores
            logging_config=logging,
        )(type(name, (Replica,), methods))
        applications.append(serve.RunTarget(replicas.bind(name), name, f"/{name}"))
    serve.run_many(applications)
    signal.pause()


if __name__ == "__main__":
    main()
