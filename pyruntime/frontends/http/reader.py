"""Parses a connection's bytes into requests.

A request that is too large, lacks a key, or does not fit in memory is refused here, before its body
is stored.
"""

import re
from collections import deque
from typing import NoReturn

import httptools

from pyruntime._core import MAX_UNRESERVED_HTTP_BYTES, Error, parse_simple_http_request
from pyruntime.frontends.http.messages import (
    HttpSettings,
    Reply,
    Request,
    admit_body,
    error_reply,
    failure_reply,
    quoted,
    too_large_reply,
)

MAX_HEAD_BYTES = 64 << 10  # the URL and the headers together
# A head is measured only once this much has been fed, which spares nearly every request the work.
_MEASURE_HEAD_AFTER_BYTES = MAX_HEAD_BYTES // 2

_HEAD_TOO_LARGE = error_reply(
    431, f"the URL and headers are longer than the limit of {MAX_HEAD_BYTES} bytes"
)


class _StopParsing(Exception):  # httptools has no other way to stop in the middle of its input
    pass


class RequestReader:
    """The `on_` methods are httptools' callbacks."""

    def __init__(self, requests: deque[Request], settings: HttpSettings) -> None:
        self.expects_continue = False  # the client waits for "100 Continue" to send its body
        self.is_done = False  # the last request has been read
        self.has_begun = False  # a request has begun, and is not yet whole
        self.body_to_come = 0  # as far as its Content-Length says, if it is large
        self._requests = requests
        self._engine = settings.engine
        self._max_body_bytes = settings.max_body_bytes
        self._forward_pattern = settings.forward_pattern
        self._refusal = settings.refusal
        # A read of this size breaks no limit, and needs no reservation. The fast path does not keep
        # the spelling of headers' names, which forwarding needs.
        simple_bytes = min(settings.max_body_bytes, MAX_UNRESERVED_HTTP_BYTES)
        self._max_simple_bytes = simple_bytes if settings.forward_pattern is None else 0
        self._parser = httptools.HttpRequestParser(self)
        self._request = Request()
        self._fields: list[tuple[bytes, bytes]] = []  # its headers and trailers, as sent
        self._is_last = False
        self._is_skipping = False  # the body of a request that has been refused
        self._bytes_without_progress = 0

    @property
    def arriving(self) -> Request | None:
        """The request that has begun, and is not yet whole."""
        return self._request if self.has_begun else None

    def has_blocked_others(self) -> bool:
        """Whether others have been short of the memory that the arriving request has reserved."""
        reservation = self._request.reservation
        return reservation is not None and reservation.has_blocked_others()

    def feed(self, data: bytes) -> None:
        """Appends each whole request to the queue, and each refused one with its `refusal`.

        `data` has at most BULK_READ_BYTES, or else at most `body_to_come`.
        """
        if (
            len(data) <= self._max_simple_bytes
            and not (self.has_begun or self._is_skipping or self.is_done)
            and (parts := parse_simple_http_request(data)) is not None
        ):
            request = Request(*parts)
            refusal = self._refusal(request)
            self._requests.append(Request(request.method, refusal=refusal) if refusal else request)
            self._bytes_without_progress = 0
            return
        # httptools gathers a header line before we see it, so an endless one is caught here.
        self._bytes_without_progress += len(data)
        while data and not self.is_done:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError:
                if not self.is_done:
                    raise
            except httptools.HttpParserError as error:
                self.give_up(error_reply(400, f"the request is not valid HTTP/1.1: {error}"))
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
            self._hand_over(Request(self._request.method, refusal=reply, keeps_alive=False))

    def close(self) -> None:
        del self._parser  # it refers back to us, which would keep a part-read body until a full GC
        self._request = Request()

    def _decline_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer HTTP/2, and httptools then skips the body.

        Returns the head without the offer, to be parsed again.
        """
        request = self._request
        if b"upgrade" not in request.headers:
            self.give_up(error_reply(405, f"method {quoted(request.method)} is not allowed"))
        lines = [b"%b: %b\r\n" % one for one in self._fields if one[0].lower() != b"upgrade"]
        self._parser = httptools.HttpRequestParser(self)
        self._request, self._fields = Request(), []
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.url, b"".join(lines))

    def on_message_begin(self) -> None:
        if self.is_done:
            raise _StopParsing
        self.has_begun = True

    def on_url(self, piece: bytes) -> None:
        self._request.url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        """Trailers come later, and are ignored: a proxy that filters headers may let them pass."""
        parser, request = self._parser, self._request
        request.method = parser.get_method()
        request.takes_chunks = parser.get_http_version() == "1.1"
        if self._bytes_without_progress > _MEASURE_HEAD_AFTER_BYTES:
            self._check_head_size()
        self._bytes_without_progress = 0

        headers = request.headers
        for name, value in self._fields:
            if (name := name.lower()) in headers:
                request.replaced = request.replaced or []
                request.replaced.append((name, headers[name]))
            headers[name] = value
        if self._forward_pattern is not None:
            request.forwarded = _matching(self._fields, self._forward_pattern)

        try:
            size = int(headers.get(b"content-length", 0))
        except ValueError:  # the parser has checked the digits, but there are thousands of zeros
            size = int(headers[b"content-length"].strip().lstrip(b"0") or 0)
        if size > self._max_body_bytes:
            self._abandon(too_large_reply(f"the body of {size} bytes", self._max_body_bytes))
        if b"expect" in headers:
            self.expects_continue = headers[b"expect"].strip().lower() == b"100-continue"
        if parser.should_upgrade():  # the head will be parsed again
            return
        if size > MAX_UNRESERVED_HTTP_BYTES:
            self.body_to_come = size
        if (refusal := self._refusal(request)) is not None:
            self._refuse(refusal)
        elif size > MAX_UNRESERVED_HTTP_BYTES:
            self._admit(size)

    def on_body(self, piece: bytes) -> None:
        self._bytes_without_progress = 0
        is_admitted = self.body_to_come != 0
        if is_admitted:
            self.body_to_come -= len(piece)
        if self._is_skipping:
            return
        body = self._request.body
        if (size := len(body) + len(piece)) > self._max_body_bytes:
            self._abandon(too_large_reply("the body", self._max_body_bytes))
        body += piece
        if size > MAX_UNRESERVED_HTTP_BYTES and not is_admitted:  # it is chunked
            self._admit(size)

    def on_message_complete(self) -> None:
        if b"transfer-encoding" in self._request.headers:  # trailers count toward the head's limit
            self._check_head_size()
        self._bytes_without_progress = 0
        if self._is_skipping:
            self._is_skipping, self._fields = False, []
        elif not self._parser.should_upgrade():
            self._request.keeps_alive = self._parser.should_keep_alive() and not self._is_last
            self._hand_over(self._request)

    def _check_head_size(self) -> None:
        sizes = (len(name) + len(value) + len(b": \r\n") for name, value in self._fields)
        if len(self._request.url) + sum(sizes) > MAX_HEAD_BYTES:
            self._abandon(_HEAD_TOO_LARGE)

    def _admit(self, size: int) -> None:
        try:
            admit_body(self._engine, self._request, size)
        except Error as error:
            self._refuse(failure_reply(error))

    def _refuse(self, reply: Reply) -> None:
        """Answers the request that has begun, and drops the rest of its body as it comes."""
        # A client that waits for "100 Continue" may or may not send its body after this.
        if self.expects_continue or self._is_last or not self._parser.should_keep_alive():
            self._abandon(reply)
        self._hand_over(Request(self._request.method, refusal=reply))
        self._is_skipping = True

    def _hand_over(self, request: Request) -> None:
        self._requests.append(request)
        self._request, self._fields = Request(), []
        self.has_begun = False
        self.expects_continue = False
        self.is_done = not request.keeps_alive

    def _abandon(self, reply: Reply) -> NoReturn:
        self.give_up(reply)
        raise _StopParsing


def _matching(
    fields: list[tuple[bytes, bytes]], pattern: re.Pattern[str]
) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((name, value.rstrip()) for name, value in fields if pattern.search(name.decode()))
