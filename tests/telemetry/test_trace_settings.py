"""The trace-settings extension, on both protocols."""

import pytest
from harness import serve, write_expression
from tritonclient.utils import InferenceServerException

CHANGEABLE = ("trace_level", "trace_rate", "trace_count", "log_frequency")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("settings")
    write_expression(root / "models", "echo", "x")
    flags = (f"--trace-config=triton,file={root}/t", "--trace-config=rate=50")
    with serve(root / "models", *flags) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def update(request, server):
    """Changes settings, and returns them all as HTTP spells them."""
    with server.http_client() as http, server.grpc_client() as grpc:

        def over_http(model="", **settings):
            return http.update_trace_settings(model, settings)

        def over_grpc(model="", **settings):
            reply = grpc.update_trace_settings(model, settings).settings
            return {k: v.value if k == "trace_level" else v.value[0] for k, v in reply.items()}

        yield over_http if request.param == "http" else over_grpc
        for model in ("echo", ""):
            over_http(model, **dict.fromkeys(CHANGEABLE))


def test_settings_start_as_the_flags_say_and_are_text(server, update):
    settings = update()
    assert settings == server.http_client().get_trace_settings()
    assert settings.pop("trace_file").endswith("/t")
    assert settings == {
        "trace_level": ["OFF"],
        "trace_rate": "50",
        "trace_count": "-1",
        "log_frequency": "0",
        "trace_mode": "triton",
    }
    assert "trace" in server.http_client().get_server_metadata()["extensions"]


def test_a_model_follows_the_global_settings_except_where_it_has_its_own(update):
    update("echo", trace_count="5")
    shared = update(trace_rate="7", trace_count="100", trace_level=["TIMESTAMPS", "TENSORS"])
    assert update("echo") == shared | {"trace_count": "5"}
    assert update("echo", trace_count=None) == shared


def test_clearing_a_global_setting_restores_the_flag(update):
    assert update(trace_rate="7")["trace_rate"] == "7"
    assert update(trace_rate=None)["trace_rate"] == "50"


def test_a_count_goes_on_when_another_setting_changes(server, update):
    update(trace_level=["TIMESTAMPS"], trace_rate="1", trace_count="3")
    server.infer("echo", [0])
    assert update(log_frequency="10")["trace_count"] == "2"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"trace_file": "/elsewhere"}, "can not be updated through network protocol"),
        ({"trace_rate": "-1"}, "'trace_rate': found '-1'; expected a whole number from 0"),
        ({"trace_count": "-2"}, "'trace_count': found '-2'"),
        ({"trace_level": ["OFF", "TIMESTAMPS"]}, "list of TIMESTAMPS and TENSORS"),
        ({"trace_level": ["TIMESTAMPS"], "trace_rate": "0"}, "sample rate must be non-zero"),
        ({"trace_rat": "1"}, "only trace_level, trace_rate"),
        ({"model": "nobody"}, "Request for unknown model"),
    ],
)
def test_a_refused_update_changes_nothing(update, settings, problem):
    before = update()
    with pytest.raises(InferenceServerException, match=problem):
        update(log_frequency="3", **settings)
    assert update() == before
