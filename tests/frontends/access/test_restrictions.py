"""--http-restricted-api and --grpc-restricted-protocol, on every frontend."""

import contextlib
import http.client
import json
import types

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import free_ports, infer_inputs, launch, wait_until, write_expression
from inference_graphs import Mock, chain, graph, node, v2_body, write_graphs
from pipelines import write_pipelines
from wire import SERVICE, Http, infer_json, post, post_infer

from pyruntime.config.schema import SERVICE as PROTOCOL
from pyruntime.options.access import API_NAMES
from pyruntime.options.resolve import parse_options

SPY_CONFIG = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_STRING dims: [1] }
"""
SPY = "np.array([str(request.headers()) + request.parameters()], object)"
# Each API has a key of its own. A pipeline passes on the headers that begin with x-.
HTTP_KEYS = {api: (f"X-{api}", f"s3cret:{api}=") for api in API_NAMES}
GRPC_KEYS = {api: (f"triton-grpc-protocol-{api}", f"s3cret:{api}=") for api in API_NAMES}

ROUTES = {
    "health": """
        http GET /v2/health/live, http GET /v2/health/ready, http GET /v2/models/spy/ready,
        http GET /v1/models/spy, http GET /v2/pipelines/piped/ready, http GET /readyz,
        sagemaker GET /ping, vertex GET /health,
        redirect POST v2/health/live""",
    "metadata": """
        http GET /v2, http GET /v2/models/spy, http GET /v1/models, http GET /v2/pipelines/piped,
        redirect POST v2, redirect POST v2/models/spy""",
    "inference": """
        http POST /v2/models/spy/infer, http POST /v2/models/spy/versions/1/generate,
        http POST /v2/models/spy/generate_stream, http POST /v1/models/spy:predict,
        http POST /v1/models/spy:explain, http POST /v1/models/remote:predict,
        http POST /v2/pipelines/piped/infer,
        http GET /v2/pipelines/piped/results?request_id=00000000000000000000000000000000,
        http POST /anywhere, http POST /v1/models/the-routers:predict,
        sagemaker POST /invocations, sagemaker POST /models/absent/invoke, vertex POST /predict,
        redirect POST v2/models/spy/infer, redirect POST v2/models/spy/generate""",
    "shared-memory": """
        http GET /v2/systemsharedmemory/status, http POST /v2/systemsharedmemory/unregister,
        http POST /v2/systemsharedmemory/region/r/register, http GET /v2/cudasharedmemory/status,
        http POST /v2/cudasharedmemory/unregister, http POST /v2/cudasharedmemory/region/r/register,
        redirect POST v2/systemsharedmemory/status""",
    "model-config": """
        http GET /v2/models/spy/config, http GET /v2/models/piped/graph,
        redirect POST v2/models/spy/config""",
    "model-repository": """
        http POST /v2/repository/index, http POST /v2/repository/models/absent/load,
        http POST /v2/repository/models/absent/unload, sagemaker GET /models,
        sagemaker POST /models, sagemaker GET /models/absent, sagemaker DELETE /models/absent,
        redirect POST v2/repository/index""",
    "statistics": """
        http GET /v2/models/stats, http GET /v2/models/spy/stats, redirect POST v2/models/stats,
        redirect POST metrics""",
    "trace": "http GET /v2/trace/setting, http POST /v2/models/spy/trace/setting",
    "logging": "http GET /v2/logging, http POST /v2/logging",
    "pipeline-results": "http GET /v2/pipelines/piped/results/all",
}
METHODS = {
    "health": "ServerLive ServerReady ModelReady /grpc.health.v1.Health/Check "
    "/grpc.health.v1.Health/Watch",
    "metadata": "ServerMetadata ModelMetadata "
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo "
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    "inference": "ModelInfer ModelStreamInfer",
    "shared-memory": " ".join(one.name for one in PROTOCOL.methods if "SharedMemory" in one.name),
    "model-config": "ModelConfig",
    "model-repository": "RepositoryIndex RepositoryModelLoad RepositoryModelUnload",
    "statistics": "ModelStatistics",
    "trace": "TraceSetting",
    "logging": "LogSettings",
}


@contextlib.contextmanager
def serve_restricted(folder, *more):
    write_expression(folder / "models", "spy", SPY, SPY_CONFIG)
    pipeline = write_pipelines(
        folder / "p.yaml", {"piped": "{steps: [{name: spy}], output: {steps: [spy]}}"}
    )
    sagemaker, vertex, *own = free_ports(5)
    variables = {"PROPAGATE_HEADERS": ".", "AIP_HTTP_PORT": str(vertex)}
    variables |= {"AIP_PREDICT_ROUTE": "/predict", "AIP_HEALTH_ROUTE": "/health"}
    variables["SAGEMAKER_TRITON_DEFAULT_MODEL_NAME"] = "spy"
    with Mock() as mock:
        remote = node("Sequence", mock.url("headers"))
        graphs = write_graphs(
            folder / "g.yaml", graph("remote", remote), graph("local", chain("spy"))
        )
        flags = [
            pipeline,
            f"--graph={graphs}",
            "--graph-json",
            json.dumps({"nodes": {"root": remote}}),
        ]
        flags += ["--allow-sagemaker=true", f"--sagemaker-port={sagemaker}", "--log-verbose=1"]
        flags += ["--allow-vertex-ai=true", "--vertex-ai-default-model=spy"]
        flags += [f"--{port}-header-forward-pattern=^x-|^triton" for port in ("http", "grpc")]
        ports = dict(zip(("http", "grpc", "metrics"), own, strict=True))
        with launch(folder / "models", *flags, *more, env=variables, ports=ports) as server:
            wait_until(lambda: "Started" in server.log() or server.process.poll() is not None, 100)
            assert server.process.poll() is None, server.log()
            server.sagemaker, server.vertex = f"127.0.0.1:{sagemaker}", f"127.0.0.1:{vertex}"
            yield server
            assert "s3cret" not in server.log()


def every_restriction():
    for api in API_NAMES:
        yield f"--http-restricted-api={api}:{'='.join(HTTP_KEYS[api])}"
        yield f"--grpc-restricted-protocol={api}:{api.upper()}={GRPC_KEYS[api][1]}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_restricted(tmp_path_factory.mktemp("native"), *every_restriction()) as running:
        yield running


@pytest.fixture(scope="module")
def grpcio_server(tmp_path_factory):
    flags = ("--grpc-transport=grpcio", *every_restriction())
    with serve_restricted(tmp_path_factory.mktemp("grpcio"), *flags) as running:
        yield running


@pytest.fixture(params=["server", "grpcio_server"])
def grpc_server(request):
    return request.getfixturevalue(request.param)


def fetch(server, route, headers, body=b"{}"):
    port, method, path = route.split()
    if port == "redirect":
        port, path, headers = "vertex", "/predict", headers | {"X-Vertex-Ai-Triton-Redirect": path}
    with contextlib.closing(
        http.client.HTTPConnection(getattr(server, port), timeout=60)
    ) as client:
        client.request(method, path, body if method == "POST" else None, headers)
        reply = client.getresponse()
        return types.SimpleNamespace(status=reply.status, text=reply.read().decode())


def call(server, method, metadata):
    """The status of a call with one empty message, or None if it is answered."""
    with grpc.insecure_channel(server.grpc) as channel:
        start = channel.stream_stream(method if "/" in method else SERVICE + method)
        try:
            next(start(iter([b""]), metadata=list(metadata.items()), timeout=60))
        except grpc.RpcError as error:
            return error.code(), error.details()
    return None


def wrong_keys(keys, api):
    """Every other key, alone and with near misses of this one."""
    name, secret = keys[api]
    others = dict(pair for one, pair in keys.items() if one != api)
    return [others, *(others | {name: miss} for miss in (secret[:-1], secret + "x", ""))]


@pytest.mark.parametrize("api", API_NAMES)
def test_a_route_needs_the_key_of_its_api_and_no_other(server, api):
    name, secret = HTTP_KEYS[api]
    refusal = f"This API is restricted, expecting header '{name}'"
    for route in ROUTES[api].split(","):
        for headers in wrong_keys(HTTP_KEYS, api):
            reply = fetch(server, route, headers)
            assert reply.status == 403, route
            assert json.loads(reply.text) == {"error": refusal}, route
        assert fetch(server, route, {name.upper(): secret}).status != 403, route


@pytest.mark.parametrize("api", METHODS)
def test_a_method_needs_the_key_of_its_api_and_no_other(grpc_server, api):
    name, secret = GRPC_KEYS[api]
    refusal = grpc.StatusCode.UNAVAILABLE, f"This protocol is restricted, expecting header '{name}'"
    for method in METHODS[api].split():
        for metadata in wrong_keys(GRPC_KEYS, api):
            assert call(grpc_server, method, metadata) == refusal, method
        assert "restricted" not in str(call(grpc_server, method, {name: secret})), method


def test_a_key_does_not_outlast_its_request(server):
    key = ": ".join(HTTP_KEYS["inference"])
    path, body = "/v2/models/spy/infer", infer_json([1])
    with Http(server.http) as client:
        client.send(post(path, body, key) + post(path, body) + post(path, body, key))
        assert [client.reply().status for _ in range(3)] == [200, 403, 200]


@pytest.mark.parametrize(
    ("port", "path"),
    [
        ("http", "/v2/models/spy/infer"),
        ("http", "/anywhere"),
        ("sagemaker", "/invocations"),
        ("vertex", "/predict"),
    ],
)
def test_a_key_is_checked_before_the_body_comes(server, port, path):
    head, body = post(path, bytes(100_000)).split(b"\r\n\r\n")
    with Http(getattr(server, port)) as client:
        assert client.send(head + b"\r\n\r\n").reply().status == 403
        assert server.metric("pyruntime_waiting_bytes") == 0
        client.send(body + head + b"\r\nExpect: 100-continue\r\n\r\n")
        assert client.reply().status == 403


def test_a_body_for_no_route_is_not_taken_in_either(server):
    with Http(server.sagemaker) as client:
        client.send(b"POST /models/spy/nothing HTTP/1.1\r\nContent-Length: 100000\r\n\r\n")
        assert client.reply().status == 404


def test_an_offer_of_http_2_changes_nothing_about_keys(server):
    offer = ["Connection: Upgrade", "Upgrade: h2c"]
    with Http(server.http) as client:
        for keys, status in (([], 403), ([": ".join(HTTP_KEYS["inference"])], 200)):
            reply = client.send(post_infer("spy", [1], *offer, *keys)).reply()
            assert (reply.status, b"s3cret" in reply.body) == (status, False)


def test_a_refusal_of_a_head_request_has_no_body(server):
    with Http(server.http) as client:
        client.send(b"HEAD /readyz HTTP/1.1\r\n\r\n" * 2)
        assert [client.reply(has_body=False).status for _ in range(2)] == [403, 403]


def test_the_metrics_port_needs_no_key(server):
    assert fetch(server, "metrics GET /metrics", {}).status == 200


@pytest.mark.parametrize("model", ["spy", "local", "piped"])
def test_no_key_reaches_a_model_or_comes_back(grpc_server, model):
    for module, keys in ((tritonclient.http, HTTP_KEYS), (tritonclient.grpc, GRPC_KEYS)):
        inputs = infer_inputs(module, {"X": np.ones(1, np.float32)})
        address = grpc_server.http if module is tritonclient.http else grpc_server.grpc
        with module.InferenceServerClient(address) as client:
            headers = dict(keys.values()) | {"x-plain": "seen"}
            (seen,) = client.infer(model, inputs, headers=headers).as_numpy("Y")
        assert b"seen" in seen
        assert b"s3cret" not in seen


@pytest.mark.parametrize("path", ["/v1/models/remote:predict", "/", "/v2/pipelines/piped/infer"])
def test_no_key_reaches_a_step_even_if_it_is_sent_twice(server, path):
    lines = [": ".join(pair) for pair in HTTP_KEYS.values()] * 2
    with Http(server.http) as client:
        body = json.dumps(v2_body([1])).encode()
        reply = client.send(post(path, body, "X-Plain: seen", *lines)).reply()
    assert b"seen" in reply.body
    assert "s3cret" not in f"{reply.headers}{reply.body}"


def test_what_is_not_restricted_stays_open_and_still_sees_no_key(tmp_path):
    flags = ["--http-restricted-api=logging,trace:x-key=s3cret"]
    flags += ["--grpc-restricted-protocol=logging,trace:key=s3cret"]
    with serve_restricted(tmp_path, *flags) as server, server.grpc_client() as client:
        assert fetch(server, "http GET /v2/trace/setting", {}).status == 403
        assert "restricted" in call(server, "LogSettings", {})[1]
        assert call(server, "ServerLive", {}) is None
        reply = fetch(
            server, "http POST /v2/models/spy/infer", {"x-key": "s3cret"}, infer_json([1])
        )
        assert (reply.status, "s3cret" in reply.text) == (200, False)
        inputs = infer_inputs(tritonclient.grpc, {"X": np.ones(1, np.float32)})
        result = client.infer("spy", inputs, headers={"triton-grpc-protocol-key": "s3cret"})
        assert b"s3cret" not in result.as_numpy("Y")[0]


def test_a_key_from_either_flag_or_from_a_file_binds_both_protocols(tmp_path):
    keys = tmp_path / "keys"
    text = "# Für Admins\n\n model-repository,statistics:filed=s3cret#1 \n"
    keys.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = [
        "--http-restricted-api=logging:By-Http=a",
        "--grpc-restricted-protocol=trace:by-grpc=b",
    ]
    with serve_restricted(tmp_path, *flags, f"--restricted-api-file={keys}") as server:
        for route, method, name, secret in (
            ("http GET /v2/logging", "LogSettings", "by-http", "a"),
            ("http GET /v2/trace/setting", "TraceSetting", "by-grpc", "b"),
            ("sagemaker GET /models", "RepositoryIndex", "filed", "s3cret#1"),
        ):
            assert name in fetch(server, route, {}).text.lower()
            assert fetch(server, route, {name: secret}).status == 200
            assert "restricted" in call(server, method, {})[1]
            assert call(server, method, {f"triton-grpc-protocol-{name}": secret}) is None
        for process in (psutil.Process(server.process.pid), *server.family()):
            assert "s3cret" not in f"{process.cmdline()}{process.environ()}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file"),
        (b"# nothing\n", "has no key"),
        (b"\nhealth:s3cret\n", "line 2"),
        (b"health:key=s3\x0ccret", "control character"),
        (b"health:key=s3cret\xff", "not UTF-8"),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_showing_them(tmp_path, capsys, text, complaint):
    if text is not None:
        (tmp_path / "keys").write_bytes(text)
    with pytest.raises(SystemExit):
        parse_options(["--model-store=m", f"--restricted-api-file={tmp_path}/keys"])
    said = capsys.readouterr().err
    assert complaint in said
    assert "s3cret" not in said


def test_each_protocol_may_have_a_key_of_its_own_and_apis_may_share_one():
    flags = ["--http-restricted-api=trace,health:a=1", "--http-restricted-api=logging:A=1"]
    options = parse_options(["--model-store=m", *flags, "--grpc-restricted-protocol=trace:b=2"])

    def secrets(address):
        return {
            api: one.secret
            for one in address.restrictions
            for api in API_NAMES
            if API_NAMES[api] & one.apis
        }

    assert secrets(options.http) == {"trace": b"1", "health": b"1", "logging": b"1"}
    assert secrets(options.grpc) == {"trace": b"2", "health": b"1", "logging": b"1"}


@pytest.mark.parametrize(
    "flags",
    [
        "--http-restricted-api=s3cret",
        "--http-restricted-api=health:s3cret",
        "--http-restricted-api=key=s3cret:a=b",
        "--http-restricted-api=health:=s3cret",
        "--http-restricted-api=health,:key=s3cret",
        "--http-restricted-api=health:k/y=s3cret",
        "--http-restricted-api=health:key=s3cret\r",
        "--http-restricted-api=health:a=s3cret --http-restricted-api=trace,health:b=s3cret",
        "--http-restricted-api=health:key=s3cret\x01a",
        "--http-restricted-api=health:key=s3cret\x7f",
        "--http-restricted-api=health:key=s3cret --http-restricted-api=trace:KEY=s3cret2",
        "--http-restricted-api=health:key=s3cret --grpc-restricted-protocol=trace:key=s3cret2",
        "--http-restricted-api=health:key=s3creté",  # gRPC would need it too
        "--grpc-restricted-protocol=health:k=s3cret --grpc-restricted-protocol=trace:k=s3cret2",
        "--grpc-restricted-protocol=health:key-bin=s3cret",
        "--grpc-restricted-protocol=health:key=s3creté",
    ],
)
def test_a_bad_restriction_is_refused_without_showing_its_secret(flags, capsys):
    with pytest.raises(SystemExit):
        parse_options(["--model-store=m", *flags.split(" ")])
    complaint = capsys.readouterr().err
    assert flags.split("=")[0] in complaint.splitlines()[-1]
    assert "s3cret" not in complaint
