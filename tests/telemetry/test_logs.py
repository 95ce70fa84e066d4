"""The log's flags, and the log-settings extension."""

import json
import re

import numpy as np
import pytest
from harness import X_TO_Y, refusal, serve, wait_until, write_model
from tritonclient.utils import InferenceServerException
from wire import fetch

# Logs its input at each level.
TALKER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        text = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()[0].decode()
        for level in ("verbose", "info", "warn", "error"):
            getattr(pb_utils.Logger, "log_" + level)(f"{level} {text}")
        return [pb_utils.InferenceResponse([])]
"""

DEFAULTS = {
    "log_info": True,
    "log_warning": True,
    "log_error": True,
    "log_verbose_level": 0,
    "log_format": "default",
}


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "server.log"
    path.write_text("an earlier run\n")
    return path


@pytest.fixture(scope="module")
def running(tmp_path_factory, log_file):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "talker", X_TO_Y.replace("FP32", "STRING"), TALKER)
    with serve(root, f"--log-file={log_file}", "--http-thread-count=3", "--rate-limit=off") as one:
        yield one


@pytest.fixture
def server(running):
    yield running
    assert update(running, DEFAULTS).status == 200


@pytest.fixture
def talk(server, log_file):
    def talk(text):
        """The records that it leaves. The error comes last."""
        start = log_file.stat().st_size
        server.infer("talker", {"X": np.array([text.encode()], object)})
        wait_until(lambda: b"error " in log_file.read_bytes()[start:])
        return log_file.read_bytes()[start:].decode()

    return talk


def update(server, settings):
    return fetch(server.http, "/v2/logging", json.dumps(settings).encode())


def test_the_file_is_appended_to_in_tritons_layout(server, log_file):
    text = log_file.read_text()
    assert text.startswith("an earlier run\n")
    started = rf"Started GRPCInferenceService at {server.grpc}$"
    assert re.search(rf"^I\d{{4}} \d\d:\d\d:\d\d\.\d{{6}} \d+ \S+:\d+\] {started}", text, re.M)
    assert server.log() == ""


def test_flags_without_effect_are_reported_in_one_warning(server, log_file):
    (line,) = [line for line in log_file.read_text().splitlines() if "no effect" in line]
    assert line.startswith("W")
    assert line.endswith("--http-thread-count --rate-limit")


def test_a_models_records_obey_the_settings(server, talk):
    assert re.findall(r"(\w+) first", talk("first")) == ["info", "warn", "error"]
    update(server, {"log_info": False, "log_warning": False, "log_verbose_level": 1})
    assert re.findall(r"(\w+) second", talk("second")) == ["verbose", "error"]
    update(server, {"log_format": "ISO8601"})
    assert re.search(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ E .*error third$", talk("third"), re.M)


def test_text_cannot_pose_as_a_record_or_drive_a_terminal(talk):
    assert "error 100%\\x1b[2J\\r\n  E0101 forged\n" in talk("100%\x1b[2J\r\nE0101 forged")


def test_both_protocols_share_typed_settings(server, log_file):
    with server.grpc_client() as grpc, server.http_client() as http:
        assert "logging" in http.get_server_metadata()["extensions"]
        grpc.update_log_settings({"log_verbose_level": 2, "log_error": False, "log_info": None})
        changed = DEFAULTS | {"log_verbose_level": 2, "log_error": False, "log_file": str(log_file)}
        assert http.get_log_settings() == changed
        assert http.update_log_settings(changed | {"log_format": "ISO8601"})["log_error"] is False
        settings = grpc.get_log_settings(as_json=True)["settings"]
        assert settings["log_format"] == {"string_param": "ISO8601"}
        assert settings["log_error"] == {"bool_param": False}
        assert settings["log_verbose_level"] == {"uint32_param": 2}
        with pytest.raises(InferenceServerException, match="can not be updated"):
            grpc.update_log_settings({"log_file": "elsewhere"})


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("log_file", "elsewhere", 501),
        ("log_info", "yes", 400),
        ("log_verbose_level", -1, 400),
        ("log_verbose_level", True, 400),
        ("log_format", ["json"], 400),
        ("log_colour", True, 400),
    ],
)
def test_a_bad_update_changes_nothing(server, name, value, status):
    assert update(server, {"log_warning": False, name: value}).status == status
    assert DEFAULTS.items() <= fetch(server.http, "/v2/logging").json().items()


@pytest.mark.parametrize(
    "body", [b"[]", b"{", b'{"log_info":' + b"[" * 60_000, b" " * 100_000], ids=len
)
def test_a_body_that_is_not_settings_is_refused(server, body):
    assert fetch(server.http, "/v2/logging", body).status == 400


def test_the_reason_for_exiting_reaches_standard_error_whatever_the_flags(tmp_path):
    flags = f"--log-file={tmp_path / 'log'}", "--log-error=false"
    (line,) = refusal(tmp_path / "absent", *flags).splitlines()
    assert "absent" in line
    assert line in (tmp_path / "log").read_text()


def test_a_log_file_that_cannot_be_opened_is_one_message(tmp_path):
    (line,) = refusal(tmp_path, f"--log-file={tmp_path}/absent/log").splitlines()
    assert "--log-file" in line
