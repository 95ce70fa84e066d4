"""mosec, with a route for each pipeline. One stage runs it all, which spares it the hops."""

import os
import sys
from typing import Any

import mosec

from real.pipelines import PIPELINES
from real.pipelines.base import Tensors
from real.servers.deployment import BATCH_WAIT_MS, Deployment, from_body, to_body


class Worker(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self._pipeline = PIPELINES[os.environ["PIPELINE"]]
        self._runner = Deployment.current().load(self._pipeline.name)

    def deserialize(self, data: bytes) -> Tensors:
        return from_body(self._pipeline, data)

    def forward(self, data: Any) -> Any:
        return self._runner.run_batch(data) if isinstance(data, list) else self._runner.run(data)

    def serialize(self, data: Tensors) -> bytes:
        return to_body(data)


def main() -> None:
    deployment = Deployment.current()
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={deployment.port}", "--timeout=20000"]
    sys.argv += ["--log-level=warning", f"--path={deployment.folder}/mosec"]
    server = mosec.Server()
    for name in deployment.files:
        server.append_worker(
            Worker,
            num=deployment.workers,
            max_batch_size=deployment.batch(name),
            max_wait_time=BATCH_WAIT_MS,
            env=[{"PIPELINE": name}] * deployment.workers,
            route=f"/{name}",
        )
    server.run()


if __name__ == "__main__":
    main()
