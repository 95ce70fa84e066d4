import types

import pytest
from drawn_graphs import write_broken, write_repository
from harness import serve
from inference_graphs import Mock


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Mock() as remote:
        url = remote.url("echo?token=s3cret").replace("//", "//user:s3cret@")
        models, flags, gate = write_repository(tmp_path_factory.mktemp("site"), url)
        write_broken(models)
        flags += ["--exit-on-error=false", "--model-control-mode=explicit", "--load-model=*"]
        with serve(models, *flags) as server:
            yield types.SimpleNamespace(server=server, gate=gate, remote=remote)
