"""TLS and mutual TLS, on HTTP and on both gRPC transports."""

import contextlib
import http.client
import json
import signal
import ssl
import types
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from certificates import self_signed
from cryptography.hazmat.primitives import serialization
from gates import Gate
from harness import infer_inputs, launch, refusal, wait_until, write_expression
from wire import connect, infer_json, is_refused, post, post_infer

from pyruntime.config.errors import ConfigError
from pyruntime.frontends.tls import server_context
from pyruntime.options.access import Tls
from pyruntime.options.resolve import parse_options

# Each is a transport, and whether clients need a certificate.
KINDS = [("native", False), ("native", True), ("grpcio", False), ("grpcio", True)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each party has a certificate and its key."""
    parties = ("server", "client", "stranger")
    pairs = {one: tuple(map(str, self_signed(tmp_path_factory.mktemp(one)))) for one in parties}
    return types.SimpleNamespace(**pairs)


def as_windows_saves(path):
    copy = Path(f"{path}.txt")
    copy.write_text(Path(path).read_text(), encoding="utf-8-sig", newline="\r\n")
    return copy


@contextlib.contextmanager
def serve_tls(models, files, transport, is_mutual):
    flags = [f"--grpc-transport={transport}"]
    for port in ("http", "grpc"):
        flags += [f"--{port}-use-ssl{'-mutual' * is_mutual}=true"]
        flags += [
            f"--{port}-server-cert={as_windows_saves(files.server[0])}",
            f"--{port}-server-key={as_windows_saves(files.server[1])}",
        ]
        flags += [f"--{port}-root-cert={as_windows_saves(files.client[0])}"]
    with launch(models, *flags) as server:
        wait_until(lambda: "Started" in server.log() or server.process.poll() is not None, 100)
        assert server.process.poll() is None, server.log()
        server.is_mutual = is_mutual
        yield server
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module", params=KINDS, ids=str)
def server(request, files, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_expression(models, "inc", "x + 1")
    with serve_tls(models, files, *request.param) as running:
        yield running


def by_name(address):
    return address.replace("127.0.0.1", "localhost")


def context_of(files, party):
    context = ssl.create_default_context(cafile=files.server[0])
    if party:
        context.load_cert_chain(*party)
    return context


def secure(address, context):
    return context.wrap_socket(connect(address), server_hostname="localhost")


def grpc_client(server, files, party):
    certificate, key = party or (None, None)
    name = [("grpc.ssl_target_name_override", "localhost")]
    sizes = [("grpc.max_receive_message_length", -1)]
    return tritonclient.grpc.InferenceServerClient(
        server.grpc,
        ssl=True,
        root_certificates=files.server[0],
        certificate_chain=certificate,
        private_key=key,
        channel_args=name + sizes,
    )


def answer_of(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


@pytest.mark.parametrize("count", [1, 2_000_000])
def test_tensors_make_the_round_trip(server, files, count):
    x = np.arange(count, dtype=np.float32)
    party = files.client if server.is_mutual else None
    with grpc_client(server, files, party) as client:
        result = client.infer("inc", infer_inputs(tritonclient.grpc, {"X": x}))
        np.testing.assert_array_equal(result.as_numpy("Y"), x + 1)
    with tritonclient.http.InferenceServerClient(
        by_name(server.http), ssl=True, ssl_context_factory=lambda **_: context_of(files, party)
    ) as client:
        result = client.infer("inc", infer_inputs(tritonclient.http, {"X": x}))
        np.testing.assert_array_equal(result.as_numpy("Y"), x + 1)


def test_each_port_names_its_protocol(server, files):
    for address, protocol in ((server.grpc, "h2"), (server.http, "http/1.1")):
        context = context_of(files, files.client)
        context.set_alpn_protocols(["h2", "http/1.1"])
        with secure(address, context) as connection:
            assert connection.selected_alpn_protocol() == protocol


def test_plain_text_gets_no_answer(server):
    assert not server.answers("/v2/health/live")
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)


@pytest.mark.parametrize("who", ["nobody", "stranger"])
def test_only_mutual_tls_turns_away_a_client_without_a_known_certificate(server, files, who):
    def outcome(error):
        return pytest.raises(error) if server.is_mutual else contextlib.nullcontext()

    party = getattr(files, who, None)
    with (
        grpc_client(server, files, party) as client,
        outcome(tritonclient.grpc.InferenceServerException),
    ):
        assert client.is_server_live()
    with outcome(OSError), secure(server.http, context_of(files, party)) as connection:
        connection.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert answer_of(connection)[0] == 200


def test_the_last_answer_arrives_whole_and_then_the_connection_closes(server, files):
    body = infer_json(range(100_000))
    with secure(server.http, context_of(files, files.client)) as connection:
        connection.sendall(post("/v2/models/inc/infer", body, "Connection: close"))
        status, answer = answer_of(connection)
        assert status == 200
        assert json.loads(answer)["outputs"][0]["data"] == list(range(1, 100_001))
        assert connection.recv(1) == b""


def test_the_metrics_port_is_as_secure_as_the_http_port(server, files):
    request = b"GET /metrics HTTP/1.1\r\nHost: models.example\r\n\r\n"
    with secure(server.metrics, context_of(files, files.client)) as connection:
        connection.sendall(request)
        assert b"nv_inference_count" in answer_of(connection)[1]
    with pytest.raises(ConnectionError), connect(server.metrics) as plain:
        plain.sendall(request)
        answer_of(plain)


def test_the_other_http_ports_follow_the_http_port_unless_told_otherwise():
    def secured(*flags, **variables):
        routes = {"AIP_PREDICT_ROUTE": "/predict", "AIP_HEALTH_ROUTE": "/health"}
        on = ["--allow-sagemaker=true", "--allow-vertex-ai=true", "--vertex-ai-port=1"]
        files = ["--http-server-cert=c", "--http-server-key=k", "--http-root-cert=r"]
        options = parse_options(["--model-store=m", *on, *files, *flags], routes | variables)
        ports = (options.metrics, options.sagemaker, options.vertex_ai)
        return {one.endpoint: one.tls for one in ports if one.tls}

    plain, mutual = Tls("c", "k"), Tls("c", "k", "r")
    assert secured("--http-use-ssl=false") == {}
    assert secured("--http-use-ssl=false", "--metrics-use-ssl=true") == {"metrics": plain}
    assert secured("--http-use-ssl-mutual=true", "--metrics-use-ssl=false") == {
        "sagemaker": mutual,
        "vertex-ai": mutual,
    }
    # The platforms call a container in plain text.
    hosted = {"SAGEMAKER_BIND_TO_PORT": "2", "AIP_MODE": "PREDICTION"}
    assert secured("--http-use-ssl=true", **hosted) == {"metrics": plain}


def test_a_stop_answers_what_is_running_and_waits_for_no_idle_client(files, tmp_path):
    gate = Gate(tmp_path, "gated").write()
    context = context_of(files, None)
    with (
        serve_tls(tmp_path, files, "native", False) as server,
        secure(server.http, context) as busy,
        secure(server.http, context),
        secure(server.grpc, context),
        connect(server.http),  # it never begins its handshake
    ):
        with gate:
            busy.sendall(post_infer("gated", [7]))
            wait_until(gate.executions)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(server.http))
        assert answer_of(busy)[0] == 200
        assert server.process.wait(60) == 0


def test_files_that_cannot_serve_stop_the_launch(files, tmp_path):
    locked = tmp_path / "locked.pem"
    key = serialization.load_pem_private_key(Path(files.server[1]).read_bytes(), None)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    locked.write_bytes(key.private_bytes(pem, pkcs8, serialization.BestAvailableEncryption(b"x")))
    good = ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={files.client[0]}"]
    good += [f"--grpc-server-cert={files.server[0]}", f"--grpc-server-key={files.server[1]}"]
    for flag, complaint in {
        f"--grpc-server-cert={tmp_path}/absent": "No such file",
        f"--grpc-server-key={files.client[1]}": "not a PEM certificate and its key",
        f"--grpc-server-key={locked}": "is encrypted",
        f"--grpc-root-cert={files.client[1]}": "has no PEM certificate",
    }.items():
        with pytest.raises(ConfigError, match=complaint) as raised:
            server_context("grpc", parse_options(["--model-store=m", *good, flag]).grpc.tls)
        assert flag in str(raised.value)
    log = refusal(tmp_path, *good, f"--grpc-server-key={locked}")
    assert "is encrypted" in log
    assert "Traceback" not in log


def test_tls_without_its_files_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--model-store=m", "--http-use-ssl-mutual=true", "--http-server-cert=c"])
    assert "needs --http-server-key and --http-root-cert" in capsys.readouterr().err
