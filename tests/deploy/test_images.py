"""The images' entry points, with the arguments that KServe's controller gives them."""

import json
import re
import subprocess

import numpy as np
import pytest
import yaml
from containers import DEPLOY, entry_point, launch_container
from harness import ROOT, serving
from inference_graphs import Mock, ask, node, step

from pyruntime.options.resolve import parse_options

GRACE_PERIOD_S = 30  # Kubernetes' default, which KServe keeps
AT_ONCE = "--exit-delay-secs=0"


def assert_suits_kserve(argv):
    options = parse_options(argv[2:])
    assert (options.http.host, options.http.port) == ("0.0.0.0", 8080)
    assert 0 < options.exit_delay_s < GRACE_PERIOD_S - options.exit_timeout_s


@pytest.mark.parametrize(("extras", "ending"), [("", ".whl"), ("onnx,s3", ".whl[onnx,s3]")])
def test_pip_is_given_brackets_only_around_extras(extras, ending):
    """It takes `x.whl[]` for the name of a file."""
    (wanted,) = re.findall(r'pip install .*?(".*")', (DEPLOY / "Dockerfile").read_text())
    argument = subprocess.check_output(["/bin/sh", "-c", f"echo {wanted}"], env={"EXTRAS": extras})
    assert argument.decode().strip().endswith(ending)


def test_the_runtime_serves_the_repository_that_kserve_mounts():
    runtime = yaml.safe_load((DEPLOY / "kserve/runtime.yaml").read_text())
    (container,) = runtime["spec"]["containers"]
    argv = entry_point("server") + container["args"]
    assert_suits_kserve(argv)
    mounts = {"/mnt/models": ROOT / "examples/quickstart/models"}
    with serving(launch_container(argv, mounts, AT_ONCE)) as server:
        assert server.infer("digits", {"IMAGE": np.ones((1, 8, 8), np.uint8)})["LABEL"].size == 1


def test_the_router_runs_the_spec_that_kserve_passes():
    patch = yaml.safe_load((DEPLOY / "kserve/router.yaml").read_text())
    assert f"-t {json.loads(patch['data']['router'])['image']} --target router" in (
        (DEPLOY / "Dockerfile").read_text()
    )
    with Mock() as mock:
        # The controller has added each service's URL, and passes on the pod's fields too.
        root = node("Sequence", step(mock.url("tag/a"), serviceName="a"))
        spec = {"nodes": {"root": root}, "resources": {}, "minReplicas": 2, "timeout": 60}
        argv = [*entry_point("router"), "--graph-json", json.dumps(spec)]
        assert_suits_kserve(argv)
        with serving(launch_container(argv, None, AT_ONCE)) as server:
            assert ask(server, "/readyz").status == 200
            assert ask(server, "/", {"x": 1}) == (200, {"by": "a", "got": {"x": 1}})
