"""Parses a remote step's URL, and holds the limits and errors that HTTP and gRPC share."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote_to_bytes, urlsplit

from pyruntime._core import Code, Error

MAX_REPLY_BYTES = 256 << 20  # as sent, and again once it is decompressed

Headers = Sequence[tuple[bytes, bytes]]

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 80, "grpcs": 443}
_HOST = re.compile(r"[\w.-]+|[0-9a-f:.]+", re.ASCII)
_KEPT_IN_URLS = "%/?:@!$&'()*+,;=[]"
# These are about one connection, or about the bytes as a client sent them to us.
_NOT_FORWARDED = re.compile(
    rb"host|connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|http2-settings"
    rb"|expect|content-length|content-encoding|accept-encoding|grpc-.*"
)


@dataclass(frozen=True)
class ServiceAddress:
    scheme: str
    host: str
    port: int
    target: str  # the path and the query, percent-encoded
    authorization: bytes = b""  # from the URL's user and password

    @property
    def is_secure(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def authority(self) -> str:
        is_usual = self.port == _DEFAULT_PORTS[self.scheme]
        return self.bracketed_host if is_usual else f"{self.bracketed_host}:{self.port}"

    def __str__(self) -> str:
        """Clients see this in errors, so it has neither the password nor the query."""
        return f"{self.scheme}://{self.authority}{self.target.partition('?')[0]}"

    def unreachable(self, problem: object) -> Error:
        return Error(Code.UNAVAILABLE, f"the call to {self} failed: {problem}")

    def timed_out(self, timeout_s: float) -> Error:
        return Error(Code.DEADLINE_EXCEEDED, f"{self} did not answer in {max(timeout_s, 0):.3g} s")

    def forwarded_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        """Those of `headers` that mean something to the service, and the URL's credentials."""
        lowered = ((name.lower(), value.strip()) for name, value in headers)
        kept = [header for header in lowered if not _NOT_FORWARDED.fullmatch(header[0])]
        if self.authorization and all(name != b"authorization" for name, _ in kept):
            kept.append((b"authorization", self.authorization))
        return kept


def parse_url(url: str) -> ServiceAddress:
    """Raises ValueError, which clients may see."""
    is_secret = "@" in url  # in a broken URL, there is no telling where a password ends
    shown = "its text, which may hold a password," if is_secret else repr(url.partition("?")[0])
    try:
        parts = urlsplit(url.strip())
        port, host = parts.port, (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        why = "check its port, and percent-encode its password" if is_secret else error
        raise ValueError(f"{shown} is not a valid URL: {why}") from None
    if parts.scheme not in _DEFAULT_PORTS or not _HOST.fullmatch(host) or port == 0:
        raise ValueError(
            f"{shown} is not a service's URL; expected http://HOST[:PORT]/PATH or "
            "grpc://HOST:PORT/MODEL, or https or grpcs for TLS"
        )
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    authorization = b""
    if parts.username is not None:
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        authorization = b"Basic " + base64.b64encode(credentials)
    port = port or _DEFAULT_PORTS[parts.scheme]
    return ServiceAddress(parts.scheme, host, port, quote(target, _KEPT_IN_URLS), authorization)
