"""The models that InferenceService and Model documents name."""

import functools
import http.server
import json
import shutil
import tarfile
import threading

import numpy as np
import pytest
import yaml
from estimator_models import FLOWERS, boosted, logistic, save
from harness import X_TO_Y, serve, wait_until, write_expression
from manifest_reading import model_source, read_manifests
from manifest_writing import inference_service as service
from manifest_writing import seldon_model as model
from onnx_models import DOUBLE, write_onnx

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.repository.sources.model_source import Scratch

SKLEARN = "mlserver_sklearn.SKLearnModel"


def of_format(name, **fields):
    return {"model": {"modelFormat": {"name": name}, **fields}}


def write_settings(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model-settings.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("storage")
    save(logistic(), root / "iris/any name.pkl")
    save(boosted(), root / "boosted/model.bst")
    save(logistic(), root / "versioned/1/model.joblib")
    write_settings(root / "versioned/1", name="theirs", implementation=SKLEARN)
    save(boosted(), root / "versioned/2/trees.json")
    write_settings(
        root / "versioned/2",
        implementation="mlserver_xgboost.XGBoostModel",
        parameters={"uri": "./trees.json"},
    )
    for version in (1, 2):
        config = f'name: "add" {X_TO_Y}'
        write_expression(root / "triton", "add", f"x + {version}", config, version)
    write_onnx(root / "onnx", "double", DOUBLE)
    for name in "ab":
        write_expression(root / "several", name, "x")
    (root / "torchserve/model-store").mkdir(parents=True)
    (root / "torchserve/config").mkdir()
    (root / "empty").mkdir()
    shutil.make_archive(root / "add", "zip", root / "triton")
    shutil.make_archive(root / "add", "gztar", root / "triton/add")
    (root / "cut.zip").write_bytes(b"PK")
    with tarfile.open(root / "climbs.tar", "w") as archive:
        archive.add(root / "cut.zip", "../outside")
    return root


@pytest.fixture(scope="module")
def url(root):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


@pytest.fixture(scope="module")
def server(root, url):
    proba = [{"name": "predict_fn", "value": "predict_proba"}]
    documents = [
        service("old-form", {"sklearn": {"storageUri": f"{url}/iris/any%20name.pkl?key=1"}}),
        service("boosted", of_format("xgboost", storageUri=f"file://{root}/boosted")),
        service("v2", of_format("xgboost", storageUri="boosted", protocolVersion="v2")),
        service("repository", {"triton": {"storageUri": "triton"}}),
        service("file", of_format("onnx", storageUri="onnx/double/1/model.onnx")),
        service("container", {"containers": [{"image": "custom"}]}),
        model("first", "versioned", artifactVersion=1, parameters=proba, memory="100Ki"),
        model("latest", "versioned"),
        model("renamed", "triton/add", artifactVersion=1, requirements=["triton", "python"]),
        model("zip", f"{url}/add.zip"),
        model("tar", "add.tar.gz"),
    ]
    (root / "models.yaml").write_text(yaml.dump_all(documents))
    with serve(root / "empty", f"--graph={root}/models.yaml", env={"no_proxy": "*"}) as server:
        yield server


@pytest.fixture
def fetched(root):
    """The configuration that a document comes to."""
    scratch = Scratch()

    def fetch(document):
        (read,) = read_manifests(yaml.dump(document).encode(), f"{root}/m.yaml").documents
        files = model_source(read, scratch).fetch(None)
        return read_config(files.folder)

    yield fetch
    scratch.close()


def test_kserves_own_servers_answer_with_output_0(server):
    assert server.infer("old-form", {"input-0": FLOWERS})["output-0"].tolist() == [0, 1, 2]
    raw = server.infer("boosted", {"input-0": FLOWERS})["output-0"]
    np.testing.assert_array_equal(raw, boosted().predict_proba(FLOWERS))


def test_a_service_with_the_v2_protocol_answers_as_mlserver(server):
    assert server.infer("v2", {"input-0": FLOWERS})["predict"].tolist() == [[0], [1], [2]]


def test_a_service_may_name_a_repository_or_one_file(server):
    assert server.infer("repository", [1])["Y"] == 3
    inputs = {"X": np.ones((1, 2), np.float32)}
    assert server.infer("file", inputs)["Y"].tolist() == [[2, 2]]


def test_a_container_is_skipped_with_a_reason(server):
    assert "'container': skipped: containers are not run" in server.log()
    assert not server.answers("/v2/models/container/ready")


def test_a_model_has_the_version_and_the_parameters_that_its_manifest_chooses(server):
    first = server.infer("first", {"x": FLOWERS})["predict_proba"]
    np.testing.assert_allclose(first, logistic().predict_proba(FLOWERS))
    assert server.infer("latest", {"x": FLOWERS}, model_version="2")["predict"].shape == (3, 1)
    assert server.infer("renamed", [1])["Y"] == 2


@pytest.mark.parametrize("name", ["zip", "tar"])
def test_an_archive_is_unpacked(server, name):
    assert server.infer(name, [1])["Y"] == 3


def test_a_poll_sees_a_change_to_the_stored_files(tmp_path, root):
    write_expression(tmp_path, "stored", "x + 1")
    (tmp_path / "m.yaml").write_text(yaml.dump(model("m", "stored")))
    flags = ("--model-control-mode=poll", "--repository-poll-secs=1", f"--graph={tmp_path}/m.yaml")
    with serve(root / "empty", *flags) as server:
        assert server.infer("m", [1])["Y"] == 2
        write_expression(tmp_path, "stored", "x + 2")
        wait_until(lambda: server.infer("m", [1])["Y"] == 3)


def test_settings_reach_the_backend_merged_with_the_manifests(fetched, tmp_path):
    write_settings(
        tmp_path,
        name="theirs",
        implementation="mlserver_huggingface.runtime.HuggingFaceRuntime",
        max_batch_size=8,
        max_batch_time=0.25,
        parameters={"extra": {"task": "fill-mask", "device": -1}},
    )
    config = fetched(model("ours", str(tmp_path), parameters=[{"name": "task", "value": "ner"}]))
    settings = json.loads(config.parameters["model_settings"].string_value)
    assert (config.backend, settings["name"]) == ("huggingface", "ours")
    assert settings["parameters"] == {"extra": {"task": "ner", "device": -1}}
    assert config.max_batch_size == 8
    assert config.dynamic_batching.max_queue_delay_microseconds == 250_000


def test_a_custom_class_is_found_without_settings(fetched, tmp_path):
    (tmp_path / "steps.py").write_text("import mlserver\nclass Step(mlserver.MLModel): ...")
    config = fetched(model("m", str(tmp_path), requirements=["mlserver", "python"]))
    settings = json.loads(config.parameters["model_settings"].string_value)
    assert (config.backend, settings["implementation"]) == ("mlserver", "steps.Step")


@pytest.mark.parametrize(
    "fields",
    [
        {"args": ["--model_name=m", "--model_id", "org/name", "--task=fill_mask"]},
        {"args": ["--task", "fill_mask"], "storageUri": "hf://org/name"},
    ],
)
def test_a_huggingface_service_names_a_model_on_the_hub(fetched, fields):
    config = fetched(service("m", of_format("huggingface", **fields)))
    settings = json.loads(config.parameters["model_settings"].string_value)
    assert settings["parameters"]["extra"] == {"pretrained_model": "org/name", "task": "fill-mask"}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (service("m", of_format("sklern", storageUri="iris")), "did you mean 'sklearn'?"),
        (service("m", {"pmml": {"storageUri": "iris"}}), "no backend for the format 'pmml'"),
        (service("m", {"sklearn": {}}), "sklearn.storageUri: this field is required"),
        (service("m", {"sklearn": {}, "xgboost": {}}), "found sklearn, xgboost"),
        (service("m", {"sklearn": {}}, transformer={}), "the answers would differ"),
        (service("m", {"triton": {"storageUri": "several"}}), "of the models ['a', 'b']"),
        (service("m", {"pytorch": {"storageUri": "torchserve"}}), "is for TorchServe"),
        (service("m", {"onnx": {"storageUri": "pvc://claim/m"}}), "pvc:// needs Kubernetes"),
        (model("m", "absent"), "absent: No such file or directory"),
        (model("m", "empty"), "found no model in"),
        (model("m", "cut.zip"), "not a whole zip or tar archive"),
        (model("m", "climbs.tar"), "'../outside' lies outside"),
        (model("m", "versioned", artifactVersion=3), "are [1, 2]"),
        (model("m", "iris", requirement=[]), "did you mean 'requirements'?"),
        (model("m", "iris", explainer={"type": "anchor_text"}), "write a Python model"),
    ],
)
def test_a_document_that_cannot_be_served_is_refused_by_file_and_line(fetched, document, expected):
    with pytest.raises(ConfigError, match=r"m\.yaml:\d+: \w+ 'm'") as caught:
        fetched(document)
    assert expected in str(caught.value)


def test_an_error_does_not_show_a_urls_signature(fetched, url, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(ConfigError, match="not found") as caught:
        fetched(model("m", f"{url}/absent.zip?signature=secret"))
    assert "secret" not in str(caught.value)
