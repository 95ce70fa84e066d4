"""The keys of an endpoint's restricted APIs, for the HTTP and gRPC guards."""

from __future__ import annotations

import functools
import hmac
from collections.abc import Mapping, Sequence

from pyruntime.options.access import Api, Restriction


class AccessKeys:
    def __init__(self, restrictions: Sequence[Restriction]) -> None:
        self._restrictions = restrictions
        # In lower case. They must be taken out of a request before anything else reads it.
        self.headers = frozenset(map(_name, restrictions))
        self.needed_for = functools.cache(self._needed_for)

    def _needed_for(self, api: Api) -> list[Restriction]:
        return [one for one in self._restrictions if one.apis & api]


def missing_header(needed: Sequence[Restriction], given: Mapping[bytes, bytes]) -> str | None:
    """The first header that `given` lacks, or has with the wrong value."""
    for one in needed:
        if not hmac.compare_digest(given.get(_name(one), b""), one.secret):
            return one.header
    return None


def _name(restriction: Restriction) -> bytes:
    return restriction.header.lower().encode()
