"""The flags that say who may use an endpoint: TLS, and keys for groups of calls."""

from __future__ import annotations

import enum
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_GRPC_HEADER_PREFIX = "triton-grpc-protocol-"
_MAX_FILE_BYTES = 64 << 10


class Api(enum.Flag):
    """The groups of calls that can be restricted. A call in several needs the key of each."""

    NONE = 0  # a route that serves a fixed file
    HEALTH = enum.auto()
    METADATA = enum.auto()
    INFERENCE = enum.auto()
    SHARED_MEMORY = enum.auto()
    MODEL_CONFIG = enum.auto()
    MODEL_REPOSITORY = enum.auto()
    STATISTICS = enum.auto()
    TRACE = enum.auto()
    LOGGING = enum.auto()
    PIPELINE_RESULTS = enum.auto()  # of every caller; closed unless it has a key


API_NAMES = {name.lower().replace("_", "-"): api for name, api in Api.__members__.items() if api}


@dataclass(frozen=True)
class Restriction:
    apis: Api
    header: str
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files."""

    certificate: str
    key: str
    client_authorities: str | None = None  # None asks clients for no certificate


def grpc_restriction(text: str) -> Restriction:
    """With the header as HTTP would name it."""
    restriction = http_restriction(text)
    as_metadata(restriction)
    return restriction


def as_metadata(restriction: Restriction) -> Restriction:
    """gRPC's names are in lower case, and one that ends in -bin does not carry text."""
    name = _GRPC_HEADER_PREFIX + restriction.header.lower()
    if not re.fullmatch(r"[\w.-]+(?<!-bin)", name):
        raise ValueError("KEY, in APIS:KEY=VALUE, cannot name gRPC's text metadata; try admin-key")
    if not restriction.secret.isascii():
        raise ValueError("VALUE must be ASCII, as gRPC's metadata is")
    return Restriction(restriction.apis, name, restriction.secret)


def restrictions_in_file(path: str) -> list[Restriction]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError(f"{path} is longer than the limit of {_MAX_FILE_BYTES} bytes")
        lines = [line.strip() for line in content.decode("utf-8-sig").split("\n")]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8") from None
    found = []
    for number, line in enumerate(lines, 1):
        try:
            if line and not line.startswith("#"):
                found.append(http_restriction(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not found:
        raise ValueError(f"{path} has no key; expected APIS:KEY=VALUE on each line")
    return found


def http_restriction(text: str) -> Restriction:
    """No error quotes the text, since any part of a mistyped one may be the secret."""
    names, _, rest = text.partition(":")
    key, _, secret = rest.partition("=")
    if not (key and secret):
        raise ValueError("expected APIS:KEY=VALUE, such as model-repository,trace:admin-key=SECRET")
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", key, re.ASCII):
        raise ValueError("KEY, in APIS:KEY=VALUE, cannot name a text header; try admin-key")
    if secret != secret.strip() or not secret.isprintable():
        raise ValueError("VALUE has a control character or an outer space, which no header carries")
    apis = Api.NONE
    for place, name in enumerate(names.split(","), 1):
        if name not in API_NAMES:
            raise ValueError(f"name {place} before the ':' is not one of {', '.join(API_NAMES)}")
        apis |= API_NAMES[name]
    return Restriction(apis, key, os.fsencode(secret))
