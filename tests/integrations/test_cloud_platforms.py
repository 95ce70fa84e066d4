"""The SageMaker and Vertex AI endpoints."""

import asyncio
import contextlib
import json
import types

import numpy as np
import pytest
import tritonclient.http
from harness import (
    X_TO_Y,
    free_ports,
    infer_inputs,
    launch,
    serve,
    write_chain,
    write_expression,
    write_model,
)
from wire import Http, fetch, infer_json, post

from pyruntime._core import Error
from pyruntime.integrations.sagemaker.archives import SAGEMAKER_ROOT, Archives

PREDICT = "/v1/endpoints/7/deployedModels/9:predict"
AIP_ROUTES = {"AIP_PREDICT_ROUTE": PREDICT, "AIP_HEALTH_ROUTE": "/v1/endpoints/7/deployedModels/9"}

FINALIZING = """
import pathlib

class TritonPythonModel:
    def initialize(self, args):
        self.folder = pathlib.Path(args["model_repository"])

    def execute(self, requests):
        raise MemoryError

    def finalize(self):
        (self.folder / "finalized").touch()
"""


@contextlib.contextmanager
def serve_platforms(repository, *flags, **environment):
    """Also gives the server the addresses `sagemaker` and `vertex_ai`."""
    sagemaker, vertex_ai = free_ports(2)
    environment |= AIP_ROUTES | {"AIP_HTTP_PORT": str(vertex_ai)}
    flags = ("--allow-sagemaker=true", f"--sagemaker-port={sagemaker}", *flags)
    with serve(repository, *flags, env=environment) as server:
        server.sagemaker, server.vertex_ai = f"127.0.0.1:{sagemaker}", f"127.0.0.1:{vertex_ai}"
        yield server


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """The ensemble is the default model, because the other one is its step."""
    root = tmp_path_factory.mktemp("models")
    write_expression(root, "add_one", "x + 1")
    write_chain(root, "chain", ["add_one", "add_one"])
    with serve_platforms(root, "--allow-vertex-ai=true") as server:
        yield server


@pytest.fixture(scope="module")
def multi(tmp_path_factory):
    with serve_platforms(tmp_path_factory.mktemp("none"), SAGEMAKER_MULTI_MODEL="true") as server:
        yield server


def send(address, path, body, *headers):
    with Http(address) as client:
        return client.send(post(path, body, *headers)).reply()


def binary_request(x):
    inputs = infer_inputs(tritonclient.http, {"X": np.array(x, np.float32)})
    return tritonclient.http.InferenceServerClient.generate_request_body(inputs)


def binary_y(body, json_size):
    parse = tritonclient.http.InferenceServerClient.parse_response_body
    return parse(body, header_length=int(json_size)).as_numpy("Y").tolist()


def redirect(server, path, body=b""):
    return send(server.vertex_ai, PREDICT, body, f"X-Vertex-Ai-Triton-Redirect: {path}")


def load(server, name, url, *headers):
    body = json.dumps({"model_name": name, "url": str(url)}).encode()
    return send(server.sagemaker, "/models", body, *headers)


def invoke(server, name):
    return send(server.sagemaker, f"/models/{name}/invoke", infer_json([1]))


def unload(server, name):
    with Http(server.sagemaker) as client:
        return client.send(f"DELETE /models/{name} HTTP/1.1\r\n\r\n".encode()).reply()


def test_sagemaker_pings_and_invokes_the_default_model(single):
    assert fetch(single.sagemaker, "/ping").status == 200
    assert fetch(single.sagemaker, "/invocations", infer_json([1])).y() == [3]
    assert fetch(single.sagemaker, "/invocations", b"{").status == 400
    assert fetch(single.sagemaker, "/v2/logging").status == 404


def test_sagemaker_carries_the_json_size_in_the_content_type(single):
    mime = "application/vnd.sagemaker-triton.binary+json;json-header-size="
    body, size = binary_request([1, 2])
    reply = send(single.sagemaker, "/invocations", body, f"Content-Type: {mime}{size}")
    assert binary_y(reply.body, reply.headers["Content-Type"].removeprefix(mime)) == [3, 4]
    for wrong in ("-1", "x", len(body) + 1):
        reply = send(single.sagemaker, "/invocations", body, f"Content-Type: {mime}{wrong}")
        assert reply.status == 400


def test_sagemaker_loads_nothing_without_explicit_mode(single, tmp_path):
    reply = load(single, "a", write_expression(tmp_path, "model", "x"))
    assert reply.status == 400
    assert "explicit" in reply.json()["error"]


def test_sagemakers_variables_choose_the_model_the_call_and_the_ping(tmp_path):
    write_expression(tmp_path, "double", "x * 2")
    write_model(tmp_path, "broken", "max_batch_size: many")
    with serve_platforms(
        tmp_path,
        "--exit-on-error=false",
        SAGEMAKER_TRITON_DEFAULT_MODEL_NAME="double",
        SAGEMAKER_TRITON_INFERENCE_TYPE="generate_stream",
        SAGEMAKER_TRITON_PING_MODE="live",
    ) as server:
        assert fetch(server.sagemaker, "/ping").status == 200
        assert not server.answers("/v2/health/ready")
        events = fetch(server.sagemaker, "/invocations", b'{"X": [2, 3]}')
        assert json.loads(events.body.removeprefix(b"data:"))["Y"] == [4, 6]


