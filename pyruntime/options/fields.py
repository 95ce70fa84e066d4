"""The options that the rest of the server reads.

A flag that sets one field is declared on that field, with its reader, default and help. The other
fields are computed by resolve.py, from flags that flags.py declares.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyruntime.common import cgroups
from pyruntime.options import values
from pyruntime.options.access import Api, Restriction, Tls
from pyruntime.options.flag_parser import own_flag, triton_flag
from pyruntime.options.values import boolean, byte_size, choice, integer, nonempty

LOOPBACK = "127.0.0.1"
GRAPH_JSON_NAME = "inference-graph"  # of the graph that --graph-json gives

_FORWARD = "headers whose names match this regular expression become request parameters"


@dataclass(frozen=True)
class Address:
    endpoint: str  # as in the flags: "http", "grpc", "metrics", "sagemaker" or "vertex-ai"
    host: str
    port: int  # zero asks for any free port
    is_shared: bool = False  # other servers may listen on the same port
    tls: Tls | None = None
    restrictions: tuple[Restriction, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # further names for HTTP's Host and Origin; "*" is any

    def has_key(self, api: Api) -> bool:
        return any(one.apis & api for one in self.restrictions)


class ControlMode(enum.Enum):
    NONE = "none"
    POLL = "poll"
    EXPLICIT = "explicit"


@dataclass(frozen=True)
class RepositoryOptions:
    locations: tuple[str, ...]  # folders or URLs, none twice
    control_mode: ControlMode = ControlMode.NONE
    startup_models: tuple[str, ...] = ()  # in explicit mode; "*" comes alone, and means all
    completes_configs: bool = True
    load_concurrency: int | None = None  # the most models that load at once
    # By backend. The entry for "" covers the backends that have none.
    default_max_batch_sizes: Mapping[str, int] = field(default_factory=dict)
    graph_paths: tuple[str, ...] = ()  # files or folders of manifests, none twice
    # By ensemble, each chain of steps that share a worker. An empty one is all its steps.
    fused_steps: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    graph_json: str | None = own_flag(
        "graph-json", nonempty, None, "an InferenceGraph's spec, to serve as KServe's router does"
    )
    # Zero never polls.
    poll_s: int = triton_flag("repository-poll-secs", integer(), 15, "the time between polls")
    allows_upload: bool = own_flag(
        "allow-model-upload", boolean, False, "let a load request carry files"
    )
    config_name: str = triton_flag(
        "model-config-name", values.config_name, "", "prefer each model's configs/NAME.pbtxt"
    )
    load_retries: int = triton_flag(
        "model-load-retry-count", integer(), 0, "further tries for a load that fails"
    )
    auto_uses_gpus: bool = own_flag(
        "auto-use-gpus", boolean, False, "KIND_AUTO takes every GPU, as in Triton"
    )


@dataclass(frozen=True)
class GpuOptions:
    pool_bytes: Mapping[int, int] = field(default_factory=dict)  # by GPU; the rest get a quarter
    pinned_bytes: int = triton_flag(
        "pinned-memory-pool-byte-size",
        byte_size,
        256 << 20,
        "the most host memory to pin, for copies to and from GPUs",
    )


@dataclass(frozen=True)
class PipelineOptions:
    max_backlog: int = own_flag(
        "pipeline-max-backlog",
        integer(1),
        1024,
        "refuse a pipeline's requests while this many have side steps left",
    )
    results_count: int = own_flag(
        "pipeline-results-count",
        integer(),
        1000,
        "results kept for each side step or fed pipeline; 0 keeps none",
    )
    results_bytes: int = own_flag(
        "pipeline-results-byte-size",
        integer(1 << 10, 1 << 40),
        64 << 20,
        "the most memory that kept results may take",
    )


@dataclass(frozen=True)
class KafkaOptions:
    bootstrap_servers: str = own_flag(
        "kafka-bootstrap-servers", nonempty, "", "HOST:PORT,...; serve pipelines on their topics"
    )
    properties_path: str = own_flag(
        "kafka-properties", nonempty, "", "a file of librdkafka properties, as for SASL and TLS"
    )
    topic_prefix: str = own_flag(
        "kafka-topic-prefix", values.topic_part, "seldon", "the first part of each topic"
    )
    namespace: str = own_flag(
        "kafka-namespace", values.topic_part, "default", "the second part of each topic"
    )
    # The prefix of each topic's group.
    consumer_group: str = own_flag(
        "kafka-consumer-group", nonempty, "pyruntime", "servers that share it share work"
    )
    carries_steps: bool = own_flag(
        "kafka-steps", boolean, False, "call steps, and serve models, on their topics"
    )
    max_in_flight: int = own_flag(
        "kafka-max-in-flight", integer(1), 256, "unfinished records, per topic"
    )
    step_timeout_s: int = own_flag(
        "kafka-step-timeout-secs",
        integer(1),
        60,
        "how long an HTTP or gRPC request waits for a step's topic",
    )


@dataclass(frozen=True)
class KeepaliveOptions:
    """Of gRPC connections. See csrc/frontend/grpc/keepalive.h."""

    time_ms: int = triton_flag(
        "grpc-keepalive-time", integer(1), 30_000, "milliseconds of silence before a ping"
    )
    timeout_ms: int = triton_flag(
        "grpc-keepalive-timeout", integer(1), 20_000, "milliseconds to wait for its answer"
    )
    permits_without_calls: bool = triton_flag(
        "grpc-keepalive-permit-without-calls",
        boolean,
        False,
        "allow pings while no call is open (default: only with grpcio)",
    )
    max_pings_without_data: int = triton_flag(
        "grpc-http2-max-pings-without-data",
        integer(),
        0,
        "the most pings to send in a row (default: 0, any number)",
    )
    min_ping_interval_ms: int = triton_flag(
        "grpc-http2-min-recv-ping-interval-without-data",
        integer(),
        300_000,
        "milliseconds; a client's ping that comes sooner is a strike",
    )
    max_ping_strikes: int = triton_flag(
        "grpc-http2-max-ping-strikes",
        integer(),
        0,
        "the most strikes (default: 2 if the interval is given, else 0, any number)",
    )
    max_age_ms: int = triton_flag(
        "grpc-max-connection-age",
        integer(),
        0,
        "milliseconds until a client must reconnect (default: 0, never)",
    )
    max_age_grace_ms: int = triton_flag(
        "grpc-max-connection-age-grace",
        integer(),
        0,
        "milliseconds more for its open calls (default: 0, no limit)",
    )


@dataclass(frozen=True)
class LogOptions:
    """Named as the log-settings extension names them, less its `log_` prefix."""

    file: str = triton_flag(
        "log-file", str, "", "append the log to this file, in place of standard error"
    )
    info: bool = triton_flag("log-info", boolean, True, "log information")
    warning: bool = triton_flag("log-warning", boolean, True, "log warnings")
    error: bool = triton_flag("log-error", boolean, True, "log errors")
    verbose_level: int = triton_flag(
        "log-verbose", values.verbosity, 0, "1 or more logs verbose records"
    )
    format: str = triton_flag(
        "log-format", choice("default", "ISO8601"), "default", "default or ISO8601"
    )


@dataclass(frozen=True)
class MetricsOptions:
    has_cpu: bool = triton_flag(
        "allow-cpu-metrics", boolean, True, "include the host's CPU and memory"
    )
    has_gpu: bool = triton_flag(
        "allow-gpu-metrics", boolean, True, "include the GPUs' load and memory"
    )
    gpu_interval_ms: float = triton_flag(
        "metrics-interval-ms", values.number, 2000, "the time between readings of GPUs"
    )
    # The rest are the settings of --metrics-config.
    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)


@dataclass(frozen=True)
class TraceOptions:
    """The settings of --trace-config."""

    mode: str = "triton"  # or "opentelemetry"
    levels: tuple[str, ...] = ()  # of "TIMESTAMPS" and "TENSORS"; none is OFF
    rate: int = 1000  # one request in this many is traced
    count: int = -1  # how many more traces to take; -1 has no end
    file: str = ""
    log_frequency: int = 0  # traces to a numbered file; zero writes one file
    # The rest are OpenTelemetry's. None leaves the choice to its environment variables.
    url: str | None = None
    resource: Mapping[str, str] = field(default_factory=dict)
    bsp_max_queue_size: int | None = None
    bsp_schedule_delay_ms: int | None = None
    bsp_max_export_batch_size: int | None = None


@dataclass(frozen=True)
class SageMakerOptions:
    default_model: str = ""  # empty means the only model that is not a step of another
    needs_default_model: bool = False  # the server does not start without it
    ping_mode: str = "ready"  # or "live"
    inference_type: str = "infer"  # or "generate" or "generate_stream"


@dataclass(frozen=True)
class VertexAiOptions:
    predict_route: str = ""
    health_route: str = ""
    default_model: str = ""  # as SageMaker's


def _default_waiting_bytes() -> int:
    """Most of a small container's memory is left to its models."""
    usual = 512 << 20
    limit = cgroups.memory_limit()
    return usual if limit is None else min(usual, limit // 4)


@dataclass(frozen=True)
class Options:
    repository: RepositoryOptions
    # An endpoint that is off has no address.
    http: Address | None
    grpc: Address | None
    metrics: Address | None
    sagemaker: Address | None
    vertex_ai: Address | None
    pipelines: PipelineOptions = PipelineOptions()
    kafka: KafkaOptions | None = None
    log: LogOptions = LogOptions()
    metrics_config: MetricsOptions = MetricsOptions()
    sagemaker_config: SageMakerOptions = SageMakerOptions()
    vertex_ai_config: VertexAiOptions = VertexAiOptions()
    trace: TraceOptions = field(default_factory=TraceOptions)
    grpc_keepalive: KeepaliveOptions = KeepaliveOptions()
    gpus: GpuOptions = field(default_factory=GpuOptions)
    cache_bytes: int = 0  # zero means no response cache
    without_effect: tuple[str, ...] = ()  # the flags and settings given that change nothing here

    server_id: str = triton_flag("id", str, "pyruntime", "the name in the server's metadata")
    exits_on_error: bool = triton_flag(
        "exit-on-error", boolean, True, "stop if a model fails to load"
    )
    exit_timeout_s: int = triton_flag(
        "exit-timeout-secs", integer(), 30, "how long shutdown may take"
    )
    exit_delay_s: int = own_flag(
        "exit-delay-secs", integer(), 0, "how long to go on serving before shutdown"
    )
    has_strict_readiness: bool = triton_flag(
        "strict-readiness", boolean, True, "ready only while every model is"
    )
    pool_bytes: int = own_flag(
        "pool-byte-size",
        integer(1 << 20, 1 << 40),
        2 << 30,
        "the most shared memory that tensors may take",
    )
    max_waiting_bytes: int = own_flag(
        "max-waiting-bytes",
        integer(1 << 20, 1 << 50),
        _default_waiting_bytes,
        "the most that requests and unread answers may hold; more are refused "
        "(default: 512 MiB, or a quarter of the container's memory if that is less)",
    )
    allows_client_shm: bool | None = triton_flag(
        "allow-client-shm",
        boolean,
        None,
        "let clients register shared memory (default: on loopback)",
    )

    # A header is forwarded if `search` finds the pattern, which ignores case, in its name.
    http_forward_pattern: re.Pattern[str] | None = triton_flag(  # noqa: RUF009
        "http-header-forward-pattern", values.header_pattern, None, _FORWARD
    )
    http_max_input_bytes: int = triton_flag(
        "http-max-input-size", integer(1, 2**63 - 1), 64 << 20, "in bytes"
    )
    grpc_forward_pattern: re.Pattern[str] | None = triton_flag(  # noqa: RUF009
        "grpc-header-forward-pattern", values.header_pattern, None, _FORWARD
    )
    grpc_compression_level: str = triton_flag(
        "grpc-infer-response-compression-level",
        choice("none", "low", "medium", "high"),
        "none",
        "none (default), low, medium or high",
    )
    grpc_transport: str = own_flag(
        "grpc-transport",
        choice("native", "grpcio"),
        "native",
        "native (default), or the slower grpcio",
    )
