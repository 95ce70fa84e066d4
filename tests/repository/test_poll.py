"""Following a repository as it changes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import (
    EXPRESSION_MODEL,
    X_TO_Y,
    serve,
    wait_until,
    write_chain,
    write_ensemble,
    write_expression,
    write_model,
)
from wire import fetch

from pyruntime.repository.sources.model_source import LocalFolder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("poll")
    write_expression(root, "steady", "np.float32([os.getpid()])")
    for name in ("edited", "broken", "removed", "slow", "renamed"):
        write_expression(root, name, "x + 1")
    write_chain(root, "on_removed", ["removed"])
    write_chain(root, "on_renamed", ["renamed"])
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root, "--model-control-mode=poll", "--repository-poll-secs=1") as running:
        yield running


def answer(server, name):
    return server.infer(name, [1])["Y"][0]


def test_only_what_changed_is_loaded_reloaded_or_unloaded(root, server):
    steady = answer(server, "steady")
    (root / "steady" / ".config.pbtxt.swp").touch()
    write_expression(root, "edited", "x + 2")
    write_model(root, "broken", X_TO_Y, "1 / 0")
    write_expression(root, "added", "x + 3")
    shutil.rmtree(root / "removed")

    wait_until(lambda: server.is_ready("added") and answer(server, "edited") == 3)
    wait_until(lambda: "failed to reload 'broken'" in server.log())
    wait_until(lambda: not server.is_ready("on_removed"))
    assert answer(server, "broken") == 2 and server.answers("/v2/health/ready")

    write_expression(root, "removed", "x + 4")
    wait_until(lambda: server.is_ready("on_removed"))
    assert (answer(server, "on_removed"), answer(server, "steady")) == (5, steady)
    assert server.log().count("failed to reload 'broken'") == 1


def test_a_file_that_is_still_being_written_is_not_loaded(root, server):
    with (root / "slow" / "1" / "model.py").open("w") as file:
        file.write(EXPRESSION_MODEL.format("x * 0"))  # would load, and answer wrongly
        file.flush()
        wait_until(lambda: "'slow' is not loaded yet" in server.log())
        assert answer(server, "slow") == 2
        file.write(EXPRESSION_MODEL.format("x + 2"))
    wait_until(lambda: answer(server, "slow") == 3)


def test_an_ensemble_and_its_step_change_in_one_instant(root, server):
    done = threading.Event()

    def call():
        while not done.wait(0.001) and answer(server, "on_renamed") == 2:
            pass

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(call)
        try:
            source = EXPRESSION_MODEL.format("x + 2").replace('"Y"', '"Z"')
            write_model(root, "renamed", X_TO_Y.replace('"Y"', '"Z"'), source)
            write_ensemble(root, "on_renamed", [("renamed", {"X": "X"}, {"Z": "Y"})])
            calls.result(30)
        finally:
            done.set()
    assert answer(server, "on_renamed") == 3


@pytest.mark.parametrize("action", ["load", "unload"])
def test_load_and_unload_requests_are_refused(server, action):
    reply = fetch(server.http, f"/v2/repository/models/steady/{action}", b"")
    assert reply.status == 503 and server.is_ready("steady")


def test_stamps_of_folders_that_all_link_to_one_another_stay_few(tmp_path):
    names = "1234567"
    for name in names:
        (tmp_path / name).mkdir()
        for other in names:
            (tmp_path / name / other).symlink_to(tmp_path / other)
    assert len(LocalFolder(tmp_path).stamps()) < 2 * len(names) ** 3


def test_stamps_see_through_links_and_end_at_loops(tmp_path):
    folder = write_expression(tmp_path, "m", "x")
    weights = tmp_path / "weights"
    weights.write_text("1")
    (folder / "1" / "weights").symlink_to(weights)
    (folder / "1" / "loop").symlink_to(folder)
    (folder / "broken").symlink_to("nowhere")
    before = LocalFolder(folder).stamps()
    weights.write_text("22")
    after = LocalFolder(folder).stamps()
    assert [path for path in after if after[path] != before[path]] == ["1/weights"]
