"""Access control for a gRPC port. The session asks it about each call before reading a message."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pyruntime.frontends.access_keys import AccessKeys, missing_header
from pyruntime.options.access import Api, Restriction


class GrpcGuard:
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
