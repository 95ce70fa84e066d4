"""Prometheus's text format.

Written here because prometheus_client adds `_total` to the name of every counter, and neither
Triton's counters nor its models' have that ending.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

Labels = Sequence[tuple[str, str]]

_IN_HELP = str.maketrans({"\\": r"\\", "\n": r"\n"})
_IN_LABEL = _IN_HELP | {ord('"'): r"\""}


def family(kind: str, name: str, meaning: str, samples: Iterable[str]) -> str:
    """Nothing, if it has no samples."""
    lines = "".join(samples)
    return lines and f"# HELP {name} {meaning.translate(_IN_HELP)}\n# TYPE {name} {kind}\n{lines}"


def plain_family(kind: str, name: str, meaning: str, values: Iterable[tuple[Labels, float]]) -> str:
    """A counter or a gauge: each of its series is one sample."""
    return family(kind, name, meaning, (sample(name, at, value) for at, value in values))


def gauge(name: str, meaning: str, value: float) -> str:
    return plain_family("gauge", name, meaning, [((), value)])


def sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{label}="{text.translate(_IN_LABEL)}"' for label, text in labels)
    return f"{name}{{{pairs}}} {number(value)}\n" if pairs else f"{name} {number(value)}\n"


def histogram(
    name: str, labels: Labels, bounds: Sequence[float], counts: Sequence[float], total: float
) -> Iterator[str]:
    """The last bound is infinity, and each count is of its own bucket alone."""
    yield sample(f"{name}_count", labels, sum(counts))
    yield sample(f"{name}_sum", labels, total)
    for bound, count in zip(bounds, itertools.accumulate(counts), strict=True):
        yield sample(f"{name}_bucket", (*labels, ("le", number(bound))), count)


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(value).removesuffix(".0")
