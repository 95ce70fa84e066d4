"""Our protos say on the wire what tritonclient's do."""

import pytest
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from pyruntime.config.schema import SERVICE, ModelConfig, message_class


def definitions(file):
    """Everything that a file defines, by name, so that the order of declarations is left out."""
    proto = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    found = {"package": proto.package, "syntax": proto.syntax}

    def add(prefix, messages, enums):
        for enum in enums:
            found[prefix + enum.name] = {value.name: value.number for value in enum.value}
        for message in messages:
            name = prefix + message.name
            found[name] = message.options.map_entry
            for f in message.field:
                oneof = message.oneof_decl[f.oneof_index].name if f.HasField("oneof_index") else ""
                found[f"{name}/{f.name}"] = f.number, f.type, f.type_name, f.label, f.options, oneof
            add(f"{name}.", message.nested_type, message.enum_type)

    add("", proto.message_type, proto.enum_type)
    for service in proto.service:
        for rpc in service.method:
            streams = rpc.client_streaming, rpc.server_streaming
            found[f"{service.name}/{rpc.name}"] = rpc.input_type, rpc.output_type, streams
    return found


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ModelConfig.DESCRIPTOR.file, model_config_pb2.DESCRIPTOR),
        (SERVICE.file, service_pb2.DESCRIPTOR),
    ],
    ids=["model_config", "grpc_service"],
)
def test_protos_are_wire_equal_to_tritonclients(ours, theirs):
    assert definitions(ours) == definitions(theirs)


def test_our_messages_live_beside_tritonclients():
    ours = message_class("ModelConfigResponse")(config=ModelConfig(name="m", max_batch_size=4))
    theirs = service_pb2.ModelConfigResponse.FromString(ours.SerializeToString())
    assert type(theirs) is not type(ours)
    assert theirs.config == model_config_pb2.ModelConfig(name="m", max_batch_size=4)
