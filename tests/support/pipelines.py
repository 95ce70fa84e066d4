"""Writes Seldon pipelines and small models for their steps, and calls them over HTTP."""

import json
import urllib.error
import urllib.request
from typing import NamedTuple

import yaml
from harness import X_TO_Y, wait_until, write_model

RESULTS_KEY_FLAG = "--http-restricted-api=pipeline-results:results-key=secret"

# Evaluates an expression of its inputs, each an array or None, for a dict of outputs.
_STEP_MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        given = {{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}}
        outputs = eval({expression!r}, dict.fromkeys({inputs!r}) | given | {{"request": request}})
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array(y, np.float32, ndmin=1)) for name, y in outputs.items()]
        )
"""


def write_step(repository, name, expression, inputs=("X",), outputs=("Y",)):
    """A model of FP32 vectors, any of which may be left out."""
    tensor = 'name: "{}" data_type: TYPE_FP32 dims: [-1]'.format
    config = [f"input {{ {tensor(one)} optional: true }}" for one in inputs]
    config += [f"output {{ {tensor(one)} }}" for one in outputs]
    source = _STEP_MODEL.format(expression=expression, inputs=list(inputs))
    return write_model(repository, name, "\n".join(config), source)


def manifest(name, spec):
    """`spec` is YAML text."""
    head = {"apiVersion": "mlops.seldon.io/v1alpha1", "kind": "Pipeline"}
    document = head | {"metadata": {"name": name}, "spec": yaml.safe_load(spec)}
    return yaml.safe_dump(document, sort_keys=False)


def write_pipelines(path, specs):
    path.write_text("---\n".join(manifest(name, spec) for name, spec in specs.items()))
    return f"--graph={path}"


class Answer(NamedTuple):
    status: int
    body: dict
    request_id: str
    server_id: str

    @property
    def outputs(self):
        assert self.status == 200, self.body
        return outputs_of(self.body)

    @property
    def error(self):
        assert self.status != 200, self.body
        return self.body["error"]


def outputs_of(response):
    """In order, as (NAME, NUMBER...), since names may repeat."""
    return [(tensor["name"], *tensor["data"]) for tensor in response["outputs"]]


def fetch(server, path, body=None, headers=(), method=None):
    data = None if body is None else json.dumps(body).encode()
    url = f"http://{server.http}{path}"
    request = urllib.request.Request(url, data, dict(headers), method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        ids = reply.headers["x-request-id"], reply.headers["pyruntime-request-id"]
        return Answer(reply.status, json.loads(reply.read() or "{}"), *ids)


def request_of(**numbers):
    tensor = {"datatype": "FP32", "shape": [1]}
    return {"inputs": [{"name": name, "data": [x], **tensor} for name, x in numbers.items()]}


def ask(server, pipeline, **numbers):
    return fetch(server, f"/v2/pipelines/{pipeline}/infer", request_of(**numbers))


def results(server, pipeline, query=""):
    """Every caller's, from a server that has RESULTS_KEY_FLAG."""
    path = f"/v2/pipelines/{pipeline}/results/all?{query}"
    answer = fetch(server, path, headers={"results-key": "secret"})
    assert answer.status == 200, answer.body
    return answer.body["results"]


def await_results(server, pipeline, answer, count=1):
    """What the request that had this answer leaves in the buffer."""
    path = f"/v2/pipelines/{pipeline}/results?request_id={answer.server_id}"
    wait_until(lambda: len(fetch(server, path).body["results"]) >= count)
    return fetch(server, path).body["results"]


def write_running_sum(repository, name):
    """A stateful model whose Y is the sum of the first element of each X in the sequence so far."""
    config = """
    sequence_batching {
      max_sequence_idle_microseconds: 120000000
      state { input_name: "SUM" output_name: "NEXT" data_type: TYPE_FP32 dims: [1] }
    }
    """
    source = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            given = {tensor.name(): tensor.as_numpy() for tensor in requests[0].inputs()}
            total = given["SUM"] + given["X"][:1]
            outputs = [pb_utils.Tensor(name, total) for name in ("Y", "NEXT")]
            return [pb_utils.InferenceResponse(outputs)]

        def finalize(self):
            print("the sum is finalized", flush=True)
    """
    write_model(repository, name, X_TO_Y + config, source)
