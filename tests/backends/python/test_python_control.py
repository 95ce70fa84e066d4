"""What Python models do over their workers' control sockets: configs, logs and readiness."""

import json
import re

import pytest
from harness import X_TO_Y, launch, refusal, serve, wait_until, write_model
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException
from wire import fetch

COMPLETING = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        pb_utils.Logger.log_info("completing " + pb_utils.get_model_dir())
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "Y", "data_type": "TYPE_FP32", "dims": [-1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("Y", one.inputs()[0].as_numpy() + 1)])
            for one in requests
        ]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_scripted(folder, "scripted")
    (write_model(folder, "bare", "", COMPLETING) / "config.pbtxt").unlink()
    write_model(folder, "partial", 'input { name: "X" } instance_group { count: 2 }', COMPLETING)
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as server:
        yield server


def set_log(server, **settings):
    assert fetch(server.http, "/v2/logging", json.dumps(settings).encode()).status == 200


@pytest.mark.parametrize("model", ["bare", "partial"])
def test_model_completes_its_configuration_once(server, repository, model):
    with server.http_client() as client:
        config = client.get_model_config(model)
    assert config["max_batch_size"] == 4
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    assert server.infer(model, [[1, 2]])["Y"].tolist() == [[2, 3]]
    assert server.log().count(f"completing {repository / model / '1'}") == 1


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("set_max_batch_size(2)", "has max_batch_size 4, but the model takes at most 2"),
        ("set_dynamic_batching()", "the configuration has sequence_batching"),
        ("add_input({'name': 'X', 'data_type': 'TYPE_INT8', 'dims': [1]})", "TYPE_FP32.*TYPE_INT8"),
        ("add_input({'name': 'X', 'data_type': 'TYPE_FP32', 'dims': [2]})", r"dims \[1\].*\[2\]"),
        ("add_input(dict(X, optional=True))", "optional False"),
        ("add_input({'name': 'Z', 'dims': [1]})", "input 'Z' is missing 'data_type'"),
        ("add_output(dict(X, optional=True))", "contains property other than"),
        ("set_model_transaction_policy({'decoupled': False})", "decoupled is True"),
        ("set_model_transaction_policy({'other': True})", "only 'decoupled'"),
    ],
)
def test_completing_cannot_contradict_the_configuration(server, call, error):
    tensor = {"name": "X", "data_type": "TYPE_FP32", "dims": [1], "optional": False}
    config = {
        "name": "m",
        "max_batch_size": 4,
        "input": [tensor],
        "output": [],
        "sequence_batching": {},
        "model_transaction_policy": {"decoupled": True},
    }
    with pytest.raises(InferenceServerException, match=f"ValueError: .*{error}"):
        run_in(server, f"X = {tensor}; pb_utils.ModelConfig({json.dumps(config)!r}).{call}")


def test_completing_must_return_the_configuration(tmp_path):
    write_model(tmp_path, "forgetful", "", COMPLETING.replace("return config", "pass"))
    assert "must return the pb_utils.ModelConfig" in refusal(tmp_path)


def test_records_obey_the_servers_settings_as_they_change(server):
    say = (
        "for log in Logger.log_verbose, Logger.log_info, Logger.log_warn: log(log.__name__ + {!r})"
    )
    run_in(server, say.format(" one"))
    wait_until(lambda: "log_warn one" in server.log())
    set_log(server, log_verbose_level=1, log_info=False)
    run_in(server, say.format(" two"))
    wait_until(lambda: "log_warn two" in server.log())
    set_log(server, log_verbose_level=0, log_info=True)
    said = re.findall(r"(?m)^(\w).* <string>:1\] \[scripted_0\] log_(\w+ \w+)$", server.log())
    assert said == [("I", "info one"), ("W", "warn one"), ("I", "verbose two"), ("W", "warn two")]


def test_long_records_from_many_threads_arrive_whole(server):
    run_in(
        server,
        """
        with ThreadPoolExecutor(4) as pool:
            pool.map(Logger.log_error, [letter * 300_000 for letter in "abcd"])
        """,
    )
    wait_until(lambda: all(f"] {letter * 300_000}\n" in server.log() for letter in "abcd"))


def test_threads_each_get_their_own_answer(server):
    code = """
        with ThreadPoolExecutor(8) as pool:
            result = list(pool.map(pb_utils.is_model_ready, ["bare", "absent"] * 100))
    """
    assert run_in(server, code) == [True, False] * 100


def test_last_words_of_a_crash_and_of_finalize_are_logged(tmp_path):
    write_scripted(tmp_path, "scripted")
    with launch(tmp_path) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with pytest.raises(InferenceServerException):
            run_in(server, "Logger.log_error('last ' + 'words'); os._exit(3)")
        assert "last words" in server.log()
        run_in(server, "self.finalize = lambda: Logger.log_info('good' + 'bye')")
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "goodbye" in server.log()


def test_load_failures_traceback_appears_once(tmp_path):
    source = """
        class TritonPythonModel:
            def initialize(self, args): {}["weights"]
            def execute(self, requests): ...
    """
    write_model(tmp_path, "faulty", X_TO_Y + "instance_group { count: 3 }", source)
    log = refusal(tmp_path)
    assert log.count("Traceback") == 1
    assert "in initialize" in log
