"""Remote steps over HTTP, against servers on loopback that send exactly the given bytes."""

import asyncio
import contextlib
import gzip
import re
import socket
import ssl
import threading
import zlib

import pytest
import uvloop
from certificates import self_signed
from harness import free_ports

from pyruntime._core import Code, Error
from pyruntime.graphs.remote import http_service, service_at

CLOSE = object()  # in a script, closes the connection


def reply(body=b"ok", status=200, *headers):
    lines = [b"HTTP/1.1 %d X" % status, b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join(lines) + b"\r\n\r\n" + body


class Mock:
    """Answers each request with its script's next entry, and then with the last one again.

    An entry is bytes, CLOSE, an event to wait for, or a list of those.
    """

    def __init__(self, script):
        self.script = list(script)
        self.requests = []  # (head, body)
        self.connections = 0
        self.arrivals = asyncio.Queue()
        self.departures = asyncio.Queue()

    async def serve(self, reader, writer):
        self.connections += 1
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while await self.answer(reader, writer):
                pass
        self.departures.put_nowait(None)

    async def answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        size = int(re.search(rb"content-length: (\d+)", head)[1])
        self.requests.append((head.decode(), await reader.readexactly(size)))
        self.arrivals.put_nowait(None)
        entry = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        for step in entry if isinstance(entry, list) else [entry]:
            if step is CLOSE:
                return False
            if isinstance(step, bytes):
                writer.write(step)
            else:
                await step.wait()
        return True


@contextlib.asynccontextmanager
async def mock(*script, tls=None):
    remote = Mock(script)
    server = await asyncio.start_server(remote.serve, "127.0.0.1", 0, ssl=tls, backlog=64)
    remote.port = server.sockets[0].getsockname()[1]
    remote.url = f"http://127.0.0.1:{remote.port}"
    remote.service = service_at(remote.url + "/predict")
    try:
        yield remote
    finally:
        server.close()


def on_loop(test):
    def run(**fixtures):
        uvloop.run(test(**fixtures))

    run.__wrapped__ = test  # for pytest, which reads the fixtures' names
    return run


async def fault(call, code=Code.UNAVAILABLE):
    with pytest.raises(Error) as caught:
        await call
    assert caught.value.args[0] == code
    return caught.value.args[1]


@on_loop
async def test_calls_share_one_connection_and_get_any_status():
    large = bytes(range(256)) * 4096
    async with mock(reply(b"a"), reply(b"no", 503), reply(large)) as remote:
        replies = [await remote.service.post(body) for body in (b"1", b"", large)]

    assert [(one.status, one.body) for one in replies] == [(200, b"a"), (503, b"no"), (200, large)]
    assert [body for _, body in remote.requests] == [b"1", b"", large]
    assert remote.connections == 1


@on_loop
async def test_servers_on_different_threads_share_no_connection():
    async def post(url):
        await service_at(url).post(b"", timeout_s=30)

    async with mock(reply()) as remote:
        url = remote.url + "/predict"
        await post(url)
        await asyncio.to_thread(uvloop.run, post(url))
        await post(url)
    assert remote.connections == 2


@on_loop
async def test_the_head_has_the_url_and_only_headers_that_are_the_services_business():
    headers = [
        (b"X-User", b"ann"),
        (b"x-user", b"bob"),
        (b"host", b"other"),
        (b"content-length", b"9"),
        (b"content-encoding", b"gzip"),
        (b"x-broken", b"a\r\nx-added: b"),
    ]
    async with mock(reply()) as remote:
        await service_at(f"http://me:p%40ss@localhost:{remote.port}/a b:go?x=1").post(b"", headers)
        await remote.service.post(b"", [(b"content-type", b"text/csv")])

    assert remote.requests[0][0].split("\r\n")[:-2] == [
        "POST /a%20b:go?x=1 HTTP/1.1",
        f"host: localhost:{remote.port}",
        "content-length: 0",
        "x-user: ann",
        "x-user: bob",
        "authorization: Basic bWU6cEBzcw==",
        "content-type: application/json",
    ]
    assert re.findall("content-type: (.*)\r", remote.requests[1][0]) == ["text/csv"]


TEXT = b"abc" * 50_000
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
FORMS = {
    "chunked": CHUNKED + b"3\r\nabc\r\n%x\r\n%b\r\n0\r\nA: b\r\n\r\n" % (len(TEXT) - 3, TEXT[3:]),
    "until closed": [b"HTTP/1.0 200 OK\r\n\r\n" + TEXT, CLOSE],
    "closing": [reply(TEXT, 200, b"Connection: close"), CLOSE],
    "gzip": reply(gzip.compress(TEXT), 200, b"Content-Encoding: gzip"),
    "deflate": reply(zlib.compress(TEXT), 200, b"Content-Encoding: deflate"),
    "after hints": b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + reply(TEXT),
    "with one too many": reply(TEXT) + reply(b"stray"),
}


@pytest.mark.parametrize("form", FORMS)
@on_loop
async def test_a_reply_reads_the_same_in_any_form(form):
    async with mock(FORMS[form]) as remote:
        for _ in range(2):
            answer = await remote.service.post(b"")

            assert (answer.status, answer.body) == (200, TEXT)


FAULTS = {
    "before a reply": CLOSE,
    "in the middle": [reply(b"abcdef")[:-2], CLOSE],
    "middle of the reply": [CHUNKED + b"1\r\na\r\n", CLOSE],
    "not valid HTTP": b"SSH-2.0\r\n",
    "expected gzip or deflate": reply(b"x", 200, b"Content-Encoding: br"),
    "does not match its Content-Encoding": reply(b"xyz", 200, b"Content-Encoding: gzip"),
    "headers are over": b"HTTP/1.1 200 OK\r\nA: " + b"a" * (2 << 20),
    "longer than": b"HTTP/1.1 200 OK\r\nContent-Length: 100001\r\n\r\n",
    "longer than the": CHUNKED + b"%x\r\n%b" % (len(TEXT), TEXT),
    "longer than the limit": FORMS["gzip"],
}


@pytest.mark.parametrize("problem", FAULTS)
@on_loop
async def test_a_bad_reply_is_a_fault_that_is_not_retried_and_does_not_last(problem, monkeypatch):
    monkeypatch.setattr(http_service, "MAX_REPLY_BYTES", 100_000)
    async with mock(FAULTS[problem], reply()) as remote:
        assert problem in await fault(remote.service.post(b""))
        assert (await remote.service.post(b"")).body == b"ok"
    assert len(remote.requests) == 2


@on_loop
async def test_a_call_that_may_have_arrived_is_not_sent_again():
    async with mock(reply(), CLOSE, reply()) as remote:
        await remote.service.post(b"1")
        assert "closed before a reply" in await fault(remote.service.post(b"2"))
    assert [body for _, body in remote.requests] == [b"1", b"2"]


@pytest.mark.parametrize("farewell", [b"", reply(b"", 408)])
@on_loop
async def test_a_connection_that_the_service_has_just_closed_is_not_used(farewell):
    """The close reaches the socket while the loop is busy, so no callback has told of it."""
    loop = asyncio.get_running_loop()

    async def answer(listener):
        connection, _ = await loop.sock_accept(listener)
        received = await loop.sock_recv(connection, 1000)
        connection.sendall(reply(received[-1:]))
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        service = service_at(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        for body in (b"1", b"2"):
            answering = asyncio.create_task(answer(listener))
            assert (await service.post(body)).body == body
            with await answering as connection:
                connection.sendall(farewell)


@on_loop
async def test_a_refused_connection_names_the_url_but_not_its_secrets():
    (port,) = free_ports(1)

    message = await fault(service_at(f"http://me:secret@127.0.0.1:{port}/a?key=secret").post(b""))

    assert f"http://127.0.0.1:{port}/a" in message
    assert "secret" not in message


@on_loop
async def test_a_deadline_and_a_cancel_both_close_the_connection():
    async with mock([]) as remote:
        call = asyncio.create_task(remote.service.post(b""))
        await remote.arrivals.get()
        call.cancel()
        await remote.departures.get()

        await fault(remote.service.post(b"", timeout_s=0.2), Code.DEADLINE_EXCEEDED)
        for _ in range(remote.connections - 1):
            await remote.departures.get()


@on_loop
async def test_connections_are_bounded_and_a_slow_service_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(http_service, "MAX_CONNECTIONS", 3)
    gate = asyncio.Event()
    async with mock([gate, reply()]) as slow, mock(reply()) as quick:
        calls = asyncio.gather(*(slow.service.post(b"") for _ in range(10)))
        for _ in range(3):
            await slow.arrivals.get()

        assert (await quick.service.post(b"")).status == 200
        gate.set()
        assert [one.body for one in await calls] == [b"ok"] * 10
    assert slow.connections == 3


@on_loop
async def test_an_idle_connection_is_closed(monkeypatch):
    monkeypatch.setattr(http_service, "IDLE_S", 0.01)
    async with mock(reply()) as remote:
        await remote.service.post(b"")
        await remote.departures.get()

        assert (await remote.service.post(b"")).status == 200


@on_loop
async def test_names_that_hang_in_dns_hold_up_no_other(monkeypatch):
    released, lookups, real = threading.Event(), [], socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if not host.endswith(".invalid"):
            return real(host, *arguments, **options)
        lookups.append(host)
        released.wait()
        raise socket.gaierror("no such name")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    async with mock(reply()) as remote:
        dead = [service_at(f"http://dead{i % 40}.invalid/") for i in range(80)]
        calls = asyncio.gather(*(fault(service.post(b"")) for service in dead))
        await asyncio.sleep(0)
        try:
            assert (await remote.service.post(b"")).status == 200
        finally:
            released.set()
        assert all("no such name" in message for message in await calls)
    assert len(lookups) == 40


@on_loop
async def test_a_redirect_is_followed_only_on_the_same_server():
    async with mock(reply()) as other:
        moved = reply(b"", 307, b"Location: predict/")
        away = reply(b"", 307, b"Location: %b/" % other.url.encode())
        async with mock(moved, reply(), away, moved) as remote:
            assert (await remote.service.post(b"x")).status == 200
            assert (await remote.service.post(b"x")).status == 307
            assert "redirected more than" in await fault(remote.service.post(b"x"))

    assert remote.requests[1][0].startswith("POST /predict/ ")
    assert remote.requests[1][1] == b"x"
    assert other.connections == 0


@on_loop
async def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    async with mock(reply()) as proxy, mock(reply()) as remote:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False)
        await remote.service.post(b"")

    assert (proxy.connections, remote.connections) == (0, 1)


@on_loop
async def test_https_checks_the_certificate_and_its_name(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    async with mock(reply(), tls=tls) as remote:
        service = service_at(f"https://localhost:{remote.port}/")
        assert "certificate" in await fault(service.post(b""))

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        http_service._tls_context.cache_clear()
        assert [(await service.post(b"")).body for _ in range(2)] == [b"ok", b"ok"]
        assert "mismatch" in await fault(service_at(f"https://127.0.0.1:{remote.port}").post(b""))
    http_service._tls_context.cache_clear()
    assert remote.connections == 1


@pytest.mark.parametrize(
    "url",
    [
        "",
        "host/path",
        "file:///a",
        "http://",
        "http://a b/",
        "http://a:port/",
        "http://a:0/",
        "http://a..b/",
        "grpc://a:1",
        "grpc://a:1/v2/models/m/infer",
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match=r"expected|not a valid URL"):
        service_at(url)


@pytest.mark.parametrize(
    "url", ["htp://a/b?key=secret", "me:secret@a/b", "http://me:secret#1@a/b", "htp://a?@&secret"]
)
def test_the_refusal_of_a_url_shows_none_of_its_secrets(url):
    with pytest.raises(ValueError, match="is not a") as refusal:
        service_at(url)
    assert "secret" not in str(refusal.value)
