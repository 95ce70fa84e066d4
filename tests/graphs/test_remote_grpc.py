"""Remote steps over gRPC, against a grpcio server on loopback."""

import asyncio
import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import uvloop
from certificates import self_signed
from harness import free_ports
from tritonclient.grpc import service_pb2, service_pb2_grpc

from pyruntime._core import Code, Context, Engine, Error, Packet, Tensor
from pyruntime.graphs.remote import grpc_service, service_at


class Remote(service_pb2_grpc.GRPCInferenceServiceServicer):
    """What it does depends on the model's name."""

    def __init__(self):
        self.calls = queue.Queue()  # (request, metadata, seconds left)
        self.has_ended = threading.Event()

    def ModelInfer(self, request, context):
        context.add_callback(self.has_ended.set)
        self.calls.put((request, list(context.invocation_metadata()), context.time_remaining()))
        if request.model_name.isupper():
            context.abort(grpc.StatusCode[request.model_name], "it said no")
        if request.model_name == "slow":
            self.has_ended.wait(30)
        response = service_pb2.ModelInferResponse(model_name=request.model_name)
        output = response.outputs.add(name="Y", datatype="INT32", shape=[1])
        if request.model_name != "broken":
            output.contents.int_contents.append(request.raw_input_contents[0][0] + 1)
        return response


@contextlib.contextmanager
def serving(port=0, credentials=None):
    remote, server = Remote(), grpc.server(ThreadPoolExecutor(4))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(remote, server)
    if credentials is None:
        remote.port = server.add_insecure_port(f"127.0.0.1:{port}")
    else:
        remote.port = server.add_secure_port(f"127.0.0.1:{port}", credentials)
    remote.url = f"grpc://127.0.0.1:{remote.port}"
    server.start()
    try:
        yield remote
    finally:
        server.stop(None).wait()


@pytest.fixture
def remote():
    with serving() as running:
        yield running


@pytest.fixture(scope="module")
def packet():
    blank = Packet(Engine(16 << 20, print), Context().replace(id="7"))
    return blank.replace(tensors=[Tensor("X", "UINT8", [1], b"\x04")], outputs=["Y"])


def infer(url, packet, *arguments, **options):
    return uvloop.run(service_at(url).infer(packet, *arguments, **options))


def test_the_model_gets_the_tensors_the_headers_and_the_deadline(remote, packet, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_ports(1)[0]}")  # which is not used
    headers = [(b"X-User", b"ann"), (b"x-odd", b"\xff"), (b"content-type", b"a/b"), (b"te", b"x")]

    answer = infer(f"{remote.url}/add%20one/2", packet, headers, timeout_s=100)

    request, metadata, seconds = remote.calls.get()
    assert (request.model_name, request.model_version, request.id) == ("add one", "2", "7")
    assert [output.name for output in request.outputs] == ["Y"]
    assert [tuple(entry) for entry in metadata if entry.key != "user-agent"] == [("x-user", "ann")]
    assert seconds < 102
    assert [(one.name, bytes(one.data)) for one in answer.tensors] == [("Y", b"\x05\0\0\0")]


@pytest.mark.parametrize("code", [Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.UNAVAILABLE])
def test_the_remotes_own_error_is_a_failed_packet(remote, packet, code):
    answer = infer(f"{remote.url}/{code.name}", packet)

    assert (answer.code, answer.message, answer.tensors) == (code, "it said no", [])


def test_a_reply_that_is_not_valid_is_a_fault(remote, packet):
    with pytest.raises(Error, match=r"UNAVAILABLE.*output 'Y': expected 1 elements"):
        infer(f"{remote.url}/broken", packet)


def test_a_deadline_is_a_fault(remote, packet):
    with pytest.raises(Error, match=r"DEADLINE_EXCEEDED.*/slow did not answer"):
        infer(f"{remote.url}/slow", packet, timeout_s=0.05)


def test_a_cancel_reaches_the_remote(remote, packet):
    async def run():
        call = asyncio.create_task(service_at(f"{remote.url}/slow").infer(packet))
        await asyncio.to_thread(remote.calls.get)
        call.cancel()
        return await asyncio.to_thread(remote.has_ended.wait, 20)

    assert uvloop.run(run())


def test_a_call_whose_connection_is_lost_is_not_sent_again(remote, packet):
    async def run():
        writers = []

        async def pump(reader, writer):
            writers.append(writer)
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    writer.write(data)

        async def relay(reader, writer):
            back, onward = await asyncio.open_connection("127.0.0.1", remote.port)
            await asyncio.gather(pump(reader, onward), pump(back, writer))

        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        service = service_at(f"grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}/slow")
        call = asyncio.create_task(service.infer(packet))
        await asyncio.to_thread(remote.calls.get)
        for writer in writers:
            writer.transport.abort()
        try:
            code = (await call).code  # grpcio may end the call before it reports the channel down
        except Error as error:
            code = error.args[0]
        assert code is Code.UNAVAILABLE
        server.close()

    uvloop.run(run())
    assert remote.calls.empty()


def test_a_dead_remote_is_a_fault_until_it_is_back(packet, monkeypatch):
    monkeypatch.setattr(grpc_service, "IDLE_S", 0.01)  # so the channel is closed and opened too
    (port,) = free_ports(1)

    async def run():
        service = service_at(f"grpc://127.0.0.1:{port}/m")
        with pytest.raises(Error, match=rf"UNAVAILABLE.*grpc://127.0.0.1:{port}/m failed"):
            await service.infer(packet)
        with serving(port):
            await asyncio.sleep(0.05)
            return await service.infer(packet)

    assert uvloop.run(run()).code == Code.OK


def test_grpcs_checks_the_certificate(tmp_path, packet, monkeypatch):
    certificate, key = self_signed(tmp_path)
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    with serving(credentials=credentials) as remote:
        with pytest.raises(Error, match="UNAVAILABLE"):
            infer(f"grpcs://localhost:{remote.port}/untrusted", packet)

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert infer(f"grpcs://localhost:{remote.port}/trusted", packet).code == Code.OK
