"""A Python model's custom metrics: `pb_utils.MetricFamily` and `pb_utils.Metric`.

An update sends no message. It writes to memory that the server reads when it is scraped, whose
layout `ipc/shared_counters.py` describes.
"""

from __future__ import annotations

import bisect
import enum
import itertools
import math
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from pyruntime._worker import TritonModelException
from pyruntime.ipc import child_rpc, control
from pyruntime.ipc.control import CallError
from pyruntime.ipc.shared_counters import BASE, COUNTS, EPOCH, TOTAL

_FAMILY_NAME = re.compile(r"(?!__)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_TEXT = re.compile("[^\ud800-\udfff]*")  # what UTF-8 can carry

_updating = threading.RLock()
_families: weakref.WeakSet[MetricFamily] = weakref.WeakSet()
_families_of_children: list[MetricFamily] = []  # which last as long as the worker


class MetricKind(enum.Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series. Every instance that names the same family and labels feeds the same one."""

    def __init__(self, family: MetricFamily, labels: dict[str, str], bounds: list[float]) -> None:
        self._family = weakref.ref(family)
        self._name, self._kind = family._name, family._kind
        self._definition = (self._name, family._description, self._kind), labels, bounds or None
        if child_rpc.is_child:
            return
        self._server, self._handle = control.client, family._handle
        self._head, self._share, self._bounds = _call(
            self._name, "add_metric", family=self._handle, labels=labels, bounds=bounds
        )

    def increment(self, value: float) -> None:
        if child_rpc.is_child:
            self._in_worker("increment", value)
            return
        family = self._family()  # held, so that the cells stay ours
        if family is None or self._bounds:
            raise self._misuse_error("increment")
        value = float(value)
        if not value >= 0 and self._kind is MetricKind.COUNTER:
            raise _error(self._name, f"a counter cannot be incremented by {value}; use a gauge")
        cells, share = self._server.cells, self._share
        with _updating:
            epoch = cells[self._head + EPOCH]
            if cells[share + EPOCH] != epoch:
                cells[share + TOTAL] = 0.0
                cells[share + EPOCH] = epoch
            cells[share + TOTAL] += value

    def set(self, value: float) -> None:
        if child_rpc.is_child:
            self._in_worker("set", value)
            return
        family = self._family()
        if family is None or self._kind is not MetricKind.GAUGE:
            raise self._misuse_error("set")
        cells = self._server.cells
        with _updating:
            cells[self._head + BASE] = float(value)
            cells[self._head + EPOCH] += 1

    def observe(self, value: float) -> None:
        if child_rpc.is_child:
            self._in_worker("observe", value)
            return
        family = self._family()
        if family is None or not self._bounds:
            raise self._misuse_error("observe")
        value = float(value)
        cells, bucket = self._server.cells, bisect.bisect_left(self._bounds, value)
        with _updating:
            cells[self._share + TOTAL] += value
            cells[self._share + COUNTS + bucket] += 1

    def value(self) -> float:
        if child_rpc.is_child:
            return float(self._in_worker("value"))
        family = self._family()
        if family is None or self._bounds:
            raise self._misuse_error("value")
        return float(_call(self._name, "read_metric", family=self._handle, share=self._share))

    def _in_worker(self, method: str, *arguments: float) -> Any:
        if self._family() is None:
            raise self._misuse_error(method)
        return _use_metric(*self._definition, method, arguments)

    def _misuse_error(self, operation: str) -> TritonModelException:
        if self._family() is None:
            return _error(
                self._name,
                "Invalid metric operation as the corresponding 'MetricFamily' has been deleted. "
                "Keep the family, for example on self, for as long as its metrics are used",
            )
        return _error(self._name, f"a {self._kind.value} has no {operation}()")


class MetricFamily:
    """Its metrics last as long as it does, whether or not the model keeps them."""

    COUNTER = MetricKind.COUNTER
    GAUGE = MetricKind.GAUGE
    HISTOGRAM = MetricKind.HISTOGRAM

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        if not _matches(_FAMILY_NAME, name):
            raise _error(name, "a name is letters, digits, '_' and ':', with no digit or __ first")
        if not _matches(_TEXT, description):
            raise TypeError(f"metric {name!r}: the description must be text, not {description!r}")
        if not isinstance(kind, MetricKind):
            kinds = "MetricFamily.COUNTER, GAUGE or HISTOGRAM"
            raise TypeError(f"metric {name!r}: kind is {kind!r}; use {kinds}")
        self._name, self._description, self._kind = name, description, kind
        self._metrics: dict[frozenset[tuple[str, str]], Metric] = {}
        if child_rpc.is_child:
            return
        self._handle = _call(
            name, "add_family", name=name, description=description, kind=kind.value
        )
        weakref.finalize(self, control.client.notify, "drop_family", family=self._handle)
        with _updating:
            _families.add(self)

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> Metric:
        labels, bounds = self._checked(labels), self._bounds(buckets)
        key = frozenset(labels.items())
        if key not in self._metrics:
            self._metrics[key] = Metric(self, labels, bounds)
        return self._metrics[key]

    def _checked(self, labels: object) -> dict[str, str]:
        if labels is None:
            return {}
        if not isinstance(labels, Mapping):
            raise _error(self._name, f"labels must be a dictionary, not {labels!r}")
        for name, value in labels.items():
            if not _matches(_LABEL_NAME, name):
                rule = "use letters, digits and '_', with no digit or __ first"
                raise _error(self._name, f"{name!r} cannot name a label; {rule}")
            if name == "le" and self._kind is MetricKind.HISTOGRAM:
                raise _error(self._name, "the label 'le' is for a histogram's buckets")
            if not _matches(_TEXT, value):
                raise _error(self._name, f"label {name!r} must be text, not {value!r}")
        # To Prometheus, an empty label is an absent one.
        return {name: value for name, value in labels.items() if value}

    def _bounds(self, buckets: Iterable[float] | None) -> list[float]:
        if (buckets is None) == (self._kind is MetricKind.HISTOGRAM):
            raise _error(self._name, "a histogram needs buckets, and no other kind takes them")
        if buckets is None:
            return []
        bounds = [float(bound) for bound in buckets]
        if bounds[-1:] != [math.inf]:
            bounds.append(math.inf)
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise _error(self._name, f"buckets must increase, but they are {buckets!r}")
        return bounds


@child_rpc.in_worker
def _use_metric(
    definition: tuple[str, str, MetricKind],
    labels: dict[str, str],
    buckets: list[float] | None,
    method: str,
    arguments: tuple[float, ...],
) -> Any:
    """Updates a metric for one of the model's child processes, which have no counters."""
    name, _, kind = definition
    with _updating:
        family = next((one for one in _families if (one._name, one._kind) == (name, kind)), None)
    if family is None:
        _families_of_children.append(family := MetricFamily(*definition))
    return getattr(family.Metric(labels, buckets), method)(*arguments)


def _matches(pattern: re.Pattern[str], text: object) -> bool:
    return isinstance(text, str) and pattern.fullmatch(text) is not None


def _error(family_name: str, problem: str) -> TritonModelException:
    return TritonModelException(f"metric {family_name!r}: {problem}")


def _call(family_name: str, method: str, /, **arguments: Any) -> Any:
    try:
        return control.client.call(method, **arguments)
    except CallError as error:
        raise _error(family_name, str(error)) from None
