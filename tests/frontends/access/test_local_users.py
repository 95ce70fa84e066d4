"""A user of the host reaches, through the server, only the shared memory that is theirs to open."""

import contextlib
import os
import pwd
import select
import socket
import socketserver
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import serve, write_expression
from tritonclient.utils import InferenceServerException
from wire import connect, fetch, post

from pyruntime._core import Error, SharedRegions

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can stand in for another user")

STRANGER = pwd.getpwnam("nobody")
VALUE = np.float32([7]).tobytes()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_expression(models, "inc", "x + 1")
    with serve(models) as native, serve(models, "--grpc-transport=grpcio") as grpcio:
        yield {"http": native.http, "grpc": native.grpc, "grpcio": grpcio.grpc}


@contextlib.contextmanager
def relay_of_stranger(address):
    """An address whose connections go on to `address`, by sockets that belong to another user."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with connect(address) as onward, contextlib.suppress(OSError):
                os.fchown(onward.fileno(), STRANGER.pw_uid, -1)
                other = {onward: self.request, self.request: onward}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


@pytest.fixture(params=["http", "grpc", "grpcio"])
def clients(request, servers):
    """The module, a client of the server's own user, and one of another user."""
    module = tritonclient.http if request.param == "http" else tritonclient.grpc
    with (
        relay_of_stranger(servers[request.param]) as relayed,
        module.InferenceServerClient(servers[request.param]) as own,
        module.InferenceServerClient(relayed) as stranger,
    ):
        yield module, own, stranger
        own.unregister_system_shared_memory()
        stranger.unregister_system_shared_memory()


@pytest.fixture
def path():
    with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="pyruntime-test-") as file:
        Path(file.name).write_bytes(VALUE)
        yield Path(file.name)


def add_one_in_place(module, client, region):
    source, target = module.InferInput("X", [1], "FP32"), module.InferRequestedOutput("Y")
    source.set_shared_memory(region, 4)
    target.set_shared_memory(region, 4)
    client.infer("inc", [source], outputs=[target])


def test_a_user_registers_only_what_they_could_open(clients, path):
    module, _, stranger = clients
    user, group = STRANGER.pw_uid, STRANGER.pw_gid
    for owners, mode in (((0, 0), 0o600), ((0, 0), 0o664), ((0, group), 0o646)):
        os.chown(path, *owners)
        path.chmod(mode)
        with pytest.raises(InferenceServerException, match=f"user {user}, may not read and write"):
            stranger.register_system_shared_memory("r", path.name, 4)
    for owners, mode in (((user, 0), 0o600), ((0, group), 0o660), ((0, 0), 0o666)):
        os.chown(path, *owners)
        path.chmod(mode)
        stranger.register_system_shared_memory("r", path.name, 4)
        add_one_in_place(module, stranger, "r")
        stranger.unregister_system_shared_memory("r")
    assert np.fromfile(path, np.float32) == [10]


def test_a_user_neither_sees_uses_nor_removes_anothers_region(clients, path):
    module, own, stranger = clients
    own.register_system_shared_memory("r", path.name, 4)

    assert path.name not in str(stranger.get_system_shared_memory_status())
    with pytest.raises(InferenceServerException, match="Unable to find shared memory region"):
        add_one_in_place(module, stranger, "r")
    stranger.unregister_system_shared_memory()

    add_one_in_place(module, own, "r")
    assert np.fromfile(path, np.float32) == [8]


def test_a_client_that_closes_at_once_does_not_pass_for_root(servers, path):
    """The kernel gives a closed socket's user as 0."""
    body = b'{"key": "%b", "byte_size": 4}' % path.name.encode()
    for _ in range(20):
        with connect(servers["http"]) as connection:
            os.fchown(connection.fileno(), STRANGER.pw_uid, -1)
            connection.sendall(post("/v2/systemsharedmemory/region/r/register", body))
    assert fetch(servers["http"], "/v2/systemsharedmemory/status").json() == []


@pytest.mark.parametrize(("client", "listener"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1")])
def test_a_client_with_no_socket_here_is_trusted_only_on_a_port_that_was_opened(
    path, client, listener
):
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        ends = (client, unconnected.getsockname()[1]), (listener, 1)
        regions = SharedRegions()
        with pytest.raises(Error, match="cannot tell which user"):
            regions.for_client(*ends, False).add("r", path.name, 0, 4)
        regions.for_client(*ends, True).add("r", path.name, 0, 4)
    assert regions.describe() == [("r", path.name, 0, 4)]
