"""From flags to an endpoint's TLS and restrictions."""

from __future__ import annotations

import dataclasses
import itertools

from pyruntime.options.access import API_NAMES, Api, Restriction, Tls, as_metadata
from pyruntime.options.given import Given, UsageError

_HTTP_ENDPOINTS = ("http", "metrics", "sagemaker", "vertex-ai")  # they share the --http-* files
_FILES = ("server-cert", "server-key", "root-cert")
_HTTP_KEYS, _GRPC_KEYS = "http-restricted-api", "grpc-restricted-protocol"
_FILE_OF_KEYS = "restricted-api-file"


def tls(given: Given, endpoint: str) -> Tls | None:
    flags = _files_read(given, endpoint)
    if missing := [f"--{flag}" for flag in flags if not given.last(flag)]:
        raise UsageError(f"TLS on the {endpoint} port needs {' and '.join(missing)}")
    return Tls(*map(given.last, flags)) if flags else None


def unread_files(given: Given) -> list[str]:
    """Refuses those that only a forgotten flag leaves unread."""
    read = {flag for one in (*_HTTP_ENDPOINTS, "grpc") for flag in _files_read(given, one)}
    flags = (f"{protocol}-{file}" for protocol in ("http", "grpc") for file in _FILES)
    unread = [flag for flag in flags if given.last(flag) and flag not in read]
    for flag in unread:
        protocol = flag.partition("-")[0]
        if not any(given.all(f"{protocol}-use-ssl{kind}") for kind in ("", "-mutual")):
            raise UsageError(
                f"--{flag} is given, but the port would be plain; add --{protocol}-use-ssl=true, "
                "or =false if that is meant"
            )
    return [f"--{flag}" for flag in unread]


def restrictions(given: Given, endpoint: str) -> tuple[Restriction, ...]:
    """An API that has a key only for the other protocol needs that key here too."""
    if endpoint == "metrics":  # as in Triton
        return ()
    own, other = (_GRPC_KEYS, _HTTP_KEYS) if endpoint == "grpc" else (_HTTP_KEYS, _GRPC_KEYS)
    found = [(own, one) for one in given.all(own)]
    found += [(_FILE_OF_KEYS, one) for file in given.all(_FILE_OF_KEYS) for one in file]
    unrestricted = ~Api.NONE
    for _, one in found:
        unrestricted &= ~one.apis
    for one in given.all(other):
        if apis := one.apis & unrestricted:
            found.append((other, dataclasses.replace(one, apis=apis)))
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
        return as_metadata(restriction)
    except ValueError as error:
        raise UsageError(f"--{flag} restricts gRPC too, and {error}") from None


def _files_read(given: Given, endpoint: str) -> list[str]:
    protocol = "grpc" if endpoint == "grpc" else "http"
    flags = [f"{protocol}-{file}" for file in _FILES]
    is_mutual = given.last(f"{protocol}-use-ssl-mutual")
    # In Triton even --grpc-use-ssl-mutual=false turns TLS on.
    is_implied = bool(given.all(f"{protocol}-use-ssl-mutual") and given.all(flags[0]))
    is_on = is_mutual or given.last(f"{protocol}-use-ssl", is_implied)
    if endpoint != protocol:
        is_on = given.last(f"{endpoint}-use-ssl", is_on)
    return flags[: 3 if is_mutual else 2] if is_on else []
