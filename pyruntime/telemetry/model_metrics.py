"""Models' own metrics in Prometheus's text format.

Written here because prometheus_client would add `_total` to the name of a model's counter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from pyruntime.repository.model_metrics import Family, Labels, ModelMetrics

_IN_HELP = str.maketrans({"\\": r"\\", "\n": r"\n"})
_IN_LABEL = _IN_HELP | {ord('"'): r"\""}


def exposition(metrics: ModelMetrics) -> bytes:
    families = [family for _, family in sorted(metrics.families.items()) if family.series]
    return "".join(line for family in families for line in _lines(metrics, family)).encode()


def _lines(metrics: ModelMetrics, family: Family) -> Iterator[str]:
    name = family.name
    yield f"# HELP {name} {family.description.translate(_IN_HELP)}\n"
    yield f"# TYPE {name} {family.kind}\n"
    for labels, series in family.series.items():
        total, counts = metrics.read(series)
        if not counts:
            yield _sample(name, labels, total)
            continue
        yield _sample(f"{name}_count", labels, sum(counts))
        yield _sample(f"{name}_sum", labels, total)
        for bound, count in zip(series.bounds, itertools.accumulate(counts), strict=True):
            yield _sample(f"{name}_bucket", (*labels, ("le", _number(bound))), count)


def _sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{label}="{text.translate(_IN_LABEL)}"' for label, text in labels)
    return f"{name}{{{pairs}}} {_number(value)}\n" if pairs else f"{name} {_number(value)}\n"


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+Inf" if value > 0 else "-Inf"
    return repr(value).removesuffix(".0")
