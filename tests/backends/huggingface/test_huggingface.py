"""The huggingface backend in the server, configured by config.pbtxt or model-settings.json."""

import contextlib
import http.client
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers as hf
from harness import serve, write_model
from huggingface_models import assert_close, save_image_model, save_text_model
from mlserver_protocol import Refusal, infer, tensor
from PIL import Image
from tritonclient.utils import InferenceServerException

TEXTS = ["good", "this film is very very bad", "one two film"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("huggingface")
    config = """
        backend: "huggingface"
        parameters { key: "task" value { string_value: "text-classification" } }
        max_batch_size: 4
        dynamic_batching { max_queue_delay_microseconds: 60000000 }
    """
    save_text_model(write_model(root, "batched", config) / "1", hf.BertForSequenceClassification)
    save_text_model(root / "settings/weights", hf.BertForSequenceClassification)
    save_image_model(write_model(root, "vit", 'backend: "huggingface"') / "1")
    settings = {
        "implementation": "mlserver_huggingface.HuggingFaceRuntime",
        "parameters": {"uri": "./weights", "extra": {"task": "text-classification"}},
    }
    (root / "settings/model-settings.json").write_text(json.dumps(settings))
    return root


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    """As if PyAV were not installed."""
    folder = tmp_path_factory.mktemp("without-av")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['av'] = None")
    env = {"PYTHONPATH": str(folder)}
    with serve(repository, "--model-control-mode=explicit", env=env) as server:
        with server.grpc_client() as client:
            for model in repository.iterdir():
                client.load_model(model.name)
        yield server


@pytest.fixture(scope="module")
def pipeline(repository):
    return hf.pipeline("text-classification", str(repository / "batched/1"))


def test_the_output_is_as_mlserver_gives_it(server, pipeline):
    (output,) = infer(server, "settings", tensor("array_inputs", TEXTS, "str"))["outputs"]
    assert_close([json.loads(one) for one in output.pop("data")], pipeline(TEXTS))
    assert output == {
        "name": "output",
        "datatype": "BYTES",
        "shape": [3, 1],
        "parameters": {"content_type": "hg_jsonlist"},
    }


def test_tritonclient_needs_no_content_type(server, pipeline):
    inputs = {"args": np.array([b"good"], object), "top_k": np.array([2], np.int32)}
    rows = server.infer("settings", inputs)["output"]
    assert_close([json.loads(one) for (one,) in rows], pipeline("good", top_k=2))


def test_requests_share_a_batch_in_which_a_bad_one_fails_alone(server, pipeline):
    def classify(text):
        try:
            return json.loads(infer(server, "batched", text)["outputs"][0]["data"][0])
        except Refusal as refusal:
            return refusal.status

    inputs = [tensor("args", ["{"], "hg_json"), *(tensor("args", [text]) for text in TEXTS)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(classify, inputs)), [400, *pipeline(TEXTS)])
    assert server.statistics("batched").execution_count == 1


def test_batching_is_on_by_default(server):
    with server.http_client() as client:
        config = client.get_model_config("settings")
    assert config["max_batch_size"] == 4
    assert "dynamic_batching" in config


def post(server, path, body, headers={}):  # noqa: B006
    connection = http.client.HTTPConnection(server.http)
    with contextlib.closing(connection):
        connection.request("POST", path, body if headers else json.dumps(body), headers)
        reply = connection.getresponse()
        content = reply.read()
    assert reply.status == 200, content
    return content if headers else json.loads(content)


def test_generate_takes_a_text_and_parameters(server, pipeline):
    body = {"text_input": "good", "parameters": {"top_k": 2}}
    reply = post(server, "/v2/models/settings/generate", body)
    assert_close([json.loads(one) for one in reply["output"]], pipeline("good", top_k=2))


def test_generate_takes_lists_and_objects(server, pipeline):
    pair = {"text": "good", "text_pair": "very bad"}
    reply = post(server, "/v2/models/settings/generate", {"id": "7", "inputs": [pair, "one"]})
    assert_close([json.loads(one) for one in reply["output"]], pipeline([pair, "one"]))


def test_v1_instances_are_subjects(server, pipeline):
    reply = post(server, "/v1/models/settings:predict", {"instances": TEXTS})
    assert_close([json.loads(one) for (one,) in reply["predictions"]], pipeline(TEXTS))


def test_a_raw_body_is_an_image(server):
    file = io.BytesIO()
    Image.new("RGB", (20, 30), "red").save(file, "JPEG")
    raw = {"Inference-Header-Content-Length": "0"}
    reply = post(server, "/v2/models/vit/infer", file.getvalue(), raw)
    ((expected,),) = server.infer("vit", {"images": np.array([file.getvalue()], object)})["output"]
    assert reply.endswith(expected)


def test_no_images_give_no_rows(server):
    assert server.infer("vit", {"images": np.zeros((0, 1), object)})["output"].shape == (0, 1)


def test_an_override_cannot_choose_other_code(repository):
    kwargs = {"model_kwargs": {"string_value": '{"trust_remote_code": true}'}}
    override = json.dumps({"backend": "huggingface", "parameters": kwargs})
    with (
        serve(repository, "--model-control-mode=explicit") as server,
        server.grpc_client() as client,
        pytest.raises(InferenceServerException, match=r"model_kwargs is .*--allow-model-upload"),
    ):
        client.load_model("batched", config=override)
