"""The server's command line. Flags that Triton also has are spelled as it spells them."""

from pyruntime.options.access import Api, Restriction, Tls
from pyruntime.options.fields import (
    GRAPH_JSON_NAME,
    Address,
    ControlMode,
    GpuOptions,
    KafkaOptions,
    KeepaliveOptions,
    LogOptions,
    MetricsOptions,
    Options,
    RepositoryOptions,
    TraceOptions,
)
from pyruntime.options.resolve import parse_options

__all__ = [
    "GRAPH_JSON_NAME",
    "Address",
    "Api",
    "ControlMode",
    "GpuOptions",
    "KafkaOptions",
    "KeepaliveOptions",
    "LogOptions",
    "MetricsOptions",
    "Options",
    "RepositoryOptions",
    "Restriction",
    "Tls",
    "TraceOptions",
    "parse_options",
]
