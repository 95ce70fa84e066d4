"""Writes Prometheus's text format.

Written here because prometheus_client adds `_total` to the name of every counter, and neither
Triton's counters nor its models' have that ending.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Labels = Sequence[tuple[str, str]]

_IN_HELP = str.maketrans({"\\": r"\\", "\n": r"\n"})
_IN_LABEL = _IN_HELP | {ord('"'): r"\""}


def family(kind: str, name: str, help: str, samples: Iterable[str]) -> str:
    """A metric's HELP and TYPE lines and its samples, or nothing if it has no samples."""
    lines = "".join(samples)
    return lines and f"# HELP {name} {help.translate(_IN_HELP)}\n# TYPE {name} {kind}\n{lines}"


def sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{label}="{text.translate(_IN_LABEL)}"' for label, text in labels)
    return f"{name}{{{pairs}}} {number(value)}\n" if pairs else f"{name} {number(value)}\n"


def histogram(
    name: str, labels: Labels, bounds: Sequence[float], counts: Sequence[float], total: float
) -> str:
    """The last bound is infinity. The counts are not cumulative."""
    buckets = (
        sample(f"{name}_bucket", (*labels, ("le", number(bound))), count)
        for bound, count in zip(bounds, itertools.accumulate(counts), strict=True)
    )
    totals = sample(f"{name}_count", labels, sum(counts)) + sample(f"{name}_sum", labels, total)
    return totals + "".join(buckets)


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(value).removesuffix(".0")