def test_an_archive_is_loaded_listed_invoked_and_unloaded(multi, tmp_path):
    url = write_expression(tmp_path, "model", "x + 10", 'name: "anything"' + X_TO_Y)
    assert load(multi, "1a2b", url, "X-Amzn-SageMaker-Target-Model: ten.tar.gz").status == 200
    assert load(multi, "1a2b", url).status == 409
    described = {"modelName": "1a2b", "modelUrl": str(url)}
    assert fetch(multi.sagemaker, "/models").json() == {"models": [described]}
    assert fetch(multi.sagemaker, "/models/1a2b").json() == described
    assert invoke(multi, "1a2b").y() == [11]
    assert multi.metric("nv_inference_request_success", model="ten.tar.gz") == 1
    assert unload(multi, "1a2b").status == 200
    gone = invoke(multi, "1a2b"), unload(multi, "1a2b"), fetch(multi.sagemaker, "/models/1a2b")
    assert [reply.status for reply in gone] == [404] * 3


def test_an_archives_ensemble_never_runs_another_archives_step(multi, tmp_path):
    for name, expression in (("a", "x + 1"), ("b", "x + 100")):
        write_expression(tmp_path / name, "step", expression)
        write_chain(tmp_path / name, "chain", ["step", "step"])
    assert load(multi, "a", tmp_path / "a").status == 200
    assert "names of their own" in load(multi, "b", tmp_path / "b").json()["error"]
    assert invoke(multi, "a").y() == [3]
    assert unload(multi, "a").status == 200
    assert load(multi, "b", tmp_path / "b").status == 200
    assert invoke(multi, "b").y() == [201]
    assert unload(multi, "b").status == 200


def test_lack_of_memory_is_507_and_unloading_waits_for_the_model(multi, tmp_path):
    big = write_model(tmp_path / "big", "inner", X_TO_Y, "raise MemoryError")
    assert load(multi, "m", big.parent).status == 507
    assert multi.answers("/v2/health/ready")
    folder = write_model(tmp_path / "small", "inner", X_TO_Y, FINALIZING)
    assert load(multi, "m", folder.parent).status == 200
    assert invoke(multi, "m").status == 507
    assert unload(multi, "m").status == 200
    assert (folder / "finalized").exists()


def test_a_bad_load_is_400(multi, tmp_path):
    for name in ("one", "two"):
        write_expression(tmp_path, name, "x")
    for url in (tmp_path, tmp_path / "absent", "relative", "", "/\0"):
        assert load(multi, "m", url).status == 400
    assert load(multi, "../m", tmp_path / "one").status == 400
    assert fetch(multi.sagemaker, "/models", b'{"url": 1}').status == 400
    assert fetch(multi.sagemaker, "/models").json() == {"models": []}
    assert "DEFAULT_MODEL_NAME" in fetch(multi.sagemaker, "/invocations", b"{}").json()["error"]


def test_other_hosts_may_load_only_what_sagemaker_unpacked(tmp_path):
    folder = write_expression(tmp_path, "model", "x")
    archives = Archives(types.SimpleNamespace(require_control=lambda: None), SAGEMAKER_ROOT)
    with pytest.raises(Error, match="--allow-model-upload"):
        asyncio.run(archives.load("m", f"{SAGEMAKER_ROOT}/../../..{folder}", ""))


def test_a_folder_that_other_users_can_write_needs_the_upload_flag(multi, tmp_path):
    folder = write_expression(tmp_path, "model", "x")
    folder.chmod(0o777)
    for url in (folder, tmp_path):
        assert "--allow-model-upload" in load(multi, "m", url).json()["error"]


def test_vertex_ai_answers_on_the_routes_that_it_names(single):
    assert fetch(single.vertex_ai, AIP_ROUTES["AIP_HEALTH_ROUTE"]).status == 200
    assert fetch(single.vertex_ai, PREDICT, infer_json([1])).y() == [3]
    assert fetch(single.vertex_ai, "/v2/health/live").status == 404
    body, size = binary_request([5])
    mime = f"Content-Type: application/vnd.vertex-ai-triton.binary+json;json-header-size={size}"
    reply = send(single.vertex_ai, PREDICT, body, mime)
    assert binary_y(reply.body, reply.headers["Inference-Header-Content-Length"]) == [7]


def test_the_redirect_header_reaches_the_routes_that_change_nothing(single):
    assert redirect(single, "v2/models/add_one/versions/1/infer", infer_json([1])).y() == [2]
    assert redirect(single, "v2/models/chain/config").json()["platform"] == "ensemble"
    assert len(redirect(single, "v2/repository/index").json()) == 2
    assert b"nv_inference_count" in redirect(single, "metrics").body
    for path in ("v2", "v2/health/live", "v2/models/stats", "v2/models/chain/ready"):
        assert redirect(single, path).status == 200
    for path in ("v2/repository/models/chain/unload", "v2/systemsharedmemory/unregister"):
        assert redirect(single, path).status == 403
    for path in ("v2/logging", "v2/models/chain/trace/setting", ""):
        assert redirect(single, path).status == 400


@pytest.mark.parametrize("flags", [[], ["--vertex-ai-default-model=three"]])
def test_vertex_ai_does_not_start_without_a_default_model(tmp_path, flags):
    for name in ("one", "two"):
        write_expression(tmp_path, name, "x")
    flags = ["--allow-vertex-ai=true", "--vertex-ai-port=0", *flags]
    with launch(tmp_path, *flags, env=AIP_ROUTES) as server:
        assert server.process.wait(30) == 1
        assert "--vertex-ai-default-model" in server.log()
        assert "Traceback" not in server.log()
