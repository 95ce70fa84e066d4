"""Each field of a manifest or a model-settings.json is harmless, honoured, or refused by name."""

import json
import shutil
import sys

import pytest
import yaml
from harness import serve, write_expression
from manifest_reading import model_source, read_manifests
from manifest_writing import inference_service as service
from manifest_writing import seldon_model, sequence
from mlserver_protocol import infer, tensor

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.integrations.kserve.definition import graph_json_document
from pyruntime.integrations.kserve.graph_spec import read_spec
from pyruntime.repository.sources.model_source import Scratch

SKLEARN = "mlserver_sklearn.SKLearnModel"
HUGGINGFACE = "mlserver_huggingface.HuggingFaceRuntime"


def read(document, folder="."):
    return read_manifests(yaml.dump(document).encode(), f"{folder}/m.yaml")


@pytest.fixture
def fetched(tmp_path):
    """The configuration that a document comes to."""
    (tmp_path / "iris").mkdir()
    (tmp_path / "iris/model.pkl").touch()
    write_expression(tmp_path, "triton", "x")
    scratch = Scratch()

    def fetch(document):
        files = model_source(*read(document, tmp_path).documents, scratch).fetch(None)
        return read_config(files.folder)

    yield fetch
    scratch.close()


def sklearn(predictor={}, spec={}, **model):  # noqa: B006
    return service("m", {"sklearn": {"storageUri": "iris", **model}, **predictor}, **spec)


def huggingface(*args, **model):
    fields = {"modelFormat": {"name": "huggingface"}, "args": list(args), **model}
    return service("m", {"model": fields})


def annotated(document, annotations):
    return document | {"metadata": {"name": "m", "annotations": annotations}}


def extra_of(config):
    return json.loads(config.parameters["model_settings"].string_value)["parameters"]["extra"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (sklearn({"canaryTrafficPercent": 10}), "canaryTrafficPercent: this model would get all"),
        (sklearn(spec={"canary": [{"trafficPercent": 10}]}), "spec.canary: "),
        (sklearn({"logger": {"mode": "all"}}), "predictor.logger: requests are not sent"),
        (sklearn(spec={"explainer": {"art": {}}}), "spec.explainer: "),
        (sklearn({"containers": [{"name": "transformer-container"}]}), "predictor.containers: "),
        (sklearn({"initContainers": [{"name": "convert"}]}), "predictor.initContainers: "),
        (sklearn({"storageUris": [{"uri": "other"}]}), "predictor.storageUris: "),
        (sklearn({"minReplica": 1}), "predictor.minReplica: unknown field"),
        (sklearn(storage={"path": "other"}), "sklearn.storage: "),
        (sklearn(command=["python", "-m", "mine"]), "sklearn.command: "),
        (sklearn(confidential={"enabled": True}), "sklearn.confidential.enabled: "),
        (sklearn(protocolversion="v2"), "did you mean 'protocolVersion'?"),
        (sklearn(protocolVersion="V2"), "did you mean 'v2'?"),
        (sklearn(args=["--model_dir=/mnt/models/b"]), "args[0]: --model_dir "),
        (sklearn(env=[{"name": "SCALE", "value": "2"}]), "env[0]: SCALE is not set"),
        (sklearn(env=[{"name": "MLSERVER_MODEL_EXTRA", "value": "{}"}]), "model-settings.json"),
        (sklearn(envFrom=[{"configMapRef": {"name": "c"}}]), "sklearn.envFrom: "),
        (annotated(sklearn(), {"pyruntime/unmatched-swich": "error"}), "did you mean"),
        (huggingface("--model_id=a/b", "--return_raw_logits"), "args[1]: --return_raw_logits is"),
        (huggingface("--model_id=a/b", "--max_lenght=8"), "did you mean '--max_length'?"),
        (huggingface("--model_id=a/b", "--max_length=many"), "--max_length is 'many'"),
        (huggingface("--model_id=a/b", "--dtype=int8"), "--dtype is 'int8'"),
        (huggingface("--model_id=a/b", "--tokenizer_revision=v1"), "--tokenizer_revision must"),
        (huggingface("--model_id=a/b", "fill_mask"), "'fill_mask' is not an option"),
        (huggingface("--model_id=/mnt/models/b", storageUri="iris"), "args[0]: --model_id "),
        (huggingface("--model_id=/mnt/models"), "storageUri: this field is required"),
        (huggingface("--model_id"), "--model_id needs a value"),
        (huggingface("--max_length=8", storageUri="triton"), "'max_length' would be lost"),
        (
            service("m", {"triton": {"storageUri": "triton", "args": ["--model-config-name=b"]}}),
            "--model-config-name is not supported",
        ),
        (seldon_model("m", "iris", logger={"percent": 100}), "spec.logger: requests are not"),
        (seldon_model("m", "iris", requirements=["mlflow"]), "'mlflow' needs a model-settings"),
        (
            seldon_model("m", "triton", parameters=[{"name": "k", "value": "3"}]),
            "'k' would be lost",
        ),
    ],
)
def test_a_field_that_would_change_results_is_refused_by_name(fetched, document, expected):
    with pytest.raises(ConfigError, match=r"m\.yaml:\d+: \w+ 'm'") as caught:
        fetched(document)
    assert expected in str(caught.value)


