"""Every flag, in the order of --help and of the manual's table, which is generated from FLAGS.

A flag that sets one field is declared in fields.py. Those here are combined by resolve.py.
"""

from collections.abc import Iterator

from pyruntime.options import access, fields, values
from pyruntime.options.flag_parser import Flag, Reader, Status, flags_of
from pyruntime.options.values import boolean, byte_size, choice, integer, nonempty, number, setting


def _honoured(name: str, read: Reader | None, note: str, alias: str = "") -> Flag:
    return Flag(name, Status.HONOURED, read, note, alias)


def _own(name: str, read: Reader, note: str) -> Flag:
    return Flag(name, Status.OWN, read, note)


def _no_effect(why: str, readers: dict[str, Reader]) -> Iterator[Flag]:
    return (Flag(name, Status.NO_EFFECT, read, why) for name, read in readers.items())


_ADDRESS = "where to listen; 0.0.0.0 accepts other hosts (default: 127.0.0.1)"
_PLATFORM_ADDRESS = "where to listen (default: 0.0.0.0 on the platform, else 127.0.0.1)"
_REUSE = "let other servers with this flag listen on the same port"
_MUTUAL = "use TLS, and require a certificate of every client (default: false)"
_AS_HTTP = "use TLS, with the HTTP port's files (default: if that port does)"
_CERTIFICATE = "a PEM file: the server's certificate, then any intermediate ones"
_KEY = "a PEM file: the certificate's key, with no passphrase"
_AUTHORITIES = "a PEM file: the authorities that sign clients' certificates"
_NO_GPU_LIMIT = (
    "nothing measures a GPU's free memory at a load; use --cuda-memory-pool-byte-size, and "
    "limit each model in its own settings"
)
_ONE_NAMESPACE = "all repositories share one namespace; give each model a name of its own"
_any_integer = integer(-(2**63), 2**63 - 1)
_SERVER = flags_of(fields.Options).values()  # split below, so that --help groups them by endpoint

FLAGS = (
    *(flag for flag in _SERVER if not flag.name.startswith(("http-", "grpc-"))),
    _honoured(
        "cuda-memory-pool-byte-size",
        values.gpu_and_bytes,
        "GPU:BYTES, the most that tensors may take on a GPU (default: a quarter); repeatable",
    ),
    *flags_of(fields.GpuOptions).values(),
    # Models
    _honoured("model-repository", nonempty, "a folder or URL of models; repeatable", "model-store"),
    _own("graph", nonempty, "a file or folder of KServe or Seldon manifests; repeatable"),
    _honoured(
        "model-control-mode", choice("none", "poll", "explicit"), "none (default), poll or explicit"
    ),
    _honoured("load-model", nonempty, "in explicit mode, a model to start with, or *; repeatable"),
    _own(
        "fuse-steps",
        values.ensemble_and_steps,
        "ENSEMBLE[:STEP,STEP...], steps to run in one worker, with no isolation; repeatable",
    ),
    *flags_of(fields.RepositoryOptions).values(),
    _honoured("disable-auto-complete-config", None, "every config must be complete as written"),
    _honoured("strict-model-config", boolean, "older form of --disable-auto-complete-config"),
    _honoured("model-load-thread-count", integer(), "the most models that load at once"),
    _honoured("backend-config", setting, "[BACKEND,]default-max-batch-size=N; repeatable"),
    _honoured("cache-config", setting, "local,size=BYTES turns the response cache on"),
    _honoured("response-cache-byte-size", byte_size, "older form of --cache-config"),
    # Seldon pipelines and Kafka
    *flags_of(fields.PipelineOptions).values(),
    *flags_of(fields.KafkaOptions).values(),
    # HTTP
    _honoured("allow-http", boolean, "serve HTTP (default: true)"),
    _honoured("http-address", nonempty, _ADDRESS),
    _honoured("http-port", values.port, "0 picks a free port (default: 8000)"),
    _honoured("reuse-http-port", boolean, _REUSE),
    *(flag for flag in _SERVER if flag.name.startswith("http-")),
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
    *(flag for flag in _SERVER if flag.name.startswith("grpc-")),
    *flags_of(fields.KeepaliveOptions).values(),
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
    *flags_of(fields.MetricsOptions).values(),
    _honoured("metrics-config", setting, "SETTING=VALUE; repeatable"),
    # Logs and traces
    *flags_of(fields.LogOptions).values(),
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
    Flag("model-load-gpu-limit", Status.REFUSED, str, _NO_GPU_LIMIT),
    Flag("model-namespacing", Status.REFUSED, boolean, _ONE_NAMESPACE),
)
