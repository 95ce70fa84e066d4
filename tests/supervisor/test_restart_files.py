"""A worker that replaces another loads the files that its version was loaded from."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import X_TO_TEXT, X_TO_Y, serve, wait_until, write_chain, write_expression, write_model

from pyruntime.repository.sources.model_source import ModelFiles, Scratch
from pyruntime.repository.sources.snapshots import COPIED_BYTES, Snapshot

# Says what it found as it loaded.
READER = """
import json, pathlib
import numpy as np
import triton_python_backend_utils as pb_utils
import helper

class TritonPythonModel:
    def initialize(self, args):
        folder = pathlib.Path(args["model_repository"])
        with open(pathlib.Path(pb_utils.get_model_dir(), "weights"), "rb") as weights:
            self.found = {"weights": weights.read(3).decode(), "code": "old", "helper": helper.AGE}
        self.found["others"] = [(folder / one).read_text() for one in (".hidden", "../.shared")]
        self.found["folder"] = str(folder)

    def execute(self, requests):
        found = np.array([json.dumps(self.found)], object)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", found)]) for _ in requests]
"""
OLD = {"weights": "old", "code": "old", "helper": "old", "others": ["hidden", "shared"]}
SMALL = ("kept", "edited", "removed")
LARGE = ("replaced", "spoiled", "beside")


def write_weights(path, text, size):
    path.write_text(text)
    os.truncate(path, size)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("restarts")
    (root / ".shared").write_text("shared")
    for name in (*SMALL, *LARGE):
        folder = write_model(root, name, X_TO_TEXT, READER)
        (folder / "helper.py").write_text("AGE = 'old'")
        (folder / ".hidden").write_text("hidden")
        write_weights(folder / "1/weights", "old", 3 + COPIED_BYTES * (name in LARGE))
    for name in ("first", "second"):
        write_expression(root, name, "x + 1", X_TO_Y)
    write_chain(root, "chain", ["first", "second"])
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root, "--fuse-steps=chain") as running:
        yield running


def found_after_crash(server, name):
    (worker,) = server.workers(name)
    worker.kill()
    wait_until(lambda: server.metric("pyruntime_worker_restarts", model=name) == 1)
    return json.loads(server.infer(name, [0])["Y"][0])


def test_unchanged_files_are_loaded_where_they_are(root, server):
    (root / "kept" / "cache").touch()
    assert found_after_crash(server, "kept") == OLD | {"folder": str(root / "kept")}


def test_files_that_were_edited_in_place_are_not_loaded(root, server):
    for path in ("1/model.py", "1/weights", "helper.py"):
        file = root / "edited" / path
        file.write_text(file.read_text().replace("old", "new"))
    assert OLD.items() <= found_after_crash(server, "edited").items()


def test_a_removed_version_restarts(root, server):
    shutil.rmtree(root / "removed" / "1")
    assert OLD.items() <= found_after_crash(server, "removed").items()


def test_large_weights_outlast_their_replacement(root, server):
    write_weights(root / ".new", "new", 3)
    (root / ".new").replace(root / "replaced/1/weights")
    assert OLD.items() <= found_after_crash(server, "replaced").items()


def test_large_weights_are_found_beside_an_edited_file(root, server):
    (root / "beside" / "helper.py").write_text("AGE = 'newer'")
    assert OLD.items() <= found_after_crash(server, "beside").items()


def test_large_weights_that_were_overwritten_stop_the_restart_by_name(root, server):
    write_weights(root / "spoiled/1/weights", "new", 3)
    server.workers("spoiled")[0].kill()
    wait_until(lambda: "did not restart" in server.log())
    with pytest.raises(
        Exception, match=r"spoiled/1/weights has been overwritten.*restart the server"
    ):
        server.infer("spoiled", [0])


def test_a_fused_worker_restarts_with_its_steps_files(root, server):
    write_expression(root, "second", "x + 100", X_TO_Y)
    (fused,) = server.workers("first+")
    fused.kill()
    wait_until(lambda: [one for one in server.workers("first+") if one != fused])
    assert server.infer("chain", [0])["Y"] == [2]


def test_workers_that_restart_together_share_one_copy(tmp_path):
    folder = write_model(tmp_path, "model", X_TO_TEXT, READER)
    write_weights(folder / "1/weights", "old", COPIED_BYTES // 4)
    scratch = Scratch()
    snapshot = Snapshot(ModelFiles(folder, "model", {}), 1, scratch)
    write_weights(folder / "1/weights", "new", 3)
    together = threading.Barrier(4)

    def restart(_):
        together.wait()
        return snapshot.folder()

    with ThreadPoolExecutor(together.parties) as threads:
        (copy,) = set(threads.map(restart, range(together.parties)))
    assert (copy / "1/weights").read_bytes().startswith(b"old")
    scratch.close()
