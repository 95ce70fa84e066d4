"""`PROPAGATE_HEADERS`: which of a request's headers reach its steps."""

import functools
import logging
import os
import re
from collections.abc import Iterable

log = logging.getLogger("pyruntime")

Header = tuple[bytes, bytes]

_ABOUT_THE_BODY = frozenset({b"content-type", b"inference-header-content-length"})


@functools.cache
def patterns() -> tuple[re.Pattern[str], ...]:
    """An empty one is left out. In KServe it matches every header, credentials and all."""
    compiled = []
    for text in filter(None, os.environ.get("PROPAGATE_HEADERS", "").split(",")):
        try:
            compiled.append(re.compile(text))
        except re.error as error:
            log.warning("PROPAGATE_HEADERS: skipped the pattern %r: %s", text, error)
    return tuple(compiled)


def propagated(headers: Iterable[Header], describes_body: bool) -> list[Header]:
    """The client's `Content-Type` is wrong for a body that we wrote, unless `describes_body`."""
    return [
        (name, value)
        for name, value in headers
        if is_propagated(name) and (describes_body or name not in _ABOUT_THE_BODY)
    ]


@functools.lru_cache(maxsize=256)
def is_propagated(name: bytes) -> bool:
    canonical = b"-".join(map(bytes.capitalize, name.split(b"-"))).decode("latin-1")
    return any(one.search(canonical) for one in patterns())
