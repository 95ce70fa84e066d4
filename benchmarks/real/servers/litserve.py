"""LitServe, with an API for each pipeline, its ZeroMQ queue, and no access log."""

from typing import Annotated, Any

import litserve
from fastapi import Body, Response

from real.pipelines import PIPELINES
from real.pipelines.base import Tensors
from real.servers.deployment import BATCH_WAIT_MS, Deployment, from_body, to_body


class Api(litserve.LitAPI):
    """Takes and gives bytes, which spares it FastAPI's slow JSON."""

    def setup(self, device: str) -> None:
        self._pipeline = PIPELINES[self.api_path.removeprefix("/")]
        self._runner = Deployment.current().load(self._pipeline.name)

    def decode_request(self, request: Annotated[bytes, Body()]) -> Tensors:
        return from_body(self._pipeline, request)

    def predict(self, x: Any) -> Any:
        return self._runner.run_batch(x) if isinstance(x, list) else self._runner.run(x)

    def encode_response(self, output: Tensors) -> Response:
        return Response(to_body(output), media_type="application/json")


def main() -> None:
    deployment = Deployment.current()
    wait_s = BATCH_WAIT_MS / 1000 if deployment.batches else 0
    apis = [Api(deployment.batch(name), wait_s, f"/{name}") for name in deployment.files]
    server = litserve.LitServer(
        apis, accelerator="cpu", workers_per_device=deployment.workers, fast_queue=True
    )
    server.run(
        "127.0.0.1",
        deployment.port,
        num_api_servers=deployment.workers,  # the default for one API
        log_level="warning",
        generate_client_file=False,
    )


if __name__ == "__main__":
    main()
