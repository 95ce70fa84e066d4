"""Every flag, and its status here. docs/compatibility.md has the same table."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pyruntime.options import access, values
from pyruntime.options.values import boolean, byte_size, choice, integer, nonempty, number, setting

Reader = Callable[[str], Any]


class Status(enum.Enum):
    HONOURED = "honoured"
    OWN = "pyruntime only"
    NO_EFFECT = "no effect"  # accepted, and reported once at start-up
    REFUSED = "refused"  # unless its value is false


class Flag(NamedTuple):
    name: str
    status: Status
    read: Reader | None  # None takes no value
    note: str  # what it does, or why it is not honoured
    alias: str = ""


def _honoured(name: str, read: Reader | None, note: str, alias: str = "") -> Flag:
    return Flag(name, Status.HONOURED, read, note, alias)


def _own(name: str, read: Reader, note: str) -> Flag:
    return Flag(name, Status.OWN, read, note)


def _no_effect(why: str, readers: dict[str, Reader]) -> Iterator[Flag]:
    return (Flag(name, Status.NO_EFFECT, read, why) for name, read in readers.items())


def _refused(why: str, readers: dict[str, Reader]) -> Iterator[Flag]:
    return (Flag(name, Status.REFUSED, read, why) for name, read in readers.items())


_ADDRESS = "where to listen; 0.0.0.0 accepts other hosts (default: 127.0.0.1)"
_PLATFORM_ADDRESS = "where to listen (default: 0.0.0.0 on the platform, else 127.0.0.1)"
_REUSE = "let other servers with this flag listen on the same port"
_FORWARD = "headers whose names match this regular expression become request parameters"
_MUTUAL = "use TLS, and require a certificate of every client (default: false)"
_AS_HTTP = "use TLS, with the HTTP port's files (default: if that port does)"
_CERTIFICATE = "a PEM file: the server's certificate, then any intermediate ones"
_KEY = "a PEM file: the certificate's key, with no passphrase"
_AUTHORITIES = "a PEM file: the authorities that sign clients' certificates"
_any_integer = integer(-(2**63), 2**63 - 1)

FLAGS = (
    _honoured("id", str, "the name in the server's metadata (default: pyruntime)"),
    _honoured("exit-on-error", boolean, "stop if a model fails to load (default: true)"),
    _honoured("exit-timeout-secs", integer(), "how long shutdown may take (default: 30)"),
    _own("exit-delay-secs", integer(), "how long to go on serving before shutdown (default: 0)"),
    _honoured("strict-readiness", boolean, "ready only while every model is (default: true)"),
    _own(
        "pool-byte-size",
        integer(1 << 20, 1 << 40),
        "the most shared memory that tensors may take (default: 2 GiB)",
    ),
    _own(
        "max-waiting-bytes",
        integer(1 << 20, 1 << 50),
        "the most that requests and unread answers may hold; more are refused "
        "(default: 512 MiB, or a quarter of the container's memory if that is less)",
    ),
    _own("cpu-handoff", boolean, "keep a lone request on one core (default: unless spinning)"),
    _own("spin-us", integer(0, 10**6), "how long to poll for work before sleeping (default: 0)"),
    _own("auto-use-gpus", boolean, "KIND_AUTO takes every GPU, as in Triton (default: false)"),
    _honoured(
        "cuda-memory-pool-byte-size",
        values.gpu_and_bytes,
        "GPU:BYTES, the most that tensors may take on a GPU (default: a quarter); repeatable",
    ),
    _honoured(
        "pinned-memory-pool-byte-size",
        byte_size,
        "the most host memory to pin, for copies to and from GPUs (default: 256 MiB)",
    ),
    # Models
    _honoured("model-repository", nonempty, "a folder or URL of models; repeatable", "model-store"),
    _own("graph", nonempty, "a file or folder of KServe or Seldon manifests; repeatable"),
    _own("graph-json", nonempty, "an InferenceGraph's spec, to serve as KServe's router does"),
    _honoured(
        "model-control-mode", choice("none", "poll", "explicit"), "none (default), poll or explicit"
    ),
    _honoured("repository-poll-secs", integer(), "the time between polls (default: 15)"),
    _honoured("load-model", nonempty, "in explicit mode, a model to start with, or *; repeatable"),
    _own(
        "fuse-steps",
        values.ensemble_and_steps,
        "ENSEMBLE[:STEP,STEP...], steps to run in one worker, with no isolation; repeatable",
    ),
    _own("allow-model-upload", boolean, "let a load request carry files (default: false)"),
    _honoured("model-config-name", values.config_name, "prefer each model's configs/NAME.pbtxt"),
    _honoured("disable-auto-complete-config", None, "every config must be complete as written"),
    _honoured("strict-model-config", boolean, "older form of --disable-auto-complete-config"),
    _honoured("model-load-thread-count", integer(), "the most models that load at once"),
    _honoured(
        "model-load-retry-count", integer(), "further tries for a load that fails (default: 0)"
    ),
    _honoured("backend-config", setting, "[BACKEND,]default-max-batch-size=N; repeatable"),
    _honoured("cache-config", setting, "local,size=BYTES turns the response cache on"),
    _honoured("response-cache-byte-size", byte_size, "older form of --cache-config"),
    _honoured(
        "allow-client-shm", boolean, "let clients register shared memory (default: on loopback)"
    ),
    # Seldon pipelines
    _own(
        "pipeline-max-backlog",
        integer(1),
        "refuse a pipeline's requests while this many have side steps left (default: 1024)",
    ),
    _own(
        "pipeline-results-count",
        integer(),
        "results kept for each side step or fed pipeline; 0 keeps none (default: 1000)",
    ),
    _own(
        "pipeline-results-byte-size",
        integer(1 << 10, 1 << 40),
        "the most memory that kept results may take (default: 64 MiB)",
    ),
    # Kafka
    _own("kafka-bootstrap-servers", nonempty, "HOST:PORT,...; serve pipelines on their topics"),
    _own("kafka-properties", nonempty, "a file of librdkafka properties, as for SASL and TLS"),
    _own("kafka-topic-prefix", values.topic_part, "the first part of each topic (default: seldon)"),
    _own("kafka-namespace", values.topic_part, "the second part of each topic (default: default)"),
    _own("kafka-consumer-group", nonempty, "servers that share it share work (default: pyruntime)"),
    _own("kafka-steps", boolean, "call steps, and serve models, on their topics (default: false)"),
    _own("kafka-max-in-flight", integer(1), "unfinished records, per topic (default: 256)"),
    _own(
        "kafka-step-timeout-secs",
        integer(1),
        "how long an HTTP or gRPC request waits for a step's topic (default: 60)",
    ),
    # HTTP
    _honoured("allow-http", boolean, "serve HTTP (default: true)"),
    _honoured("http-address", nonempty, _ADDRESS),
    _honoured("http-port", values.port, "0 picks a free port (default: 8000)"),
    _honoured("reuse-http-port", boolean, _REUSE),
    _honoured("http-header-forward-pattern", values.header_pattern, _FORWARD),
    _honoured("http-max-input-size", integer(1, 2**63 - 1), "in bytes (default: 64 MiB)"),
    _own(
        "http-allowed-host",
        values.host_name,
        "a name that Host and Origin may have on the HTTP ports, or *; repeatable",
    ),
    _own("http-use-ssl", boolean, "use TLS (default: false)"),
    _own("http-use-ssl-mutual", boolean, _MUTUAL),
    _own("http-server-cert", str, _CERTIFICATE),
    _own("http-server-key", str, _KEY),
    _own("http-root-cert", str, _AUTHORITIES),
    _honoured(
        "http-restricted-api",
        access.http_restriction,
        "APIS:KEY=VALUE; these APIs need the header KEY: VALUE; repeatable",
    ),
    _own(
        "restricted-api-file",
        access.restrictions_in_file,
        "a file with one APIS:KEY=VALUE on each line, for both protocols; repeatable",
    ),
    # gRPC
    _honoured("allow-grpc", boolean, "serve gRPC (default: true)"),
    _honoured("grpc-address", nonempty, _ADDRESS),
    _honoured("grpc-port", values.port, "0 picks a free port (default: 8001)"),
    _honoured("reuse-grpc-port", boolean, _REUSE),
    _honoured("grpc-header-forward-pattern", values.header_pattern, _FORWARD),
    _honoured(
        "grpc-infer-response-compression-level",
        choice("none", "low", "medium", "high"),
        "none (default), low, medium or high",
    ),
    _own("grpc-transport", choice("native", "grpcio"), "native (default), or the slower grpcio"),
    _honoured(
        "grpc-keepalive-time", integer(1), "milliseconds of silence before a ping (default: 30000)"
    ),
    _honoured(
        "grpc-keepalive-timeout", integer(1), "milliseconds to wait for its answer (default: 20000)"
    ),
    _honoured(
        "grpc-keepalive-permit-without-calls",
        boolean,
        "allow pings while no call is open (default: only with grpcio)",
    ),
    _honoured(
        "grpc-http2-max-pings-without-data",
        integer(),
        "the most pings to send in a row (default: 0, any number)",
    ),
    _honoured(
        "grpc-http2-min-recv-ping-interval-without-data",
        integer(),
        "milliseconds; a client's ping that comes sooner is a strike (default: 300000)",
    ),
    _honoured(
        "grpc-http2-max-ping-strikes",
        integer(),
        "the most strikes (default: 2 if the interval is given, else 0, any number)",
    ),
    _honoured(
        "grpc-max-connection-age",
        integer(),
        "milliseconds until a client must reconnect (default: 0, never)",
    ),
    _honoured(
        "grpc-max-connection-age-grace",
        integer(),
        "milliseconds more for its open calls (default: 0, no limit)",
    ),
    _honoured("grpc-use-ssl", boolean, "use TLS (default: false)"),
    _honoured("grpc-use-ssl-mutual", boolean, _MUTUAL),
    _honoured("grpc-server-cert", str, _CERTIFICATE),
    _honoured("grpc-server-key", str, _KEY),
    _honoured("grpc-root-cert", str, _AUTHORITIES),
    _honoured(
        "grpc-restricted-protocol",
        access.grpc_restriction,
        "APIS:KEY=VALUE; these APIs need the metadata triton-grpc-protocol-KEY; repeatable",
    ),
    # SageMaker and Vertex AI
    _honoured("allow-sagemaker", boolean, "serve SageMaker's routes (default: false)"),
    _own("sagemaker-address", nonempty, _PLATFORM_ADDRESS),
    _honoured("sagemaker-port", values.port, "0 picks a free port (default: 8080)"),
    _own("sagemaker-use-ssl", boolean, _AS_HTTP),
    _honoured("sagemaker-safe-port-range", values.port_range, "LOW-HIGH, for the other endpoints"),
    _honoured("allow-vertex-ai", boolean, "serve Vertex AI's routes (default: on Vertex AI)"),
    _own("vertex-ai-address", nonempty, _PLATFORM_ADDRESS),
    _honoured("vertex-ai-port", values.port, "0 picks a free port (default: 8080)"),
    _own("vertex-ai-use-ssl", boolean, _AS_HTTP),
    _honoured("vertex-ai-default-model", str, "the model behind the predict route"),
    # Metrics
    _honoured("allow-metrics", boolean, "serve Prometheus metrics (default: true)"),
    _honoured("metrics-address", nonempty, _ADDRESS),
    _honoured("metrics-port", values.port, "0 picks a free port (default: 8002)"),
    _own("metrics-use-ssl", boolean, _AS_HTTP),
    _honoured("allow-cpu-metrics", boolean, "include the host's CPU and memory (default: true)"),
    _honoured("allow-gpu-metrics", boolean, "include the GPUs' load and memory (default: true)"),
    _honoured("metrics-interval-ms", number, "the time between readings of GPUs (default: 2000)"),
    _honoured("metrics-config", setting, "SETTING=VALUE; repeatable"),
    # Logs and traces
    _honoured("log-verbose", values.verbosity, "1 or more logs verbose records (default: 0)"),
    _honoured("log-info", boolean, "log information (default: true)"),
    _honoured("log-warning", boolean, "log warnings (default: true)"),
    _honoured("log-error", boolean, "log errors (default: true)"),
    _honoured("log-format", choice("default", "ISO8601"), "default or ISO8601"),
    _honoured("log-file", str, "append the log to this file, in place of standard error"),
    _honoured("trace-config", setting, "[MODE,]SETTING=VALUE; repeatable"),
    _honoured("trace-file", str, "older form of --trace-config triton,file="),
    _honoured("trace-level", values.trace_level, "older form of --trace-config level="),
    _honoured("trace-rate", integer(), "older form of --trace-config rate="),
    _honoured("trace-count", integer(-1), "older form of --trace-config count="),
    _honoured(
        "trace-log-frequency", integer(), "older form of --trace-config triton,log-frequency="
    ),
    *_no_effect(
        "one event loop serves every endpoint, and has no pools to size",
        {
            "http-thread-count": _any_integer,
            "grpc-infer-thread-count": _any_integer,
            "grpc-infer-allocation-pool-size": _any_integer,
            "grpc-max-response-pool-size": _any_integer,
            "sagemaker-thread-count": _any_integer,
            "vertex-ai-thread-count": _any_integer,
            "buffer-manager-thread-count": _any_integer,
        },
    ),
    *_no_effect(
        "every GPU is used as it is, and copies between two go through pinned memory",
        {
            "enable-peer-access": boolean,
            "cuda-virtual-address-size": str,
            "min-supported-compute-capability": number,
        },
    ),
    *_no_effect(
        "no shared library is loaded as a plug-in",
        {"backend-directory": str, "repoagent-directory": str, "cache-directory": str},
    ),
    *_no_effect(
        "there is no rate limiter",
        {"rate-limit": choice("off", "execution_count"), "rate-limit-resource": str},
    ),
    *_no_effect("workers are not bound to cores or NUMA nodes", {"host-policy": setting}),
    *_refused(
        "nothing measures a GPU's free memory at a load; use --cuda-memory-pool-byte-size, and "
        "limit each model in its own settings",
        {"model-load-gpu-limit": str},
    ),
    *_refused(
        "all repositories share one namespace; give each model a name of its own",
        {"model-namespacing": boolean},
    ),
)
