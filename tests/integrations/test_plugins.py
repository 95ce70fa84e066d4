"""A server works without any of its plugins, and imports little of those that it does not use."""

import subprocess
import sys

import pytest
from harness import write_chain, write_expression

# Serves an ensemble as if the packages in the arguments, and their lines, had been deleted.
SERVE = """
import json, sys, urllib.request
from pyruntime import Server, plugins

repository, *deleted = sys.argv[1:]
sys.modules.update({f"pyruntime.{name}": None for name in deleted})
plugins.PLUGINS = {k: v for k, v in plugins.PLUGINS.items() if not k.startswith(tuple(deleted))}

request = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
with Server(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
    def post(path):
        url = f"http://{server.addresses['http']}/v2/{path}/chain/infer"
        return urllib.request.urlopen(url, json.dumps(request).encode()).read()

    assert json.loads(post("models"))["outputs"][0]["data"] == [4]
    print(*(name for name, module in sys.modules.items() if module))
    assert b"double" in post("trace/models")
"""


def modules_of_a_server(repository, deleted=()):
    write_expression(repository, "double", "2 * x")
    write_chain(repository, "chain", ["double", "double"])
    command = [sys.executable, "-c", SERVE, repository, *deleted]
    return set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize(
    "deleted",
    [
        "integrations.kserve",
        "integrations.seldon integrations.kafka",
        "integrations.kafka",
        "integrations.sagemaker",
        "integrations.vertex",
        "integrations tools",
    ],
)
def test_a_server_works_with_a_plugin_deleted(tmp_path, deleted):
    modules = modules_of_a_server(tmp_path, deleted.split())
    assert not modules & {f"pyruntime.{name}" for name in deleted.split()}


def test_a_server_that_uses_no_integration_imports_none_of_their_heavy_parts(tmp_path):
    modules = modules_of_a_server(tmp_path)
    assert not modules & {"yaml", "confluent_kafka", "aiohttp"}
    own = {name for name in modules if name.startswith("pyruntime.integrations.")}
    assert "pyruntime.integrations.seldon.plugin" in own
    heavy = ("definition", "compiler", "kafka", "sagemaker", "vertex")
    assert not [name for name in own if name.endswith(heavy)]
