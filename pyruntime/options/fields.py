"""What the command line decides. A default here is the flag's default."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyruntime.common import cgroups
from pyruntime.options.access import Restriction, Tls

LOOPBACK = "127.0.0.1"
GRAPH_JSON_NAME = "inference-graph"  # of the graph that --graph-json gives


@dataclass(frozen=True)
class Address:
    endpoint: str  # as in the flags: "http", "grpc", "metrics", "sagemaker" or "vertex-ai"
    host: str
    port: int  # zero asks for any free port
    is_shared: bool = False  # other servers may listen on the same port
    tls: Tls | None = None
    restrictions: tuple[Restriction, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # further names for HTTP's Host and Origin; "*" is any


class ControlMode(enum.Enum):
    NONE = "none"
    POLL = "poll"
    EXPLICIT = "explicit"


@dataclass(frozen=True)
class RepositoryOptions:
    locations: tuple[str, ...]  # folders or URLs, none twice
    control_mode: ControlMode = ControlMode.NONE
    poll_s: int = 15  # zero never polls
    startup_models: tuple[str, ...] = ()  # in explicit mode; "*" comes alone, and means all
    allows_upload: bool = False
    config_name: str = ""  # configs/NAME.pbtxt, where a model has it, replaces config.pbtxt
    completes_configs: bool = True
    load_retries: int = 0
    load_concurrency: int | None = None  # the most models that load at once
    # By backend. The entry for "" covers the backends that have none.
    default_max_batch_sizes: Mapping[str, int] = field(default_factory=dict)
    graph_paths: tuple[str, ...] = ()  # files or folders of manifests, none twice
    graph_json: str | None = None  # the spec of an InferenceGraph
    auto_uses_gpus: bool = False  # KIND_AUTO does as in Triton
    # By ensemble, each run of steps that share a worker. An empty one is all its steps.
    fused_steps: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class GpuOptions:
    pool_bytes: Mapping[int, int] = field(default_factory=dict)  # by GPU; the rest get a quarter
    pinned_bytes: int = 256 << 20


@dataclass(frozen=True)
class PipelineOptions:
    max_backlog: int = 1024  # requests to one pipeline that have steps to run, and no caller
    results_count: int = 1000  # kept for each step; zero keeps none
    results_bytes: int = 64 << 20  # for all steps together


@dataclass(frozen=True)
class KafkaOptions:
    bootstrap_servers: str
    properties_path: str = ""
    topic_prefix: str = "seldon"
    namespace: str = "default"
    consumer_group: str = "pyruntime"  # the start of each topic's group
    carries_steps: bool = False  # steps are called through their models' topics
    max_in_flight: int = 256  # records of one topic
    step_timeout_s: int = 60  # for a request that did not come from Kafka


@dataclass(frozen=True)
class KeepaliveOptions:
    """Of gRPC connections. See csrc/frontend/grpc/keepalive.h."""

    time_ms: int = 30_000
    timeout_ms: int = 20_000
    permits_without_calls: bool = False
    min_ping_interval_ms: int = 300_000
    # For the rest, zero is no limit.
    max_pings_without_data: int = 0
    max_ping_strikes: int = 0
    max_age_ms: int = 0
    max_age_grace_ms: int = 0


@dataclass(frozen=True)
class LogOptions:
    """Named as the log-settings extension names them, less its `log_` prefix."""

    file: str = ""  # empty for standard error
    info: bool = True
    warning: bool = True
    error: bool = True
    verbose_level: int = 0
    format: str = "default"  # or "ISO8601"


@dataclass(frozen=True)
class MetricsOptions:
    has_cpu: bool = True
    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: tuple[float, ...] = (0.5, 0.9, 0.95, 0.99, 0.999)
    has_gpu: bool = True
    gpu_interval_ms: float = 2000


@dataclass(frozen=True)
class TraceOptions:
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
    server_id: str = "pyruntime"
    exits_on_error: bool = True
    exit_delay_s: int = 0
    exit_timeout_s: int = 30
    has_strict_readiness: bool = True
    allows_client_shm: bool | None = None  # None allows it on an endpoint that is on loopback
    cache_bytes: int = 0  # zero means no response cache
    # A header is forwarded if `search` finds the pattern, which ignores case, in its name.
    http_forward_pattern: re.Pattern[str] | None = None
    grpc_forward_pattern: re.Pattern[str] | None = None
    http_max_input_bytes: int = 64 << 20
    grpc_compression_level: str = "none"  # or "low", "medium" or "high"
    grpc_transport: str = "native"  # or "grpcio"
    grpc_keepalive: KeepaliveOptions = KeepaliveOptions()
    pool_bytes: int = 2 << 30
    max_waiting_bytes: int = field(default_factory=_default_waiting_bytes)
    hands_off: bool = True
    without_effect: tuple[str, ...] = ()  # the flags and settings given that change nothing here
    gpus: GpuOptions = field(default_factory=GpuOptions)
    spin_us: int = 0
