"""From flags and environment variables to Options."""

import pytest

from pyruntime.options.access import Tls
from pyruntime.options.fields import Address, ControlMode, LogOptions, TraceOptions
from pyruntime.options.flag_parser import Status
from pyruntime.options.flags import FLAGS
from pyruntime.options.resolve import parse_options

VERTEX_AI = {"AIP_PREDICT_ROUTE": "/predict", "AIP_HEALTH_ROUTE": "/health"}


def parse(flags="", **environment):
    return parse_options(["--model-repository=m", *flags.split()], environment)


def usage_error(capsys, argv, **environment):
    with pytest.raises(SystemExit) as stop:
        parse_options(argv, environment)
    assert stop.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_defaults_are_tritons_ports_on_loopback():
    options = parse()
    assert [options.http, options.grpc, options.metrics] == [
        Address("http", "127.0.0.1", 8000),
        Address("grpc", "127.0.0.1", 8001),
        Address("metrics", "127.0.0.1", 8002),
    ]
    assert options.sagemaker is options.vertex_ai is options.allows_client_shm is None
    assert options.exits_on_error
    assert options.without_effect == ()


@pytest.mark.parametrize(("yes", "no"), [("true", "false"), ("ON", "Off"), ("1", "0")])
def test_booleans_are_spelled_as_triton_spells_them(yes, no):
    assert parse(f"--log-verbose {yes}").log.verbose_level == 1
    assert parse(f"--exit-on-error {no} --exit-on-error={yes}").exits_on_error
    assert not parse(f"--exit-on-error={yes} --exit-on-error {no}").exits_on_error


def test_a_flag_may_be_cut_short_and_repositories_add_up():
    options = parse("--model-repo s3://bucket/models --model-store=m --model-store n")
    assert options.repository.locations == ("m", "s3://bucket/models", "n")


def test_model_control_flags():
    repository = parse(
        "--model-control-mode=EXPLICIT --load-model a --load-model=b --strict-model-config=true "
        "--backend-config=default-max-batch-size=8 "
        "--backend-config=onnxruntime,default-max-batch-size=2"
    ).repository
    assert (repository.control_mode, repository.startup_models) == (
        ControlMode.EXPLICIT,
        ("a", "b"),
    )
    assert repository.default_max_batch_sizes == {"": 8, "onnxruntime": 2}
    assert not repository.completes_configs


def test_trace_config_outranks_the_older_flags():
    assert parse(
        "--trace-config rate=5 --trace-rate 9 --trace-count -1 --trace-level=MAX --trace-file=t "
        "--trace-config level=tensors --trace-config opentelemetry,resource=service.name=a,b"
    ).trace == TraceOptions(
        levels=("TIMESTAMPS", "TENSORS"), rate=5, file="t", resource={"service.name": "a,b"}
    )
    assert parse("--trace-level=OFF --trace-config=level=TIMESTAMPS").trace.levels == ()


def test_metrics_and_cache_settings():
    options = parse(
        "--metrics-config summary_quantiles=0.9:0.01,0.5:0.05 --cache-config local,size=9"
    )
    assert options.metrics_config.summary_quantiles == (0.5, 0.9)
    assert options.cache_bytes == parse("--response-cache-byte-size=9").cache_bytes == 9


def test_what_has_no_effect_is_listed_once_and_without_its_value():
    assert parse(
        "--http-thread-count=4 --http-thread-count=8 --cache-config=redis,password=secret "
        "--backend-config=python,shm-default-byte-size=1 --grpc-use-ssl=false"
    ).without_effect == (
        "--http-thread-count",
        "--backend-config=python,shm-default-byte-size",
        "--cache-config=redis,password",
    )


@pytest.mark.parametrize("name", [flag.name for flag in FLAGS if flag.status is Status.REFUSED])
def test_a_flag_whose_loss_would_matter_is_refused(name, capsys):
    assert f"--{name} is refused" in usage_error(capsys, ["--model-store=m", f"--{name}=true"])


