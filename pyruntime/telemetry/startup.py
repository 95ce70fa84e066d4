"""The text that says how start-up went."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pyruntime.repository.catalog import Catalog, Entry


class Listening(Protocol):
    endpoint: str
    location: str
    is_loopback: bool


def summary(catalog: Catalog, ports: Sequence[Listening]) -> str:
    models = [
        (name, ", ".join(map(str, sorted(entry.versions))) or "-", entry.state.value, entry.reason)
        for name, entry in sorted(catalog.items())
    ]
    endpoints = [(port.endpoint, port.location, _reach(port)) for port in ports]
    return "\n\n".join(
        (
            "serving",
            _table(("Model", "Versions", "State", "Reason"), models)
            if models
            else "The repository has no models.",
            _table(("Endpoint", "Address", "Open to"), endpoints),
        )
    )


def load_failures(failed: Iterable[Entry]) -> str:
    lines = [f"failed to load '{entry.name}': {entry.reason.rstrip()}" for entry in failed]
    return "\n".join((*lines, "To serve the models that do load, pass --exit-on-error=false."))


def _reach(port: Listening) -> str:
    if port.is_loopback:
        return f"this host only; --{port.endpoint}-address=0.0.0.0 opens it to others"
    return "other hosts, with no authentication"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Only the last column may run to several lines."""
    rows = [titles, *rows]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append((start + last.replace("\n", "\n" + " " * len(start))).rstrip())
    return "\n".join(lines)
