"""Turns a connection's bytes into requests, within the limits on their size."""

from __future__ import annotations

from collections import deque
from typing import NoReturn

import httptools

from pyruntime._core import Error
from pyruntime.frontends.http.messages import (
    Intake,
    KnownHead,
    Reply,
    Request,
    error_reply,
    failure_reply,
    quoted,
    too_large_reply,
)
from pyruntime.frontends.http.reservations import MAX_UNRESERVED_BYTES, reserve_body

MAX_HEAD_BYTES = 64 << 10  # the URL and the headers together

_MAX_KNOWN_HEADS = 1024
_MAX_KNOWN_HEAD_BYTES = 1024

_HEAD_TOO_LARGE = error_reply(
    431, f"the URL and headers are longer than the limit of {MAX_HEAD_BYTES} bytes"
)


class _StopParsing(Exception):  # httptools has no other way to stop in the middle of its input
    pass


class RequestReader:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, requests: deque[Request], intake: Intake) -> None:
        self.expects_continue = False  # the client waits for a go-ahead to send its body
        self.is_done = False  # the last request has been read
        self.has_begun = False  # on a request that is not yet whole
        self.body_to_come = 0  # as far as its Content-Length says, if it is large
        self._requests = requests
        self._engine = intake.engine
        self._max_body_bytes = intake.max_body_bytes
        self._forward_pattern = intake.forward_pattern
        self._refusal = intake.refusal
        self._known_heads = intake.known_heads
        self._parser = httptools.HttpRequestParser(self)
        self._request = Request()
        self._is_last = False
        self._is_skipping = False  # the body of a request that has been refused
        self._head_bytes = 0
        self._bytes_without_progress = 0

    @property
    def arriving(self) -> Request | None:
        """The request that has begun, and is not yet whole."""
        return self._request if self.has_begun else None

    def feed(self, data: bytes) -> None:
        """Appends each whole request. One that cannot be read is the last, and has a `refusal`.

        Clients send the same heads again and again, so a read that is exactly a head seen before
        and its body skips the parser.
        """
        if self.has_begun or self._is_skipping or self.is_done or len(data) > MAX_UNRESERVED_BYTES:
            self._feed_parser(data)
            return
        head, blank_line, body = data.partition(b"\r\n\r\n")
        if blank_line and (known := self._known_heads.get(head)):
            method, url, headers, forwarded, body_size = known
            if len(body) == body_size:
                request = Request(method, url, headers.copy(), bytearray(body), forwarded, True)
                self._requests.append(request)
                self._bytes_without_progress = 0
                return
        before = len(self._requests)
        self._feed_parser(data)
        if blank_line and len(self._requests) == before + 1 and not self.has_begun:
            self._remember(head, body, self._requests[-1])

    def _remember(self, head: bytes, body: bytes, request: Request) -> None:
        is_plain = request.keeps_alive and request.takes_chunks and not request.replaced
        # The body must be just what followed the head, and only because of its stated length.
        is_whole = request.body == body and _declared_size(request.headers) == len(body)
        is_whole = is_whole and head.startswith(request.method) and not body.isspace()
        if is_plain and is_whole and not request.refusal and len(head) <= _MAX_KNOWN_HEAD_BYTES:
            if len(self._known_heads) == _MAX_KNOWN_HEADS:
                self._known_heads.clear()
            self._known_heads[head] = KnownHead(
                request.method, request.url, request.headers.copy(), request.forwarded, len(body)
            )

    def _feed_parser(self, data: bytes) -> None:
        # httptools gathers a header line before we see it, so an endless one is caught here.
        self._bytes_without_progress += len(data)
        while data and not self.is_done:
            data = self._parse(data)
        if self._bytes_without_progress > MAX_HEAD_BYTES:
            self.give_up(_HEAD_TOO_LARGE)

    def stop(self) -> None:
        """Reads no request after the one that has begun."""
        self._is_last = True
        if not self.has_begun:
            self.is_done = True

    def give_up(self, reply: Reply) -> None:
        """Answers the request that has begun, and reads no more."""
        if not self.is_done:
            self._hand_over(Request(self._request.method, refusal=reply))

    def close(self) -> None:
        del self._parser  # it refers back to us, which would keep a part-read body until a full GC
        self._request = Request()

    def _parse(self, data: bytes) -> bytes:
        """Returns what remains to be parsed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserCallbackError:
            if not self.is_done:
                raise
        except httptools.HttpParserError as error:
            self.give_up(error_reply(400, f"the request is not valid HTTP/1.1: {error}"))
        return b""

    def _decline_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2, and httptools then skips the body.

        Returns the head without the offer, to be parsed again.
        """
        request = self._request
        if request.headers.pop(b"upgrade", None) is None:
            self.give_up(error_reply(405, f"method {quoted(request.method)} is not allowed"))
        self._parser = httptools.HttpRequestParser(self)
        request.url, url = b"", request.url  # it keeps the headers that it has
        lines = [b"%b: %b\r\n" % header for header in request.headers.items()]
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, url, b"".join(lines))

    def on_message_begin(self) -> None:
        if self.is_done:
            raise _StopParsing
        self.has_begun = True
        self._head_bytes = 0

    def on_url(self, piece: bytes) -> None:
        self._request.url += piece
        self._head_bytes += len(piece)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + len(b": \r\n")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._abandon(_HEAD_TOO_LARGE)
        request = self._request
        if request.method:  # a trailer, which a proxy that filters headers may pass
            return
        if (lowered := name.lower()) in request.headers:
            request.replaced = request.replaced or []
            request.replaced.append((lowered, request.headers[lowered]))
        request.headers[lowered] = value
        if self._forward_pattern is not None and self._forward_pattern.search(name.decode()):
            request.forwarded += ((name, value.rstrip()),)

    def on_headers_complete(self) -> None:
        self._bytes_without_progress = 0
        self._request.method = self._parser.get_method()
        self._request.takes_chunks = self._parser.get_http_version() == "1.1"
        headers = self._request.headers
        if self._head_bytes > MAX_HEAD_BYTES:
            self._abandon(_HEAD_TOO_LARGE)
        if (size := _declared_size(headers)) > self._max_body_bytes:
            self._abandon(too_large_reply(f"the body of {size} bytes", self._max_body_bytes))
        if b"expect" in headers:
            self.expects_continue = headers[b"expect"].strip().lower() == b"100-continue"
        if self._parser.should_upgrade():  # the head will be parsed again
            return
        if size > MAX_UNRESERVED_BYTES:
            self.body_to_come = size
        if (refusal := self._refusal(self._request)) is not None:
            self._refuse(refusal)
        elif size > MAX_UNRESERVED_BYTES:
            self._reservation(size)

    def on_body(self, piece: bytes) -> None:
        self._bytes_without_progress = 0
        if self.body_to_come:
            self.body_to_come -= len(piece)
        if self._is_skipping:
            return
        body = self._request.body
        if (size := len(body) + len(piece)) > self._max_body_bytes:
            self._abandon(too_large_reply("the body", self._max_body_bytes))
        body += piece
        if size > MAX_UNRESERVED_BYTES and size > self._request.reserved_bytes:  # it is chunked
            self._reservation(size)

    def on_message_complete(self) -> None:
        self._bytes_without_progress = 0
        if self._is_skipping:
            self._is_skipping, self._request = False, Request()
        elif not self._parser.should_upgrade():
            self._request.keeps_alive = self._parser.should_keep_alive() and not self._is_last
            self._hand_over(self._request)

    def _reservation(self, size: int) -> None:
        try:
            reserve_body(self._engine, self._request, size)
        except Error as error:
            self._refuse(failure_reply(error))

    def _refuse(self, reply: Reply) -> None:
        """Answers the request that has begun, and drops the rest of its body as it comes."""
        # A client that waits for a go-ahead may or may not send its body after this.
        if self.expects_continue or self._is_last or not self._parser.should_keep_alive():
            self._abandon(reply)
        self._hand_over(Request(self._request.method, refusal=reply, keeps_alive=True))
        self._is_skipping = True

    def _hand_over(self, request: Request) -> None:
        self._requests.append(request)
        self._request = Request()
        self.has_begun = False
        self.expects_continue = False
        self.is_done = not request.keeps_alive

    def _abandon(self, reply: Reply) -> NoReturn:
        self.give_up(reply)
        raise _StopParsing


def _declared_size(headers: dict[bytes, bytes]) -> int:
    # The parser has checked the digits. `int` refuses thousands of them, even if they are zeros.
    return int(headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
