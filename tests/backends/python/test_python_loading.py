"""Python models that load and unload other models."""

import json

import pytest
from harness import EXPRESSION_MODEL, serve, write_chain, write_expression
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException

LOADS_FIRST = {
    "needy": "needed",
    "circular": "circular",
    "ping": "pong",
    "pong": "ping",
    "inside": "around",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_scripted(repository, "scripted")
    for name in ("plus", "step", "needed"):
        write_expression(repository, name, "x + 1")
    write_chain(repository, "chain", ["step"])
    for name, other in LOADS_FIRST.items():
        initialize = f"def initialize(self, args): pb_utils.load_model({other!r})\n"
        write_scripted(repository, name, methods=initialize)
    write_chain(repository, "around", ["inside"])
    flags = ["--model-control-mode=explicit", "--allow-model-upload=true"]
    flags += [f"--load-model={name}" for name in ("scripted", "needy")]
    with serve(repository, *flags) as server:
        yield server


def test_model_loads_and_unloads_another(server):
    code = """
        result = [pb_utils.is_model_ready("plus")]
        pb_utils.load_model(model_name="plus")
        result += [pb_utils.is_model_ready("plus", version) for version in ("", "1", "2")]
        pb_utils.unload_model("plus")
        result += [pb_utils.is_model_ready("plus")]
    """
    assert run_in(server, code) == [False, True, True, False, False]


def test_model_loads_another_while_it_initializes(server):
    assert server.infer("needed", [1])["Y"].tolist() == [2]


def test_names_may_be_bytes_as_they_come_from_an_input(server):
    code = """
        x = pb_utils.Tensor("X", np.ones(1, np.float32))
        call = pb_utils.InferenceRequest(
            model_name=b"needed", inputs=[x], requested_output_names=[b"Y"]
        )
        result = [pb_utils.is_model_ready(b"needed"), call.exec().has_error()]
    """
    assert run_in(server, code) == [True, False]


def test_unloading_dependents_takes_an_ensembles_steps(server):
    code = """
        pb_utils.load_model("chain")
        result = [pb_utils.is_model_ready("step")]
        pb_utils.unload_model("chain", unload_dependents=True)
        result += [pb_utils.is_model_ready("step")]
    """
    assert run_in(server, code) == [True, False]


def test_model_loads_another_from_a_config_and_files(server):
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"backend": "python", "input": [{"name": "X", **tensor}]}
    config["output"] = [{"name": "Y", **tensor}]
    source = EXPRESSION_MODEL.format("x * os.path.getsize(pb_utils.get_model_dir() + '/data')")
    files = f"{{'file:1/model.py': {source.encode()}, 'file:1/data': bytes(1 << 20)}}"
    run_in(server, f"pb_utils.load_model('made', {json.dumps(config)!r}, {files})")
    assert server.infer("made", [1])["Y"].tolist() == [1 << 20]


def test_failed_load_is_an_exception_in_the_model(server):
    with pytest.raises(InferenceServerException, match=r"Exception: .*failed to load 'absent'"):
        run_in(server, "pb_utils.load_model('absent')")
    with pytest.raises(InferenceServerException, match="would wait for itself"):
        run_in(server, "pb_utils.load_model('circular')")
    run_in(server, "pb_utils.unload_model('circular'); pb_utils.unload_model('absent')")


@pytest.mark.parametrize("model", ["ping", "inside"])
def test_models_whose_loads_wait_for_each_other_fail_and_do_not_hang(server, model):
    with server.grpc_client() as client:
        with pytest.raises(InferenceServerException, match=f"'{model}' is still loading"):
            client.load_model(model, client_timeout=60)
        for name in (model, LOADS_FIRST[model]):
            client.unload_model(name)
