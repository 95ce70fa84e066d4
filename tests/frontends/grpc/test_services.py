"""gRPC's standard services: health and reflection."""

import os
import signal

import grpc
import pytest
from gates import Gate
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from harness import launch, wait_until

from pyruntime.config.schema import POOL

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
INFERENCE = "inference.GRPCInferenceService"


def reflect(server, version, *questions):
    request, response = (
        GetMessageClass(POOL.FindMessageTypeByName(f"grpc.reflection.v1.ServerReflection{kind}"))
        for kind in ("Request", "Response")
    )
    path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.stream_stream(path, request.SerializeToString, response.FromString)
        return list(call(request(**question) for question in questions))


def test_a_ready_server_is_serving(grpc_server):
    with grpc.insecure_channel(grpc_server.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == SERVING


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_a_watch_follows_readiness_and_ends_with_the_server(tmp_path, transport):
    gate = Gate(tmp_path, "gated").write()
    with launch(tmp_path, f"--grpc-transport={transport}") as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with grpc.insecure_channel(server.grpc) as channel:
            watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            assert next(watch) == SERVING

            server.infer("gated", [1])
            (gate.folder / "broken").touch()
            os.kill(gate.pids()[0], signal.SIGKILL)
            assert next(watch) == NOT_SERVING
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == NOT_SERVING

            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(grpc.RpcError, match="shutting down") as caught:
                next(watch)
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(grpc_server, version):
    (listing,) = reflect(grpc_server, version, {"list_services": ""})
    names = [service.name for service in listing.list_services_response.service]
    assert {INFERENCE, "grpc.health.v1.Health"} < set(names)
    answers = reflect(grpc_server, version, *({"file_containing_symbol": name} for name in names))
    for name, answer in zip(names, answers, strict=True):
        pool = descriptor_pool.DescriptorPool()
        for file in reversed(answer.file_descriptor_response.file_descriptor_proto):
            pool.Add(descriptor_pb2.FileDescriptorProto.FromString(file))
        assert pool.FindServiceByName(name).methods


def test_reflection_answers_each_question_in_turn(grpc_server):
    missing, method, file, extensions, nothing = reflect(
        grpc_server,
        "v1",
        {"file_containing_symbol": "inference.Invented"},
        {"file_containing_symbol": f"{INFERENCE}.ModelInfer"},
        {"file_by_filename": "grpc_service.proto"},
        {"all_extension_numbers_of_type": "inference.ModelConfig"},
        {},
    )
    assert missing.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]
    assert missing.original_request.file_containing_symbol == "inference.Invented"
    assert method.file_descriptor_response == file.file_descriptor_response
    assert len(file.file_descriptor_response.file_descriptor_proto) == 2
    assert extensions.all_extension_numbers_response.base_type_name == "inference.ModelConfig"
    assert nothing.error_response.error_code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
