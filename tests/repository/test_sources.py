"""Where models and their configurations come from."""

import asyncio
import os

import pytest
import uvloop
from harness import X_TO_Y, refusal, serve, write_chain, write_expression, write_model
from onnx_models import DOUBLE, write_onnx
from wire import fetch

from pyruntime._core import Error
from pyruntime.options.resolve import parse_options
from pyruntime.repository.manager import Repository
from pyruntime.repository.sources.stores import Stores
from pyruntime.supervisor.runtime import Runtime


def config_of(server, name):
    return fetch(server.http, f"/v2/models/{name}/config").json()


def test_several_repositories_serve_as_one(tmp_path):
    write_expression(tmp_path / "a", "step", "x + 1")
    write_chain(tmp_path / "b", "chain", ["step"])
    for repository in "ab":
        write_expression(tmp_path / repository, "twice", "x")
    second = f"--model-repository={tmp_path / 'b'}"
    assert f"{tmp_path}/a/twice, {tmp_path}/b/twice" in refusal(tmp_path / "a", second)
    with serve(tmp_path / "a", second, "--exit-on-error=false") as server:
        assert server.infer("chain", [1])["Y"] == 2
        assert fetch(server.http, "/v2/repository/index", b"").json()[-1] == {
            "name": "twice",
            "state": "UNAVAILABLE",
            "reason": "model appears in two or more repositories",
        }


def test_a_folder_whose_name_is_not_utf8_fails_alone(tmp_path):
    for name in ("sound", os.fsdecode(b"caf\xe9")):
        write_expression(tmp_path, name, "x + 1")
    with serve(tmp_path, "--exit-on-error=false") as server:
        assert server.infer("sound", [1])["Y"] == 2
        row = fetch(server.http, "/v2/repository/index", b"").json()[0]
        assert row["state"] == "UNAVAILABLE" and "is not UTF-8; rename it" in row["reason"]


def test_flags_choose_the_config_and_the_default_batch_size(tmp_path):
    write_expression(tmp_path, "plain", "x")
    configs = write_expression(tmp_path, "tuned", "x") / "configs"
    configs.mkdir()
    (configs / "big.pbtxt").write_text(X_TO_Y + "max_batch_size: 64")
    write_onnx(tmp_path, "onnx", DOUBLE)
    flags = ("--model-config-name=big", "--backend-config=default-max-batch-size=16")
    with serve(tmp_path, *flags) as server:
        sizes = [config_of(server, name)["max_batch_size"] for name in ("plain", "tuned", "onnx")]
        assert sizes == [0, 64, 16]


def test_auto_complete_can_be_turned_off(tmp_path):
    write_onnx(tmp_path, "bare", DOUBLE)
    write_model(tmp_path, "half", 'input { name: "X" dims: [1] }', "")
    log = refusal(tmp_path, "--disable-auto-complete-config")
    assert "bare/config.pbtxt: no such file" in log
    assert "half/config.pbtxt:1: input 'X' needs a data_type" in log


def test_a_folder_elsewhere_loads_under_any_name_with_the_steps_beside_it(tmp_path):
    for tenant in "ab":
        write_expression(tmp_path / tenant, "step", "x")
        write_chain(tmp_path / tenant, "chain", ["step"], 'name: "chain"' + X_TO_Y)
    (tmp_path / "none").mkdir()

    async def scenario():
        runtime = Runtime(1 << 24)
        options = parse_options(
            [f"--model-repository={tmp_path}/none", "--model-control-mode=explicit"]
        )
        repository = Repository(runtime, options, Stores(options.repository, ()))
        try:
            await repository.load_model("first", folder=tmp_path / "a" / "chain")
            assert repository.catalog["first"].versions[1].model.is_ready
            with pytest.raises(Error, match="another model named"):
                await repository.load_model("second", folder=tmp_path / "b" / "chain")
            await repository.unload_model("first", dependents=True)
            await repository.wait_unloaded("step")
            assert not repository.catalog and not runtime.processes
        finally:
            await runtime.close()

    uvloop.run(asyncio.wait_for(scenario(), 60))