def test_fields_about_pods_and_tuning_change_nothing(fetched):
    predictor = {
        "minReplicas": 0,
        "canaryTrafficPercent": 100,
        "serviceAccountName": "reader",
        "batcher": {"maxBatchSize": 32},
        "tolerations": [{"key": "gpu"}],
    }
    secret = {"secretKeyRef": {"name": "hub", "key": "token"}}
    busy = sklearn(
        predictor,
        runtimeVersion="0.15",
        resources={"limits": {"cpu": 1}},
        args=["--workers", "2", "--model_dir=/mnt/models/", "--enable_docs_url=True"],
        env=[{"name": "OMP_NUM_THREADS", "value": "1"}, {"name": "HF_TOKEN", "valueFrom": secret}],
    )
    assert fetched(busy) == fetched(sklearn())


def test_a_variable_that_the_server_has_too_is_honoured(fetched, monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    assert fetched(sklearn(env=[{"name": "SCALE", "value": "2"}])) == fetched(sklearn())
    with pytest.raises(ConfigError, match="SCALE is not set to this"):
        fetched(sklearn(env=[{"name": "SCALE", "value": "3"}]))


@pytest.mark.parametrize(
    "document",
    [
        huggingface(
            *("--model_id", "a/b", "--model_revision", "v1", "--trust_remote_code"),
            *("--max_length", "8", "--dtype", "half"),
            storageUri="iris",  # KServe prefers the id
        ),
        huggingface(
            *("--max-model-len=8", "--dtype=float16", "--trust-remote-code", "--enforce-eager"),
            storageUri="hf://a/b:v1",
        ),
    ],
)
def test_a_huggingface_services_arguments_reach_the_backend(fetched, document):
    assert extra_of(fetched(document)) == {
        "pretrained_model": "a/b",
        "max_length": "8",
        "model_kwargs": {"revision": "v1", "dtype": "float16", "trust_remote_code": True},
    }


@pytest.mark.parametrize("mount", ["/mnt/models", "/mnt/models/"])
@pytest.mark.parametrize("uri", ["iris", "hf://a/b"])
def test_a_model_id_that_is_kserves_mount_means_the_storage_uri(fetched, mount, uri):
    with_id = huggingface(f"--model_id={mount}", storageUri=uri)
    assert fetched(with_id) == fetched(huggingface(storageUri=uri))


def test_a_seldon_models_type_is_a_requirement(fetched):
    assert fetched(seldon_model("m", "iris", modelType="xgboost")).backend == "xgboost"


def test_a_stopped_service_is_not_served():
    found = read(annotated(sklearn(), {"serving.kserve.io/stop": "true"}))
    assert not found.documents
    assert "serving.kserve.io/stop" in found.skipped[0]


def test_a_graphs_timeout_limits_a_whole_request():
    graph = sequence("g", "a")
    graph["spec"] |= {"timeout": 5, "routerTimeouts": {"serverWrite": 9}}
    assert read_spec(*read(graph).documents).timeouts.server_write == 5


def test_the_router_refuses_a_field_that_it_does_not_know():
    spec = sequence("g", "a")["spec"] | {"retries": 3}
    with pytest.raises(ConfigError, match="retries: unknown field"):
        read_spec(graph_json_document(json.dumps(spec)))


@pytest.mark.parametrize(
    ("implementation", "settings", "expected"),
    [
        (SKLEARN, {"paramters": {}}, "paramters: unknown field; did you mean 'parameters'?"),
        (SKLEARN, {"parameters": {"url": "b.pkl"}}, "parameters.url: unknown field"),
        (SKLEARN, {"parameters": {"extra": {"predict_fun": "x"}}}, "did you mean 'predict_fn'?"),
        (HUGGINGFACE, {"parameters": {"extra": {"devcie": -1}}}, "did you mean 'device'?"),
        (HUGGINGFACE, {"parameters": {"extra": {"framework": "tf"}}}, "'framework' is 'tf'"),
    ],
)
def test_settings_are_refused_by_name(fetched, tmp_path, implementation, settings, expected):
    text = json.dumps({"implementation": implementation, **settings})
    (tmp_path / "iris/model-settings.json").write_text(text)
    with pytest.raises(ConfigError, match=r"iris/model-settings\.json: ") as caught:
        fetched(seldon_model("m", "iris"))
    assert expected in str(caught.value)


def test_a_repeated_setting_is_refused(fetched, tmp_path):
    text = '{"parameters": {"uri": "b.pkl"}, "parameters": {"version": "1"}}'
    (tmp_path / "iris/model-settings.json").write_text(text)
    with pytest.raises(ConfigError, match="'parameters' is repeated"):
        fetched(seldon_model("m", "iris", requirements=["sklearn"]))


OWN_PACKAGE = """
from mlserver import MLModel
from mlserver.codecs import StringRequestCodec
import only_here

class Model(MLModel):
    async def predict(self, payload):
        words = [only_here.WORD, self.settings.parameters.own]
        return StringRequestCodec.encode_response(self.name, words)
"""


def test_a_model_runs_in_the_environment_that_its_settings_name(tmp_path):
    packages = tmp_path / "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    packages.mkdir(parents=True)
    (packages / "only_here.py").write_text("WORD = 'packed'")
    folder = tmp_path / "models/m"
    folder.mkdir(parents=True)
    shutil.make_archive(folder / "env", "gztar", tmp_path / "env")
    (folder / "model.py").write_text(OWN_PACKAGE)
    parameters = {"environment_tarball": "./env.tar.gz", "own": "field"}
    settings = {"implementation": "model.Model", "parameters": parameters}
    (folder / "model-settings.json").write_text(json.dumps(settings))
    with serve(folder.parent) as server:
        assert infer(server, "m", tensor("x", ["a"]))["outputs"][0]["data"] == ["packed", "field"]
