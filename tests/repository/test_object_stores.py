"""Repositories and models in a bucket, against a mock of S3."""

import boto3
import pytest
from harness import refusal, serve, wait_until, write_chain, write_expression, write_model
from moto.server import ThreadedMotoServer
from onnx_models import DOUBLE, write_onnx

from pyruntime.repository.sources.object_store import fsspec_form

# Nothing may look for real credentials, in files or from an instance's metadata service.
AWS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture
def s3(monkeypatch):
    for key, value in AWS.items():
        monkeypatch.setenv(key, value)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*moto.get_host_and_port()))
    client = boto3.client("s3")
    client.create_bucket(Bucket="bucket")
    yield client
    moto.stop()


def upload(s3, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            s3.upload_file(str(path), "bucket", f"models/{path.relative_to(folder.parent)}")


def test_a_repository_on_s3_is_served_and_polled_from_copies_that_are_cleaned_up(tmp_path, s3):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    upload(s3, write_expression(tmp_path, "step", "x + 1"))
    upload(s3, write_chain(tmp_path, "chain", ["step"]))
    s3.put_object(Bucket="bucket", Key="models/chain/3/")  # an empty folder, as consoles make one
    flags = ("--model-control-mode=poll", "--repository-poll-secs=1")
    with serve("s3://bucket/models/", *flags, env={"TMPDIR": str(temporary)}) as server:
        assert server.infer("chain", [1], model_version="3")["Y"] == 2
        upload(s3, write_expression(tmp_path, "step", "x + 2"))
        upload(s3, write_model(tmp_path, "wrong", "\nbackend: 1"))
        wait_until(lambda: server.infer("chain", [1])["Y"] == 3)
        wait_until(lambda: "s3://bucket/models/wrong/config.pbtxt:2:" in server.log())
        (private,) = temporary.iterdir()
        wait_until(lambda: len(list(private.iterdir())) == 2)
    assert not list(temporary.iterdir())


def test_a_manifest_may_name_a_folder_or_a_file_on_s3(tmp_path, s3):
    upload(s3, write_expression(tmp_path, "step", "x + 1"))
    upload(s3, write_onnx(tmp_path, "double", DOUBLE))
    manifest = """---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata: {{name: {}}}
spec: {{storageUri: "s3://bucket/models/{}"}}
"""
    text = manifest.format("folder", "step") + manifest.format("file", "double/1/model.onnx")
    (tmp_path / "models.yaml").write_text(text)
    (tmp_path / "empty").mkdir()
    with serve(tmp_path / "empty", f"--graph={tmp_path}/models.yaml") as server:
        assert server.infer("folder", [1])["Y"] == 2
        assert server.infer("file", [[3]])["Y"] == 6


def test_a_missing_bucket_stops_the_server(s3):
    url = s3.meta.endpoint_url.replace("http", "s3") + "/absent/models"
    assert f"{url}: cannot read the model repository" in refusal(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://host:9000/b/m", ("s3://b/m", {"endpoint_url": "http://host:9000"})),
        ("s3://https://host:443/b/m", ("s3://b/m", {"endpoint_url": "https://host:443"})),
        ("as://account/container/m", ("abfs://container/m", {"account_name": "account"})),
        ("gs://b/m", ("gs://b/m", {})),
    ],
)
def test_tritons_own_forms_of_url_are_understood(url, expected):
    assert fsspec_form(url) == expected
