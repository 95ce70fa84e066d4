"""The log messages of start-up: progress, failures, and the tables of models and endpoints."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from pyruntime.options.fields import Address
from pyruntime.repository.catalog import Catalog, Entry, State

# Start scripts wait for Triton's "Started ... at" lines, so these are its names.
_SERVICES = {
    "http": "HTTPService",
    "grpc": "GRPCInferenceService",
    "metrics": "Metrics Service",
    "sagemaker": "Sagemaker HTTPService",
    "vertex-ai": "Vertex AI HTTPService",
}


class Listening(Protocol):
    endpoint: str
    location: str
    is_loopback: bool
    address: Address


def progress(catalog: Catalog, elapsed_s: float) -> str:
    loading = sorted(name for name, entry in catalog.items() if entry.state is State.LOADING)
    if not loading:
        return f"still reading the repository after {elapsed_s:.0f} s"
    return f"still loading after {elapsed_s:.0f} s: {', '.join(loading)}"


def started(port: Listening) -> str:
    return f"Started {_SERVICES[port.endpoint]} at {port.location}"


def summary(catalog: Catalog, ports: Sequence[Listening]) -> str:
    models = [
        (name, ", ".join(map(str, sorted(entry.versions))) or "-", entry.state.value, entry.reason)
        for name, entry in sorted(catalog.items())
    ]
    endpoints = [(port.endpoint, port.location, _open_to(port)) for port in ports]
    titles = ("Model", "Versions", "State", "Reason")
    loaded = _table(titles, models) if models else "No model is loaded."
    return "\n\n".join(("serving", loaded, _table(("Endpoint", "Address", "Open to"), endpoints)))


def load_failures(failed: Iterable[Entry]) -> str:
    lines = [f"failed to load '{entry.name}': {entry.reason.rstrip()}" for entry in failed]
    return "\n".join((*lines, "To serve the models that do load, pass --exit-on-error=false."))


def _open_to(port: Listening) -> str:
    if port.is_loopback:
        return f"this host only; --{port.endpoint}-address=0.0.0.0 opens it to others"
    tls = port.address.tls
    if tls and tls.client_authorities:
        return "other hosts that have a client certificate"
    keys = "keys for its restricted APIs" if port.address.restrictions else "no authentication"
    return f"other hosts, {'over TLS, ' if tls else ''}with {keys}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Only the last column may run to several lines."""
    rows = [titles, *rows]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    lines = []
    for *cells, last in rows:
        start = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append((start + last.replace("\n", "\n" + " " * len(start))).rstrip())
    return "\n".join(lines)
