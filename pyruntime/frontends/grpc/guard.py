"""Who may call a method: a client with the keys of its API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pyruntime.frontends.access_keys import Keys, missing_header
from pyruntime.options import Api, Restriction


class Guard:
    def __init__(self, restrictions: Sequence[Restriction], apis: Mapping[str, Api]) -> None:
        """`apis` has the path of every method."""
        keys = Keys(restrictions)
        self._needed = {path: keys.needed_for(api) for path, api in apis.items()}
        self.secret_names = frozenset(name.decode() for name in keys.headers)
        self.restricts_inference = bool(keys.needed_for(Api.INFERENCE))

    def refusal(self, path: str, shown: Mapping[bytes, bytes]) -> str:
        """The message of the status UNAVAILABLE, as in Triton, or nothing if the call may go on."""
        if header := missing_header(self._needed.get(path, ()), shown):
            return f"This protocol is restricted, expecting header '{header}'"
        return ""
