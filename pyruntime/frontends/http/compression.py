"""gzip and deflate replies. zlib works without the GIL, so any thread may call these."""

from __future__ import annotations

import functools
import zlib

from pyruntime.common.compression import CODINGS, deflated
from pyruntime.common.compression import inflated as inflated  # it was released under this module
from pyruntime.frontends.http.messages import Reply


@functools.lru_cache(maxsize=64)
def preferred_coding(accept_encoding: bytes) -> bytes | None:
    """The first of those with the highest weight, or None for a reply that is left as it is."""
    best, best_weight = None, 0.0
    for offer in accept_encoding.lower().split(b","):
        name, _, quality = offer.partition(b";")
        name = name.strip()
        try:
            weight = float(quality.strip().removeprefix(b"q=") or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in CODINGS or name == b"identity"):
            best, best_weight = name, weight
    return best if best in CODINGS else None


def compressed(reply: Reply, coding: bytes) -> Reply:
    body = deflated(reply.body, coding, zlib.Z_BEST_SPEED)
    return Reply(reply.status, body, reply.headers + b"Content-Encoding: %b\r\n" % coding)
