"""Who may use an endpoint: its TLS files and its restricted APIs, as the flags give them."""

import enum
import itertools
import os
import re
from dataclasses import dataclass, field, replace

from pyruntime.common.text_files import read_small_text
from pyruntime.options.flag_parser import ParsedFlags, UsageError

_GRPC_HEADER_PREFIX = "triton-grpc-protocol-"
_MAX_FILE_BYTES = 64 << 10
_HTTP_ENDPOINTS = ("http", "metrics", "sagemaker", "vertex-ai")  # they share the --http-* files
TLS_FILES = ("server-cert", "server-key", "root-cert")
_HTTP_KEYS, _GRPC_KEYS = "http-restricted-api", "grpc-restricted-protocol"
_FILE_OF_KEYS = "restricted-api-file"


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
    """Checks that gRPC can carry the key, but keeps the header as HTTP would name it."""
    restriction = http_restriction(text)
    _as_metadata(restriction)
    return restriction


def _as_metadata(restriction: Restriction) -> Restriction:
    """gRPC's names are in lower case, and one that ends in -bin does not carry text."""
    name = _GRPC_HEADER_PREFIX + restriction.header.lower()
    if not re.fullmatch(r"[\w.-]+(?<!-bin)", name):
        raise ValueError("KEY, in APIS:KEY=VALUE, cannot name gRPC's text metadata; try admin-key")
    if not restriction.secret.isascii():
        raise ValueError("VALUE must be ASCII, as gRPC's metadata is")
    return replace(restriction, header=name)


def restrictions_in_file(path: str) -> list[Restriction]:
    try:
        if (text := read_small_text(path, _MAX_FILE_BYTES)) is None:
            raise ValueError(f"{path} is longer than the limit of {_MAX_FILE_BYTES} bytes")
        lines = [line.strip() for line in text.split("\n")]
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
    for position, name in enumerate(names.split(","), 1):
        if name not in API_NAMES:
            raise ValueError(f"name {position} before the ':' is not one of {', '.join(API_NAMES)}")
        apis |= API_NAMES[name]
    return Restriction(apis, key, os.fsencode(secret))


def tls(flags: ParsedFlags, endpoint: str) -> Tls | None:
    names = _tls_file_flags(flags, endpoint)
    if missing := [f"--{flag}" for flag in names if not flags.last(flag)]:
        raise UsageError(f"TLS on the {endpoint} port needs {' and '.join(missing)}")
    return Tls(*map(flags.last, names)) if names else None


def unused_tls_flags(flags: ParsedFlags) -> list[str]:
    """The flags of TLS files that no port uses. Raises UsageError if --*-use-ssl was forgotten."""
    read = {flag for one in (*_HTTP_ENDPOINTS, "grpc") for flag in _tls_file_flags(flags, one)}
    names = (f"{protocol}-{file}" for protocol in ("http", "grpc") for file in TLS_FILES)
    unread = [flag for flag in names if flags.last(flag) and flag not in read]
    for flag in unread:
        protocol = flag.partition("-")[0]
        if not any(flags.all(f"{protocol}-use-ssl{kind}") for kind in ("", "-mutual")):
            raise UsageError(
                f"--{flag} is given, but the port would be plain; add --{protocol}-use-ssl=true, "
                "or =false if that is meant"
            )
    return [f"--{flag}" for flag in unread]


def restrictions(flags: ParsedFlags, endpoint: str) -> tuple[Restriction, ...]:
    """An API that has a key only for the other protocol needs that key here too."""
    if endpoint == "metrics":  # as in Triton
        return ()
    own, other = (_GRPC_KEYS, _HTTP_KEYS) if endpoint == "grpc" else (_HTTP_KEYS, _GRPC_KEYS)
    found = [(own, one) for one in flags.all(own)]
    found += [(_FILE_OF_KEYS, one) for file in flags.all(_FILE_OF_KEYS) for one in file]
    unrestricted = ~Api.NONE
    for _, one in found:
        unrestricted &= ~one.apis
    for one in flags.all(other):
        if apis := one.apis & unrestricted:
            found.append((other, replace(one, apis=apis)))
    for (flag, one), (next_flag, next_one) in itertools.combinations(found, 2):
        if problem := _conflict(one, next_one):
            raise UsageError(f"--{' and --'.join(dict.fromkeys((flag, next_flag)))}: {problem}")
    return tuple(_for_grpc(flag, one) if endpoint == "grpc" else one for flag, one in found)


def _conflict(one: Restriction, other: Restriction) -> str:
    if twice := [name for name, api in API_NAMES.items() if api & one.apis & other.apis]:
        return f"'{twice[0]}' is given twice; an API has one key"
    if one.header.lower() == other.header.lower() and one.secret != other.secret:
        return f"'{one.header}' is given two values, and a request has one; use two names"
    return ""


def _for_grpc(flag: str, restriction: Restriction) -> Restriction:
    try:
        return _as_metadata(restriction)
    except ValueError as error:
        raise UsageError(f"--{flag} restricts gRPC too, and {error}") from None


def _tls_file_flags(flags: ParsedFlags, endpoint: str) -> list[str]:
    protocol = "grpc" if endpoint == "grpc" else "http"
    names = [f"{protocol}-{file}" for file in TLS_FILES]
    is_mutual = flags.last(f"{protocol}-use-ssl-mutual")
    # In Triton even --grpc-use-ssl-mutual=false turns TLS on.
    is_implied = bool(flags.all(f"{protocol}-use-ssl-mutual") and flags.all(names[0]))
    is_on = is_mutual or flags.last(f"{protocol}-use-ssl", is_implied)
    if endpoint != protocol:
        is_on = flags.last(f"{endpoint}-use-ssl", is_on)
    return names[: 3 if is_mutual else 2] if is_on else []
