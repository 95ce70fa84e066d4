"""Which of a call's metadata become parameters of its inference requests."""

from __future__ import annotations

import re


def is_forwarded(pattern: re.Pattern[str] | None, name: str) -> bool:
    # A parameter is text, and the value of a name that ends in -bin is not.
    return pattern is not None and not name.endswith("-bin") and pattern.search(name) is not None
