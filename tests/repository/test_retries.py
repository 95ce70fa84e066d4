"""A load that fails for a temporary reason is tried again."""

import pytest
from harness import EXPRESSION_MODEL, X_TO_Y, refusal, serve, wait_until, write_model


def write_flaky(repository, name, expression, failures):
    """Its first loads fail, for a reason that is outside its folder."""
    attempts = repository / f".{name}"
    attempts.write_text("")
    source = f"""
with open({str(attempts)!r}, "a") as attempts:
    attempts.write("x")
    if attempts.tell() <= {failures}:
        raise ConnectionError("the feature store is away")
"""
    write_model(repository, name, X_TO_Y, source + EXPRESSION_MODEL.format(expression))
    return attempts


def test_a_poll_tries_again_though_no_file_has_changed(tmp_path):
    write_flaky(tmp_path, "late", "x + 1", failures=1)
    write_flaky(tmp_path, "edited", "x + 1", failures=0)
    flags = ("--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false")
    with serve(tmp_path, *flags) as server:
        write_flaky(tmp_path, "edited", "x + 2", failures=2)
        wait_until(lambda: server.is_ready("late"))
        wait_until(lambda: server.infer("edited", [1])["Y"] == [3], seconds=60)
        assert server.log().count("failed to reload 'edited'") == 1


@pytest.mark.parametrize("failures", [2, 3])
def test_a_load_is_retried_as_often_as_the_flag_says(tmp_path, failures):
    attempts = write_flaky(tmp_path, "flaky", "x + 1", failures)
    if failures == 2:
        with serve(tmp_path, "--model-load-retry-count=2") as server:
            assert server.infer("flaky", [1])["Y"] == [2]
    else:
        assert "feature store" in refusal(tmp_path, "--model-load-retry-count=2")
    assert attempts.read_text() == "xxx"