@pytest.mark.parametrize(
    "flags",
    [
        "--exit-on-error=maybe",
        "--http-port=65536",
        "--metrics-port=8000",
        "--exit-timeout-secs=-1",
        "--pool-byte-size=2G",
        "--invented=1",
        "--load-model=a",
        "--load-model=* --load-model=a --model-control-mode=explicit",
        "--model-config-name=../x",
        "--http-header-forward-pattern=(",
        "--http-max-input-size=0",
        "--http-thread-count=many",
        "--trace-config=rate",
        "--trace-config=rate=often",
        "--metrics-config=summary_quantiles=0.5",
        "--cache-config=local,size=1 --response-cache-byte-size=1",
        "--sagemaker-safe-port-range=9000-9999 --allow-sagemaker=true",
        "--allow-vertex-ai=true",
        "--model-load-gpu-limit=0:0.5",
        "--grpc-server-key=k",
        "--http-server-cert=c",
        "--cache-config=local,sise=1024",
        "--metrics-config=summary_latency=true",
        "--trace-config=triton,fiel=traces.json",
        "--backend-config=tensorrt,plugins=custom.so",
        "--grpc-keepalive-time=-1",
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, capsys):
    assert flags.split("=")[0] in usage_error(capsys, ["--model-store=m", *flags.split()])


def test_flags_that_turn_tls_on_in_triton_do_so_here():
    flags = "--grpc-use-ssl-mutual=false --grpc-server-cert=c --grpc-server-key=k"
    assert parse(flags).grpc.tls == Tls("c", "k")
    assert parse("--grpc-use-ssl-mutual=false").grpc.tls is None
    assert parse("--grpc-server-key=k --grpc-use-ssl=false").without_effect == (
        "--grpc-server-key",
    )


def test_a_repository_is_required(capsys):
    assert "--model-repository" in usage_error(capsys, [])


def test_an_endpoint_that_is_off_needs_no_port_of_its_own():
    assert parse("--allow-http=false --metrics-port=8000").http is None


def test_platform_endpoints_stay_on_loopback_elsewhere():
    assert parse("--allow-sagemaker=true").sagemaker == Address("sagemaker", "127.0.0.1", 8080)
    assert parse("--allow-vertex-ai=true", **VERTEX_AI).vertex_ai.host == "127.0.0.1"
    assert parse(SAGEMAKER_BIND_TO_PORT="9000", SAGEMAKER_TRITON_LOG_INFO="0") == parse()


def test_vertex_ai_needs_no_flags():
    environment = VERTEX_AI | {
        "AIP_MODE": "PREDICTION",
        "AIP_HTTP_PORT": "7080",
        "AIP_STORAGE_URI": "gs://bucket/models",
    }
    options = parse_options([], environment)
    assert options.vertex_ai == Address("vertex-ai", "0.0.0.0", 7080)
    assert options.repository.locations == ("gs://bucket/models",)
    assert options.http is options.grpc is None
    typed = parse("--allow-http=true --vertex-ai-port=1", **environment)
    assert (typed.http.port, typed.vertex_ai.port, typed.repository.locations) == (8000, 1, ("m",))


def test_with_no_repository_sagemakers_variables_configure_the_server():
    environment = {
        "SAGEMAKER_BIND_TO_PORT": "9000",
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "chain",
        "SAGEMAKER_TRITON_ALLOW_METRICS": "true",
        "SAGEMAKER_TRITON_LOG_INFO": "false",
        "SAGEMAKER_TRITON_ADDITIONAL_ARGS": "--load-model helper --log-format=ISO8601",
    }
    options = parse_options(["--allow-sagemaker=true"], environment)
    assert options.sagemaker == Address("sagemaker", "0.0.0.0", 9000)
    assert (options.http, options.grpc, options.metrics.port) == (None, None, 8002)
    assert options.repository.locations == ("/opt/ml/model",)
    assert options.repository.startup_models == ("helper", "chain")
    assert options.log == LogOptions(info=False, format="ISO8601")
    multi = parse_options(["--allow-sagemaker=true"], {"SAGEMAKER_MULTI_MODEL": "true"})
    assert (multi.repository.locations, multi.sagemaker_config.ping_mode) == ((), "live")


def test_the_namespacing_that_sagemakers_script_asks_for_is_let_through():
    options = parse("--allow-sagemaker=true --model-namespacing=true")
    assert options.without_effect == ("--model-namespacing",)


@pytest.mark.parametrize("name", ["SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_TRITON_INFERENCE_TYPE"])
def test_a_bad_variable_is_refused_by_name(name, capsys):
    assert name in usage_error(capsys, ["--allow-sagemaker=true"], **{name: "wrong"})
