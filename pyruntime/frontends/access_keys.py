"""The keys of an endpoint's restricted APIs, which http/guard.py and `GrpcGuard` check."""

import functools
import hmac
from collections.abc import Mapping, Sequence

from pyruntime.options.access import Api, Restriction


class AccessKeys:
    def __init__(self, restrictions: Sequence[Restriction]) -> None:
        # In lower case. They must be taken out of a request before anything else reads it.
        self.headers = frozenset(map(_name, restrictions))
        self.needed_for = functools.cache(lambda api: [r for r in restrictions if r.apis & api])


def missing_header(needed: Sequence[Restriction], given: Mapping[bytes, bytes]) -> str | None:
    """The first header that `given` lacks, or has with the wrong value."""
    for one in needed:
        if not hmac.compare_digest(given.get(_name(one), b""), one.secret):
            return one.header
    return None


def _name(restriction: Restriction) -> bytes:
    return restriction.header.lower().encode()


class GrpcGuard:
    """A gRPC session asks this about each call, before it reads a message."""

    def __init__(self, restrictions: Sequence[Restriction], apis: Mapping[str, Api]) -> None:
        """`apis` has the path of every method."""
        keys = AccessKeys(restrictions)
        self._needed = {path: keys.needed_for(api) for path, api in apis.items()}
        self.secret_names = frozenset(name.decode() for name in keys.headers)
        self.restricts_inference = bool(keys.needed_for(Api.INFERENCE))

    def refusal(self, path: str, given: Mapping[bytes, bytes]) -> str:
        """The message of the status UNAVAILABLE, as in Triton, or "" if the call is allowed."""
        if header := missing_header(self._needed.get(path, ()), given):
            return f"This protocol is restricted, expecting header '{header}'"
        return ""
